"""Holding an answer to a grammar."""

"""Structured outputs: constraining an answer to a grammar."""

"""Keepers on a Ray cluster."""

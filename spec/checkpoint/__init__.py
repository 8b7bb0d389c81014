"""A model's files, read with no torch."""

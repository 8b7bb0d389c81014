"""`rankguard bench`."""

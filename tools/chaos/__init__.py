"""`rankguard chaos`."""

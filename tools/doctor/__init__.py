"""`rankguard doctor`."""

"""The `rankguard` command."""

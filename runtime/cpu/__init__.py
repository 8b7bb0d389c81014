"""The host's cores and memory as a rank's device."""

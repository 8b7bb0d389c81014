"""What fits on the devices."""

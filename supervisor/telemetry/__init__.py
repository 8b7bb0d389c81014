"""What operators see: `/status`, metrics and incidents."""

"""The HTTP routes, and all that turns text into tokens and back."""

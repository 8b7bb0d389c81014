"""The model families, and how each one's config.json reads."""

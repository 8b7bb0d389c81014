"""Anthropic's dialect. It only translates, to a Query and from events."""

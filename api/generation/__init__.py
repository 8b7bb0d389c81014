"""From a Query to the engine's requests, and from their tokens to events."""

"""One step on one rank, from the front's message to its result."""

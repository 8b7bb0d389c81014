"""A rank as a process: how it is forked, and its life."""

"""Decides what each step computes. A state machine with no I/O."""

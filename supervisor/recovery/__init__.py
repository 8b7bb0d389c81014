"""Every recovery decision, as four small state machines. `policy.py` composes them, and is the place to start."""

"""Errors that are the user's to fix."""


class SetupError(Exception):
    """A wrong setting, model or machine. Its message is one line that names the cause, and no retry cures it."""

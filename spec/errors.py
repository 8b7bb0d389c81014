"""Errors that are the user's to fix."""

import difflib


class SetupError(Exception):
    """A wrong setting, model or machine. Its message is one line that names the cause, and no retry cures it."""


def suggestion(word: str, known: list[str]) -> str:
    """The end of a message about an unknown word, if a known one is near it."""
    near = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)
    return f"; did you mean {near[0]}?" if near else ""


def one_error(problems: list[str]) -> SetupError:
    """Joins the problems into one error, so that one run tells the user all that there is to change."""
    numbered = " ".join(f"({number}) {problem}" for number, problem in enumerate(problems, 1))
    return SetupError(problems[0] if len(problems) == 1 else f"{len(problems)} settings must change: {numbered}")

"""The errors that every layer shares, and the hint for a misspelt word."""

from collections.abc import Iterable
from difflib import get_close_matches


class RemoteError(Exception):
    """A call to the API server, Slurm or a cloud failed. That is foreseen, so it is logged without a traceback."""


class Invalid(ValueError):
    """Input that cannot be used. The message is for whoever wrote it: the field, the value and the fix."""


class Withheld(Exception):
    """A change that an admin has told gresgate not to make. The message says what it would have been."""


class Paused(Withheld):
    """A change that is withheld only until an admin's pause ends."""


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    if close := get_close_matches(word, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}"

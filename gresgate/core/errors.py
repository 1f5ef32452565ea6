from collections.abc import Iterable
from difflib import get_close_matches


class Invalid(ValueError):
    """Input that cannot be used. The message is for whoever wrote it: the field, the value and the fix."""


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    if close := get_close_matches(word, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}"

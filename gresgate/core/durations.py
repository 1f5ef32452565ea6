"""Time limits, in Slurm's spellings and in Go's."""

import math
import re

from gresgate.core.errors import Invalid

UNLIMITED = 2**32 - 1  # Slurm's INFINITE, which also compares as the longest limit

_SLURM = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", re.ASCII)
_UNITS = re.compile(r"(?:(\d{1,9})d)?(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})s)?", re.ASCII)
_DAY, _HOUR, _MINUTE = 86400, 3600, 60


def minutes(text: str) -> int:
    """As in Slurm, seconds round up and zero means no limit."""
    word = text.strip().lower()
    if word in ("unlimited", "infinite"):
        return UNLIMITED
    seconds = _seconds(word)
    if seconds is None or seconds >= (UNLIMITED - 1) * _MINUTE:
        raise Invalid(f"{text!r} is not a time limit; write it like 90, 4:00:00, 2-12, 1h30m or UNLIMITED")
    return math.ceil(seconds / _MINUTE) or UNLIMITED


def spell(limit: int) -> str:
    return "UNLIMITED" if limit == UNLIMITED else f"{limit} minutes"


def _seconds(word: str) -> int | None:
    if match := _SLURM.fullmatch(word):
        days, fields = match[1], match[2].split(":")
        units = (_HOUR, _MINUTE, 1) if days or len(fields) == 3 else (_MINUTE, 1)
        return int(days or 0) * _DAY + sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    if word and (match := _UNITS.fullmatch(word)):
        return sum(int(n or 0) * unit for n, unit in zip(match.groups(), (_DAY, _HOUR, _MINUTE, 1), strict=True))
    return None

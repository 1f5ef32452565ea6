"""Time limits, in Slurm's spellings, in Go's and in words."""

import math
import re

from gresgate.core.errors import Invalid

UNLIMITED = 2**32 - 1  # Slurm's INFINITE, which also compares as the longest limit

WANTED = "a time limit; write it like 90, 4:00:00, 2-12, 1h30m, 4 hours or UNLIMITED"

_SLURM = r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})"
_WITH_UNIT = r"(\d{1,9}) *(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
PATTERN = rf"\s*(?i:unlimited|infinite|{_SLURM}|{_WITH_UNIT}(?: *{_WITH_UNIT}){{0,3}})\s*"

_DAY, _HOUR, _MINUTE = 86400, 3600, 60
_UNITS = {"d": _DAY, "h": _HOUR, "m": _MINUTE, "s": 1}


def minutes(text: str) -> int:
    """Reads a time limit. As in Slurm, seconds round up and zero means no limit."""
    seconds = _seconds(text.strip().lower()) if re.fullmatch(PATTERN, text.strip(), re.ASCII) else None
    if seconds is None or seconds >= (UNLIMITED - 1) * _MINUTE:
        raise Invalid(f"{text!r} is not {WANTED}")
    return math.ceil(seconds / _MINUTE) or UNLIMITED


def spell(limit: int) -> str:
    return "UNLIMITED" if limit == UNLIMITED else f"{limit} minutes"


def _seconds(word: str) -> int:
    if match := re.fullmatch(_SLURM, word):
        days, fields = match[1], match[2].split(":")
        units = (_HOUR, _MINUTE, 1) if days or len(fields) == 3 else (_MINUTE, 1)
        return int(days or 0) * _DAY + sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return sum(int(number) * _UNITS[unit[0]] for number, unit in re.findall(_WITH_UNIT, word))

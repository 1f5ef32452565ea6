"""What a pod's annotations say about its time limit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.records import Record, interned


class Timing(Record, frozen=True):
    job_minutes: int | None = None  # the limit that its job was last asked for: 0 for none, None by an earlier release
    warn_seconds: int | None = None  # how long before it is stopped it wants a warning
    stops_by: int = 0  # set once it has been warned


def timing_of(annotations: Mapping[str, str]) -> Timing:
    """Reads the annotations. One that cannot be read counts as missing."""
    minutes, warn_seconds, stops_by = annotations.get(names.JOB_MINUTES, ""), None, 0
    with suppress(Invalid):
        warn_seconds = warning_asked_in(annotations)
    with suppress(KeyError, ValueError):
        stops_by = int(datetime.fromisoformat(annotations[names.STOPS_BY]).timestamp())
    return interned(Timing(int(minutes) if minutes.isdecimal() else None, warn_seconds, stops_by))


def warning_asked_in(annotations: Mapping[str, str]) -> int | None:
    if (text := annotations.get(names.WARN_SECONDS)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise Invalid(f'annotation {names.WARN_SECONDS}: {text[:40]!r} is not a number of seconds, like "600"')
    return int(text)

"""What a pod's annotations say about its time limit, and how its grace period fits into one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.records import Record, interned

MARGIN_SECONDS = 2  # for the deletion to reach the kubelet
_LARGEST_GRACE = 0.9  # of the limit


class Timing(Record, frozen=True):
    job_minutes: int | None = None  # the limit that its job was last asked for: 0 for none, None by an earlier release
    warn_seconds: int | None = None  # how long before it is stopped it wants a warning
    stops_by: int = 0  # set once it has been warned


_KEYS, _NONE = (names.JOB_MINUTES, names.WARN_SECONDS, names.STOPS_BY), Timing()


def timing_of(annotations: Mapping[str, str]) -> Timing:
    """Reads the annotations. One that cannot be read counts as missing."""
    if annotations.keys().isdisjoint(_KEYS):
        return _NONE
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


def grace_in(seconds: int, grace: int) -> int:
    """Returns the grace period that a pod gets within a limit of so many seconds.

    One that would leave the pod next to no time to run is cut to half of the limit. It is never zero, which would not
    wait for the pod to stop.
    """
    return max(1, grace if grace < seconds * _LARGEST_GRACE else seconds // 2)


def stop_within(start: int, seconds: int, grace: int) -> int:
    """Returns when to delete a pod, so that its grace period ends before the limit."""
    return start + seconds - grace - MARGIN_SECONDS

"""A job's settings, from the annotations on a pod and its owners, within its tenant's bounds."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from gresgate.core import durations, names
from gresgate.core.errors import Invalid, suggestion
from gresgate.core.objects.gres import Gres, parse_gres
from gresgate.core.objects.quantities import amount, mebibytes
from gresgate.core.objects.records import Record
from gresgate.core.slurm.tenants import PriorityMapping, Tenant

_MAX_TEXT = 512
_UNMAPPED = PriorityMapping()


class JobSettings(Record, frozen=True):
    account: str = ""
    partition: str = ""
    qos: str = ""
    reservation: str = ""
    constraints: str = ""
    licenses: str = ""
    wckey: str = ""
    job_name: str = ""
    gres: tuple[Gres, ...] = ()
    priority: int = 0
    min_nodes: int = 0
    max_nodes: int = 0
    timelimit: int = 0
    cpu_per_task: int = 0
    mem_per_node: int = 0
    exclusive: bool = False
    gang: str = ""
    gang_size: int = 0


def _text(value: str) -> str:
    if len(value) > _MAX_TEXT or not value.isprintable():
        raise Invalid(f"{value[:40]!r} must be one line of at most {_MAX_TEXT} characters")
    return value


def _positive(value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value) or not int(value):
        raise Invalid(f"{value!r} is not a positive whole number")
    return int(value)


def _flag(value: str) -> bool:
    if value.lower() not in ("true", "false"):
        raise Invalid(f'{value!r} is neither "true" nor "false"')
    return value.lower() == "true"


def _memory(value: str) -> int:
    if 0 < amount(value) < 2**20:
        raise Invalid(f"{value!r} counts bytes and is less than 1Mi; give a unit, like 8G or 16Gi")
    return mebibytes(amount(value))


_TEXTS = ("account", "partition", "qos", "reservation", "constraints", "licenses", "wckey", "job-name", "gang")
READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(_TEXTS, _text),
    **dict.fromkeys(("priority", "min-nodes", "max-nodes", "gang-size"), _positive),
    "gres": lambda value: parse_gres(_text(value)),
    "timelimit": durations.minutes,
    "cpu-per-task": lambda value: math.ceil(amount(value)),
    "mem-per-node": _memory,
    "exclusive": _flag,
}


def read_settings(*levels: Mapping[str, str]) -> JobSettings:
    """Merges the settings of several objects. Later ones override: give the root owner first and the pod last."""
    merged: dict[str, Any] = {}
    for annotations in levels:
        merged |= _read_level(annotations)
    return JobSettings(**merged)


def _read_level(annotations: Mapping[str, str]) -> dict[str, object]:
    level: dict[str, object] = {}
    for key, text in annotations.items():
        prefix, _, name = key.partition("/")
        if prefix + "/" not in (names.SETTINGS_PREFIX, names.BRIDGE_PREFIX):
            continue
        try:
            value = _read(name, text.strip())
            if level.setdefault(name.replace("-", "_"), value) != value:
                raise Invalid(f"{text!r} contradicts the same setting under the other prefix; keep one")
        except Invalid as error:
            raise Invalid(f"annotation {key}: {error}") from None
    return level


def _read(name: str, text: str) -> object:
    if name in ("user-id", "group-id", "user"):
        raise Invalid(
            "a pod cannot choose its Slurm user; remove this, for an admin maps each namespace or person to a user"
        )
    if name not in READERS:
        raise Invalid(f"no such setting; {suggestion(name, READERS)}")
    return READERS[name](text)


def time_limit_in(*levels: Mapping[str, str]) -> int:
    """Returns the minutes that these annotations ask for, or 0, whatever their other settings are."""
    return _only("timelimit", levels).timelimit


def gang_in(*levels: Mapping[str, str]) -> str:
    return _only("gang", levels).gang


def _only(name: str, levels: Iterable[Mapping[str, str]]) -> JobSettings:
    return read_settings(*({key: text for key, text in level.items() if key.endswith(f"/{name}")} for level in levels))


def within_bounds(
    settings: JobSettings, tenant: Tenant, deadline_seconds: int | None, priority_class: str = ""
) -> JobSettings:
    """Fills in what the PriorityClass stands for and then the tenant's defaults, and refuses what it may not have."""
    if settings.priority > tenant.max_priority:
        raise Invalid(f"priority {settings.priority} is above this namespace's maxPriority, {tenant.max_priority}")
    _allowed("reservation", settings.reservation, tenant.reservations)
    mapped = tenant.priority_classes.get(priority_class, _UNMAPPED)
    return replace(
        settings,
        account=_allowed("account", settings.account, tenant.accounts),
        partition=_allowed("partition", settings.partition or mapped.partition or "", tenant.partitions),
        qos=_allowed("qos", settings.qos or mapped.qos or "", tenant.qos),
        exclusive=settings.exclusive or mapped.exclusive,
        timelimit=time_limit_within(settings.timelimit, tenant, deadline_seconds),
    )


def _allowed(setting: str, value: str, allowed: tuple[str, ...] | None) -> str:
    if allowed is None:
        return value
    for name in value.split(",") if value else ():
        if name not in allowed:
            fix = suggestion(name, allowed) if allowed else "leave it out"
            raise Invalid(f"{setting} {name!r} is not allowed in this namespace; {fix}")
    return value or next(iter(allowed), "")


def time_limit_within(asked: int, tenant: Tenant, deadline_seconds: int | None = None) -> int:
    longest = tenant.max_time_limit or durations.UNLIMITED
    if asked > longest:
        raise Invalid(f"timelimit {durations.spell(asked)} is above this namespace's {durations.spell(longest)}")
    implied = min(math.ceil((deadline_seconds or 0) / 60), longest)
    return asked or implied or tenant.time_limit or tenant.max_time_limit or 0

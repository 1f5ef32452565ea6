"""Slurm's generic resources."""

import re
from typing import NamedTuple

from gresgate.core.errors import Invalid

_DETAIL = re.compile(r"\([^()]*\)")  # socket affinity or device indices, which may hold commas
_GRES = re.compile(r"(?:gres[/:])?([a-z][\w-]*)(?::([\w.+-]+?))??(?:[:=](\d{1,15})([kmgt]?))?", re.ASCII | re.I)


class Gres(NamedTuple):
    name: str
    type: str
    units: int

    def __str__(self) -> str:
        return ":".join(part for part in (self.name, self.type, str(self.units)) if part)


def parse_gres(text: str) -> tuple[Gres, ...]:
    items = (item.strip() for item in _DETAIL.sub("", text).replace(":no_consume", "").split(","))
    return tuple(_parse_one(item) for item in items if item)


def _parse_one(item: str) -> Gres:
    match = _GRES.fullmatch(item)
    if not match:
        raise Invalid(f"{item!r} is not a GRES; write it like gpu:8 or gpu:h100:8")
    name, kind, units, scale = match.groups()
    return Gres(name, kind or "", int(units or 1) * 1024 ** (" kmgt".index(scale.lower()) if scale else 0))

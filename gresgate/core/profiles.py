"""MIG profile names, as resource names spell them: 1g.10gb, 1g.10gb.me."""

import re
from functools import lru_cache
from typing import NamedTuple

from gresgate.core.errors import Invalid

_PROFILE = re.compile(r"([1-9]\d?)g\.([1-9]\d{0,3})gb((?:[.-](?:me|gfx|all))*)", re.ASCII)
_IN_GRES_TYPE = re.compile(r"(?:.*_)?(\d+g\.\d+gb.*)", re.ASCII)
# Drivers have rounded 3g.40gb and larger down by one. Below that, one gigabyte tells two real profiles apart.
_DRIFTS_FROM_GB = 39


class ProfileName(NamedTuple):
    compute: int
    gigabytes: int
    suffix: str


@lru_cache(maxsize=1024)
def parse_profile(name: str) -> ProfileName:
    if match := _PROFILE.fullmatch(name):
        return ProfileName(int(match[1]), int(match[2]), match[3])
    if match := re.fullmatch(r"\d+c\.(.+)", name):
        raise Invalid(f"{name!r} is a compute instance, and gresgate carves whole slices; ask for {match[1]}")
    if name.endswith(".shared"):
        raise Invalid(f"{name!r} is time-sliced, and a slice has one owner; ask for {name.removesuffix('.shared')}")
    raise Invalid(f"{name!r} is not a MIG profile; write it like 1g.10gb or 1g.10gb.me")


def is_profile(name: str) -> bool:
    return _PROFILE.fullmatch(name) is not None


def same_profile(one: str, other: str) -> bool:
    if not (is_profile(one) and is_profile(other)):
        return one == other
    a, b = parse_profile(one), parse_profile(other)
    drift = 1 if min(a.gigabytes, b.gigabytes) >= _DRIFTS_FROM_GB else 0
    return (a.compute, a.suffix) == (b.compute, b.suffix) and abs(a.gigabytes - b.gigabytes) <= drift


def from_nvidia(name: str) -> str:
    """`+` is not legal in a resource name."""
    return name.removeprefix("MIG ").replace("+", ".").replace(",", ".")


def profile_of_gres_type(kind: str) -> str | None:
    """Slurm's autodetection prefixes the model: nvidia_h100_80gb_hbm3_1g.10gb."""
    match = _IN_GRES_TYPE.fullmatch(kind)
    return from_nvidia(match[1]) if match else None

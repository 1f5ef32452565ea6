"""MIG profile names, as resource names spell them: 1g.10gb, 1g.10gb.me, 1g.24gb.me.all, 1g.24gb.gfx, 1g.24gb-me."""

import re
from functools import lru_cache
from typing import NamedTuple

from gresgate.core.errors import Invalid

PATTERN = r"([1-9]\d?)g\.([1-9]\d{0,3})gb((?:[.-](?:me|gfx|all))*)"
WANTED = "a MIG profile; write it like 1g.10gb or 1g.10gb.me"

_PROFILE = re.compile(PATTERN, re.ASCII)
_IN_GRES_TYPE = re.compile(r"(?:.*_)?(\d+g\.\d+gb.*)", re.ASCII)
# What some drivers have called the profiles of 80 GB GPUs. Elsewhere one gigabyte tells two real profiles apart.
_OLD_SPELLINGS = {"3g.39gb": "3g.40gb", "4g.39gb": "4g.40gb", "7g.79gb": "7g.80gb"}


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
    raise Invalid(f"{name!r} is not {WANTED}")


def is_profile(name: str) -> bool:
    return _PROFILE.fullmatch(name) is not None


def usual_spelling(name: str) -> str:
    return _OLD_SPELLINGS.get(name, name)


def same_profile(one: str, other: str) -> bool:
    return usual_spelling(one) == usual_spelling(other)


def has_graphics(name: str) -> bool:
    return name.endswith(".gfx")


def takes_all_media_engines(name: str) -> bool:
    return name.endswith(".me.all")


def can_share_a_gpu(one: str, other: str) -> bool:
    """Says whether two profiles' decoders and encoders let them share a GPU.

    One that takes them all leaves room only for one with none.
    """
    return not any(takes_all_media_engines(a) and not b.endswith("-me") for a, b in ((one, other), (other, one)))


def from_nvidia(name: str) -> str:
    """Spells NVIDIA's name of a profile as a resource name, in which `+` is not legal."""
    return name.removeprefix("MIG ").replace("+", ".").replace(",", ".")


def profile_of_gres_type(kind: str) -> str | None:
    """Finds the profile in a GRES type.

    Slurm's autodetection prefixes the model: nvidia_h100_80gb_hbm3_1g.10gb.
    """
    match = _IN_GRES_TYPE.fullmatch(kind)
    return from_nvidia(match[1]) if match else None

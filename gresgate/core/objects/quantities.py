"""Kubernetes quantities, read exactly."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from gresgate.core.errors import Invalid

Quantity = str | int | float

_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_SCALES = {unit: Fraction(10) ** power for unit, power in _DECIMAL.items()} | {
    f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", start=1)
}
_QUANTITY = re.compile(r"\+?(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE]([+-]?\d{1,2})|([a-zA-Z]{0,2}))", re.ASCII)


@lru_cache(maxsize=4096)
def amount(quantity: Quantity) -> Fraction:
    match = _QUANTITY.fullmatch(str(quantity).strip())
    if not match or (match[3] or "") not in _SCALES:
        raise Invalid(f"{quantity!r} is not a quantity; write it like 500m, 1.5, 8G or 16Gi")
    number, exponent, unit = match.groups()
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SCALES[unit])


def count(quantity: Quantity) -> int:
    value = amount(quantity)
    if value.denominator != 1:
        raise Invalid(f"{quantity!r} is not a whole number; devices cannot be shared")
    return int(value)


def mebibytes(size: Fraction) -> int:
    """Converts bytes to Slurm's megabytes, which are binary. It rounds up, so a pod never gets too little."""
    return math.ceil(size / 2**20)

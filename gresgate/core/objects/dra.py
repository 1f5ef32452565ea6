"""Finds the GPUs and MIG slices among what a pod asks of other DRA drivers.

A driver's devices are chosen by CEL. Only plain comparisons of the driver, the type and the profile are understood.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gresgate.core import names
from gresgate.core.objects.demand import MAX_SLICES
from gresgate.core.objects.profiles import from_nvidia, is_profile
from gresgate.core.objects.records import Record

_NVIDIA, _AMD, _MIG_CLASS = "gpu.nvidia.com", "gpu.amd.com", "mig.nvidia.com"
GPU_DRIVERS = {_NVIDIA: names.NVIDIA_GPU, _AMD: "amd.com/gpu"}  # each has a DeviceClass of its own name
_COMPARISON = re.compile(
    r"""device\.(?:(driver)|attributes\[['"]gpu\.nvidia\.com['"]\]\.(type|profile))\s*==\s*['"]([^'"]*)['"]"""
)
_NOT_A_CONJUNCTION = ("||", "?", "!(")


class _Cel(Record, frozen=True):
    expression: str = ""


class _Selector(Record, frozen=True):
    cel: _Cel = _Cel()


class DeviceClassSpec(Record, frozen=True):
    selectors: tuple[_Selector, ...] = ()
    config: tuple[Any, ...] = ()
    extended_resource_name: str = ""  # which the API server keeps only where DRA can serve resource names


class Exactly(Record, frozen=True):
    device_class_name: str = ""
    selectors: tuple[_Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    capacity: Any = None


class DeviceRequest(Record, frozen=True):
    name: str = ""
    exactly: Exactly | None = None
    first_available: tuple[Exactly, ...] = ()

    @property
    def choices(self) -> tuple[Exactly, ...]:
        return (self.exactly,) if self.exactly else self.first_available


class DeviceClaim(Record, frozen=True):
    """The `devices` of a ResourceClaim's spec."""

    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[Any, ...] = ()
    config: tuple[Any, ...] = ()


class Devices(NamedTuple):
    request: str
    resource: str  # the name by which a device plugin would offer them
    number: int


class GpuClaim(NamedTuple):
    """What one claim, template or resource name asks for in GPUs and slices."""

    devices: tuple[Devices, ...] = ()
    is_served: bool = False  # by a driver in this cluster, as far as its DeviceClasses show
    uncountable: str = ""  # why no Slurm job can stand for it
    needs_driver: str = ""  # what it has that only its own driver could honour
    is_missing: bool = False


def gpu_claim(claim: DeviceClaim, classes: Mapping[str, DeviceClassSpec]) -> GpuClaim:
    """Reads a claim. `classes` are those of its DeviceClasses that exist."""
    found: list[GpuClaim] = []
    for request in claim.requests:
        choices = [_of_request(request.name, each, classes.get(each.device_class_name)) for each in request.choices]
        first = next((choice for choice in choices if choice.devices), GpuClaim(needs_driver="other devices too"))
        found.append(first._replace(uncountable="firstAvailable") if first.devices and not request.exactly else first)
    gpus = [each for each in found if each.devices]
    extras = ["constraints"] * bool(claim.constraints) + ["a config"] * bool(claim.config)
    return GpuClaim(
        tuple(devices for each in gpus for devices in each.devices),
        all(each.is_served for each in gpus),
        next((each.uncountable for each in gpus if each.uncountable), ""),
        next(filter(None, (*(each.needs_driver for each in found), *extras)), ""),
    )


def _of_request(name: str, asked: Exactly, device_class: DeviceClassSpec | None) -> GpuClaim:
    spec = device_class or DeviceClassSpec()
    conditions = [part for selector in (*spec.selectors, *asked.selectors) for part in _conjuncts(selector.cel)]
    equal = {match[1] or match[2]: match[3] for part in conditions if (match := _COMPARISON.fullmatch(part))}
    words = " ".join((asked.device_class_name.replace(_MIG_CLASS, _NVIDIA), *conditions))
    if (driver := next((driver for driver in GPU_DRIVERS if driver in words), None)) is None:
        return GpuClaim()
    profile = from_nvidia(equal.get("profile", ""))
    is_slice = bool(profile) or equal.get("type") == "mig" or asked.device_class_name == _MIG_CLASS
    devices = Devices(name, names.MIG_PREFIX + profile if is_slice else GPU_DRIVERS[driver], asked.count)
    uncountable = {
        f"allocationMode: {asked.allocation_mode}": asked.allocation_mode != "ExactCount",
        "adminAccess": asked.admin_access,
        f"a count above {MAX_SLICES}": asked.count > MAX_SLICES,
        f"no selector like device.attributes['{_NVIDIA}'].profile == '1g.10gb'": is_slice and not is_profile(profile),
    }
    needs_driver = {
        **{f"the selector {part[:80]!r}": not _COMPARISON.fullmatch(part) for part in conditions},
        f"devices of type {equal.get('type')!r}": equal.get("type", "gpu") not in ("gpu", "mig"),
        f"the config of DeviceClass {asked.device_class_name!r}": bool(spec.config),
        "a capacity": bool(asked.capacity),
    }
    return GpuClaim((devices,), device_class is not None, _first_true(uncountable), _first_true(needs_driver))


def _conjuncts(cel: _Cel) -> Iterator[str]:
    is_opaque = any(operator in cel.expression for operator in _NOT_A_CONJUNCTION)
    return (part.strip() for part in ([cel.expression] if is_opaque else cel.expression.split("&&")))


def _first_true(facts: Mapping[str, bool]) -> str:
    return next((fact for fact, holds in facts.items() if holds), "")

"""What a pod asks for, added up as the scheduler adds it up."""

import math
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property, lru_cache

import msgspec

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import Container, PodSpec
from gresgate.core.objects.profiles import parse_profile
from gresgate.core.objects.quantities import amount, count, mebibytes
from gresgate.core.objects.records import Record

MAX_SLICES = 128  # sixteen GPUs of eight: more than any node holds
WHOLE = "whole"  # stands for the profile of a whole GPU
_LONGEST_REMEMBERED = 4096


class SliceRequest(Record, frozen=True):
    """One slice or whole GPU, and the containers that see it. They never run at the same time."""

    profile: str
    containers: tuple[str, ...]


class Demand(Record, frozen=True, cache_hash=True, dict=True, gc=True):  # the last two are for `cached_property`
    millicpus: int = 0
    mebibytes: int = 0
    gpus: int = 0
    slices: tuple[SliceRequest, ...] = ()
    tpus: int = 0
    shared_gpus: int = 0  # time-sliced, which no Slurm job can stand for
    memory: int = 0  # in bytes, as the scheduler counts it
    whole_gpus: tuple[SliceRequest, ...] = ()  # `gpus` one by one, if the agent could hand them all out
    claimed: tuple[str, ...] = ()  # the profile of each slice or whole GPU that another DRA driver hands out

    @property
    def profiles(self) -> tuple[str, ...]:
        return self._profiles  # the released API has a plain property

    @cached_property
    def _profiles(self) -> tuple[str, ...]:
        return tuple(request.profile for request in self.slices)

    @property
    def wants_devices(self) -> bool:
        return bool(self.gpus or self.slices or self.claimed)

    def spell_slices(self) -> str:
        if self.whole_gpus and not self.slices:
            return "a whole GPU" if len(self.whole_gpus) == 1 else f"{len(self.whole_gpus)} whole GPUs"
        return _spelled(self.profiles)


@lru_cache(maxsize=256)
def _spelled(profiles: tuple[str, ...]) -> str:
    return " + ".join(name if n == 1 else f"{n} x {name}" for name, n in Counter(profiles).items())


def demand_of(spec: PodSpec) -> Demand:
    """Adds up what a pod asks for.

    Results are cached, for exact arithmetic is slow, and a workload's pods all ask for the same.
    """
    asking = msgspec.json.encode(PodSpec(spec.containers, spec.init_containers, spec.resources, spec.overhead))
    return (_remembered if len(asking) < _LONGEST_REMEMBERED else _demand)(asking)


def _demand(asking: bytes) -> Demand:
    spec = msgspec.json.decode(asking, type=PodSpec)
    gpus = sum(total_of(spec, name) for name in names.WHOLE_GPUS)
    are_all_nvidias = 0 < gpus == _total(spec, names.NVIDIA_GPU) <= MAX_SLICES
    return Demand(
        millicpus=math.ceil(_total(spec, "cpu") * 1000),
        mebibytes=mebibytes(_total(spec, "memory")),
        gpus=gpus,
        slices=_slices(spec),
        tpus=total_of(spec, names.TPU),
        shared_gpus=total_of(spec, names.SHARED_GPU),
        memory=total_of(spec, "memory"),
        whole_gpus=_devices(spec, _whole_gpus) if are_all_nvidias else (),
    )


_remembered = lru_cache(maxsize=1024)(_demand)


def total_of(spec: PodSpec, resource: str) -> int:
    return math.ceil(_total(spec, resource))


def _total(spec: PodSpec, resource: str) -> Fraction:
    def asked(container: Container) -> Fraction:
        return amount(container.resources.asked.get(resource, 0))

    overhead = amount(spec.overhead.get(resource, 0))
    if resource in spec.resources.asked:
        return amount(spec.resources.asked[resource]) + overhead
    sidecars = peak = Fraction()
    for container in spec.init_containers:
        peak = max(peak, sidecars + asked(container))
        if container.restart_policy == "Always":
            sidecars += asked(container)
    return max(peak, sum(map(asked, spec.containers), sidecars)) + overhead


def _slices(spec: PodSpec) -> tuple[SliceRequest, ...]:
    slices = _devices(spec, _profiles)
    if len(slices) > MAX_SLICES:
        raise Invalid(f"the pod asks for {len(slices)} slices, and no node holds more than {MAX_SLICES}")
    return slices


def _devices(spec: PodSpec, profiles_of: Callable[[Container], list[str]]) -> tuple[SliceRequest, ...]:
    """Lists the pod's slices or whole GPUs.

    An init container borrows those of containers that start after it, as it would from a device plugin.
    """
    sidecars = [c for c in spec.init_containers if c.restart_policy == "Always"]
    kept = [SliceRequest(profile, (c.name,)) for c in sidecars for profile in profiles_of(c)]
    lendable = [(profile, [c.name]) for c in spec.containers for profile in profiles_of(c)]
    for container in spec.init_containers:
        for profile in () if container in sidecars else profiles_of(container):
            lender = next((users for p, users in lendable if p == profile and container.name not in users), None)
            if lender is None:
                lendable.append((profile, [container.name]))
            else:
                lender.append(container.name)
    return *kept, *(SliceRequest(profile, tuple(users)) for profile, users in lendable)


def _whole_gpus(container: Container) -> list[str]:
    return [WHOLE] * min(math.ceil(amount(container.resources.asked.get(names.NVIDIA_GPU, 0))), MAX_SLICES)


def _profiles(container: Container) -> list[str]:
    profiles: list[str] = []
    for resource, quantity in sorted(container.resources.asked.items()):
        if not resource.startswith(names.MIG_PREFIX):
            continue
        profile = resource.removeprefix(names.MIG_PREFIX)
        try:
            if wanted := count(quantity):
                parse_profile(profile)
            if wanted > MAX_SLICES:
                raise Invalid(f"{quantity!r} is more than the {MAX_SLICES} slices that a node can hold")
        except Invalid as error:
            raise Invalid(f"container {container.name!r}, resource {resource}: {error}") from None
        profiles += [profile] * wanted
    return profiles

"""The agent's own record of which slices it made and for whom. Any slice that is not in it is someone else's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gresgate.agent.files import write_atomically
from gresgate.core import names
from gresgate.core.mig.gpu_node import Allocation, Place
from gresgate.core.objects.pod import PodRef
from gresgate.core.objects.records import Record
from gresgate.nvml.api import Device, Instance


class Claim(NamedTuple):
    """Names a ResourceClaim. The agent knows no other kind of claim."""

    namespace: str
    name: str


class Holding(Place, frozen=True):
    """A slice that the agent has made, or is making, for a pod, or a GPU that it keeps whole for one."""

    pod: PodRef
    claim: str
    containers: tuple[str, ...]
    making: bool = False  # written before NVML is called, so that a crash leaves no slice unaccounted for
    devices: tuple[Device, ...] = ()  # empty while the slice does not exist
    handed: tuple[Device, ...] = ()  # what the kubelet was given; empty unless it has the ResourceClaim prepared
    job: int | None = None  # whose fence it is behind

    @classmethod
    def of(cls, a: Allocation) -> "Holding":
        return cls(a.gpu, a.profile, a.start, a.size, a.pod, a.claim, a.containers, job=a.job)

    @property
    def prepared(self) -> bool:
        return bool(self.handed)

    def serves(self, allocation: Allocation) -> bool:
        return (self.place, self.pod, self.job) == (allocation.place, allocation.pod, allocation.job)

    def is_(self, instance: Instance) -> bool:
        made = self.making or (bool(self.devices) and instance.devices in ((), self.devices))
        return made and instance.place == self.place


def claim_of(piece: Holding | Allocation) -> Claim:
    return Claim(piece.pod.namespace, piece.claim)


class _File(Record, frozen=True, omit_defaults=False):
    holdings: list[Holding]
    v: int = names.FORMAT


class Holdings:
    def __init__(self, path: Path) -> None:
        self._path = path
        stored = msgspec.json.decode(path.read_bytes(), type=_File).holdings if path.exists() else []
        self._by_place = {holding.place: holding for holding in stored}

    def __iter__(self) -> Iterator[Holding]:
        return iter(list(self._by_place.values()))

    def serving(self, allocation: Allocation) -> Holding | None:
        holding = self._by_place.get(allocation.place)
        return holding if holding and holding.serves(allocation) else None

    def put(self, holding: Holding, **changes: object) -> Holding:
        holding = replace(holding, **changes)
        self._save(self._by_place | {holding.place: holding})
        return holding

    def drop(self, holding: Holding) -> None:
        self._save({place: other for place, other in self._by_place.items() if place != holding.place})

    def _save(self, holdings: dict[Place, Holding]) -> None:
        if holdings != self._by_place:
            write_atomically(self._path, msgspec.json.encode(_File(list(holdings.values()))))
            self._by_place = holdings

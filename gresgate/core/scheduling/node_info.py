"""One node, with the pods on it and the free slots of its GPUs."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gresgate.core.mig.geometry import Layout, layout_of
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, GpuState, Place, Reservation
from gresgate.core.mig.packing import Packing, can_pack, pack
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata, interned

_PACKINGS_KEPT = 32
_IN_NO_POOL = GpuNode(Metadata(), GpuNodeSpec(in_slurm=False))


class Requests(NamedTuple):
    """The sum of what some pods ask for."""

    millicpus: int = 0
    memory: int = 0
    gpus: int = 0
    tpus: int = 0
    pods: int = 0

    @classmethod
    def of(cls, pods: Iterable[Pod]) -> "Requests":
        return cls(*map(sum, zip(*map(_requests, pods), strict=True)))


def _requests(pod: Pod) -> tuple[int, ...]:
    demand = pod.demand
    return demand.millicpus, demand.memory, demand.gpus, demand.tpus, 1


class NodeInfo:
    """Says what a node has free. A slot is taken while it is allotted, carved, or assumed for a pod."""

    def __init__(self, node: Node, record: GpuNode | None, pods: Mapping[str, Pod]) -> None:
        self.name = node.name
        self.node = node
        self.record = record = record or _IN_NO_POOL
        self.pods = pods  # bound or assumed, of every scheduler
        self.closed = why_closed(node, record)
        self.owners = tuple(dict.fromkeys(allocation.pod.uid for allocation in record.spec.allocations))
        # The GPUs as they would be once all of our pods had left, as the ledger has them, and with what is assumed.
        emptied, taken = self.emptied_gpus(), {p.place for p in (*record.spec.allocations, *record.status.slices)}
        self.emptied = interned(tuple(emptied.values()))
        self.recorded = {} if self.closed else _plus(emptied, taken - self._foreign())
        self.gpus = self.recorded
        self._assumed: Mapping[str, tuple[Place, ...]] = {}
        self._requested: Requests | None = None
        self._packings: dict[tuple[tuple[str, ...], tuple[str, ...]], Packing | None] = {}

    def count(self, pod: Pod, operation: Callable[[int, int], int]) -> None:
        """Adds or subtracts the requests of a pod that has come or gone."""
        if self._requested:
            self._requested = Requests._make(map(operation, self._requested, _requests(pod)))

    def refresh(self, assumed: Mapping[str, tuple[Place, ...]]) -> None:
        """Takes in the slices of the pods that are on their way."""
        if not (assumed or self._assumed):
            return
        if (assumed := {uid: places for uid, places in assumed.items() if uid not in self.owners}) != self._assumed:
            self._assumed, self._packings = assumed, {}
            self.gpus = _plus(self.recorded, (place for places in assumed.values() for place in places))

    @property
    def requested(self) -> Requests:
        if self._requested is None:
            self._requested = Requests.of(self.pods.values())
        return self._requested

    def emptied_gpus(self) -> dict[str, Layout]:
        return _plus(_empty_gpus(self.record), self._foreign())

    def could_hold(self, pod: Pod) -> bool:
        """Says whether the pod's slices would fit once all of our pods had left."""
        return can_pack(self.emptied, pod.demand.profiles)

    def pack(self, pod: Pod) -> Packing | None:
        """Finds places for the pod's slices, and leaves out the GPUs that are reserved against it."""
        if pod.key in self.owners:
            # A bind that failed never rolls back, and the next one uses what it allotted.
            places = tuple(allocation.place for allocation in self.record.allocations_of(pod.key))
            return Packing((-math.inf, 0), places) if all(place.gpu in self.gpus for place in places) else None
        if pod.key in self._assumed:
            return Packing((-math.inf, 0), self._assumed[pod.key])
        reservation = self.reservation_against(pod)
        return self._pack(pod.demand.profiles, reservation.gpus if reservation else ())

    def pack_despite_reservation(self, pod: Pod) -> Packing | None:
        packing = None if pod.key in self.owners else self._pack(pod.demand.profiles, ())
        return packing and packing._replace(cost=(math.inf, 0))

    def reservation_against(self, pod: Pod) -> Reservation | None:
        reservation = self.record.spec.reservation
        if reservation is None or reservation.pod.uid == pod.key or pod.priority > reservation.priority:
            return None
        return reservation

    def _foreign(self) -> set[Place]:
        return {piece.place for piece in self.record.status.slices if not piece.pod_uid}

    def _pack(self, profiles: tuple[str, ...], barred: tuple[str, ...]) -> Packing | None:
        if (profiles, barred) not in self._packings:
            if len(self._packings) == _PACKINGS_KEPT:  # users can make up any number of requests
                self._packings.clear()
            gpus = {uuid: gpu for uuid, gpu in self.gpus.items() if uuid not in barred}
            self._packings[profiles, barred] = pack(gpus, profiles)
        return self._packings[profiles, barred]


def _empty_gpus(record: GpuNode) -> dict[str, Layout]:
    empty = {model.name: layout_of(model) for model in record.status.models}
    return {
        gpu.uuid: empty[gpu.model] for gpu in record.status.gpus if gpu.state is GpuState.READY and gpu.model in empty
    }


def _plus(gpus: dict[str, Layout], places: Iterable[Place]) -> dict[str, Layout]:
    changed: dict[str, Layout] = {}
    for place in places:
        if place.gpu in gpus:
            changed[place.gpu] = changed.get(place.gpu, gpus[place.gpu]).plus(place.profile, place.mask)
    return gpus | changed if changed else gpus


def why_closed(node: Node, record: GpuNode) -> str:
    """Says why no slice can be carved on the node now, or returns an empty string."""
    status = record.status
    if not record.spec.carve:
        return "its pool does not carve it"
    if not node.ready:
        return "it is not Ready"
    if not status.boot_id or status.boot_id != node.boot_id:
        return "its agent has not reported since it booted"
    if status.problem:
        return status.problem
    if node.advertised_slices:
        return "a device plugin advertises MIG slices on it"
    if not any(gpu.state is GpuState.READY for gpu in status.gpus):
        return next((gpu.problem for gpu in status.gpus if gpu.problem), "it has no usable GPU")
    return ""

"""One node, with the pods on it and what is free of its GPUs."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.mig.geometry import Layout, layout_of
from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNode, GpuNodeSpec, GpuState, Place, Reservation
from gresgate.core.mig.gpu_order import GpuMap, gpu_map
from gresgate.core.mig.packing import Packing, can_pack, pack
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata, interned

_PACKINGS_KEPT = 32
_NO_MAP = GpuMap()
_NONE_RESERVED: Mapping[str, Reservation] = {}  # shared by most nodes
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
    """Says what a node has free. A slot or a whole GPU is taken while it is allotted, held, or assumed for a pod."""

    def __init__(self, node: Node, record: GpuNode | None, pods: Mapping[str, Pod]) -> None:
        self.name = node.name
        self.node = node
        self.record = record = record or _IN_NO_POOL
        self.pods = pods  # bound or assumed, of every scheduler
        self.closed = why_closed(node, record)
        self.owners = tuple(dict.fromkeys(allocation.pod.uid for allocation in record.spec.allocations))
        # The GPUs for slices: once all of our pods had left, as the ledger has them, and with what is assumed.
        emptied, taken = self.emptied_gpus(), {p.place for p in (*record.spec.allocations, *record.status.slices)}
        self.emptied = interned(tuple(emptied.values()))
        self.recorded = {} if self.closed else _plus(_carvable_now(emptied, record), taken - self._foreign())
        self.gpus = self.recorded
        self.whole = _whole_gpus(record) if record.spec.whole_gpus else ()  # those that could serve whole
        self.gpu_map = gpu_map(record) if record.spec.whole_gpus and record.spec.in_slurm else _NO_MAP
        self._reserved = record.spec.reservations_by_gpu() or _NONE_RESERVED
        self.assumed: Mapping[str, tuple[Place, ...]] = {}
        self._requested: Requests | None = None
        self._packings: dict[tuple[tuple[str, ...], tuple[str, ...]], Packing | None] = {}

    def count(self, pod: Pod, operation: Callable[[int, int], int]) -> None:
        """Adds or subtracts the requests of a pod that has come or gone."""
        if self._requested:
            self._requested = Requests._make(map(operation, self._requested, _requests(pod)))

    def refresh(self, assumed: Mapping[str, tuple[Place, ...]]) -> None:
        """Takes in the places of the pods that are on their way."""
        if not (assumed or self.assumed):
            return
        if (assumed := {uid: places for uid, places in assumed.items() if uid not in self.owners}) != self.assumed:
            self.assumed, self._packings = assumed, {}
            self.gpus = _plus(self.recorded, (place for places in assumed.values() for place in places))

    @property
    def requested(self) -> Requests:
        if self._requested is None:
            self._requested = Requests.of(self.pods.values())
        return self._requested

    @property
    def free_whole(self) -> list[str]:
        """The GPUs that a pod could have whole now."""
        spec, assumed = self.record.spec, (place for places in self.assumed.values() for place in places)
        taken = {place.gpu for place in (*spec.allocations, *self.record.status.slices, *assumed)}
        taken.update(loan.gpu for loan in spec.loans)
        return [] if self.closed else [uuid for uuid in self.whole if uuid not in taken]

    def emptied_gpus(self) -> dict[str, Layout]:
        return _plus(_empty_gpus(self.record), self._foreign())

    def offers(self, place: Place) -> bool:
        return (place.gpu in self.whole and not self.closed) if place.is_whole else place.gpu in self.gpus

    def share_of(self, place: Place) -> float:
        """Returns how much of a GPU the place is."""
        return min(place.size / self._slots, 1)

    def share_for(self, pod: Pod) -> float:
        """Returns how many GPUs the pod's slices or whole GPUs would count as here."""
        if not pod.demand.slices:
            return len(pod.devices)
        packing = pack(self.emptied_gpus(), pod.demand.profiles)
        return sum(map(self.share_of, packing.places)) if packing else 0

    def could_hold(self, pod: Pod) -> bool:
        """Says whether the pod's slices would fit once all of our pods had left."""
        return can_pack(self.emptied, pod.demand.profiles)

    def granted_gpus(self, pod: Pod) -> tuple[str, ...]:
        """Returns the GPUs that the pod's job holds for it. In a gang, the job may hold more than this pod asks for."""
        return self.gpu_map.uuids_of(pod.grant.gpus)[: len(pod.devices)] if pod.grant else ()

    def barred_gpus(self, pod: Pod) -> tuple[str, ...]:
        """Returns the GPUs on which a pod with a job may have no slice: those without a loan that outlasts it."""
        if not (pod.needs_job and self.record.spec.on_demand):
            return ()
        loans = self.record.open_loans()
        return tuple(gpu for gpu in self.gpus if gpu not in loans or (pod.grant and not loans[gpu].outlasts(pod.grant)))

    def holder_of(self, place: Place, pod: Pod) -> tuple[int | None, str]:
        """Returns the Slurm job that holds the place's GPU, if one does, and the boot for which that is known."""
        record = self.record
        if not (pod.needs_job and record.spec.whole_gpus):
            return None, ""
        return pod.job if place.is_whole else record.open_loans()[place.gpu].job, record.status.boot_id

    def pack(self, pod: Pod) -> Packing | None:
        """Finds places for the pod's slices or whole GPUs, and leaves out the GPUs that are reserved against it."""
        if pod.key in self.owners:
            # A bind that failed never rolls back, and the next one uses what it allotted.
            allotted = self.record.allocations_of(pod.key)
            places = tuple(allocation.place for allocation in allotted)
            return Packing((-math.inf, 0), places) if self._still_serve(pod, allotted) else None
        if pod.key in self.assumed:
            return Packing((-math.inf, 0), self.assumed[pod.key])
        return self._pack(pod, tuple(self.reserved_against(pod)))

    def pack_despite_reservation(self, pod: Pod) -> Packing | None:
        packing = None if pod.key in self.owners else self._pack(pod, ())
        return packing and packing._replace(cost=(math.inf, 0))

    def may_have_room(self, pod: Pod) -> bool:
        """Says whether `pack` or `pack_despite_reservation` might find places, for less than they cost."""
        return pod.key in self.owners or pod.key in self.assumed or self._pack(pod, ()) is not None

    def reserved_against(self, pod: Pod) -> dict[str, Reservation]:
        """Returns, by GPU, the reservation that keeps the pod off it."""
        by_gpu = self._reserved.items()
        return {gpu: each for gpu, each in by_gpu if each.pod.uid != pod.key and each.priority >= pod.priority}

    @cached_property
    def _slots(self) -> int:
        return max([1, *(model.slots for model in self.record.status.models)])

    def _foreign(self) -> set[Place]:
        return {piece.place for piece in self.record.status.slices if not piece.pod_uid}

    def _still_serve(self, pod: Pod, allotted: tuple[Allocation, ...]) -> bool:
        """Says whether an earlier bind's allocations will do as they are. The pod may have another job by now.

        That bind's Binding may still land, and start the pod on whatever the ledger has by then. So no bind may change
        their GPUs, job or boot. They are left to the sweeper, which defeats that Binding first.
        """
        gpus = tuple(allocation.gpu for allocation in allotted)
        if pod.needs_whole_gpus and pod.needs_job and gpus != self.granted_gpus(pod):
            return False
        if not (pod.needs_whole_gpus or set(gpus).isdisjoint(self.barred_gpus(pod))):
            return False
        return all(self.offers(each) and (each.job, each.boot_id) == self.holder_of(each, pod) for each in allotted)

    def _pack_whole(self, pod: Pod, reserved: tuple[str, ...]) -> Packing | None:
        """Takes the GPUs that Slurm granted, or else any. The fewer a node has left, the better it is."""
        free = [uuid for uuid in self.free_whole if uuid not in reserved]
        gpus = self.granted_gpus(pod) if pod.needs_job else free[: len(pod.devices)]
        if len(gpus) < len(pod.devices) or not set(gpus).issubset(free):
            return None
        return Packing((len(free), 0), tuple(map(Place.whole, gpus)))

    def _pack(self, pod: Pod, reserved: tuple[str, ...]) -> Packing | None:
        if not pod.demand.slices:
            return self._pack_whole(pod, reserved)
        profiles, barred = pod.demand.profiles, reserved + self.barred_gpus(pod)
        if (profiles, barred) not in self._packings:
            if len(self._packings) == _PACKINGS_KEPT:  # users can make up any number of requests
                self._packings.clear()
            gpus = {uuid: gpu for uuid, gpu in self.gpus.items() if uuid not in barred}
            self._packings[profiles, barred] = pack(gpus, profiles)
        return self._packings[profiles, barred]


def _empty_gpus(record: GpuNode) -> dict[str, Layout]:
    """Returns the GPUs that have MIG on, or may turn it on."""
    if record.spec.whole_gpus and not record.spec.on_demand:
        return {}
    empty = {model.name: layout_of(model) for model in record.status.models}
    known = (gpu for gpu in _in_service(record) if gpu.model in empty)
    return {gpu.uuid: empty[gpu.model] for gpu in known if not (gpu.whole and gpu.fixed)}


def _in_service(record: GpuNode) -> list[Gpu]:
    """Returns the GPUs that take new pods. A fatal error counts at once, before the GPU has been cordoned for it."""
    cordoned = {cordon.gpu for cordon in record.spec.cordons}
    return [g for g in record.status.gpus if g.state is GpuState.READY and not g.fatal and g.uuid not in cordoned]


def _carvable_now(gpus: dict[str, Layout], record: GpuNode) -> dict[str, Layout]:
    """Leaves out those of Slurm's GPUs that are not borrowed, or not yet in MIG mode."""
    if not record.spec.needs_loans:
        return gpus
    lent = record.open_loans().keys() - {gpu.uuid for gpu in record.status.gpus if gpu.whole}
    return {uuid: layout for uuid, layout in gpus.items() if uuid in lent}


def _whole_gpus(record: GpuNode) -> tuple[str, ...]:
    """Returns the GPUs that have MIG off, or may turn it off."""
    return tuple(gpu.uuid for gpu in _in_service(record) if gpu.whole or (record.spec.on_demand and not gpu.fixed))


def _plus(gpus: dict[str, Layout], places: Iterable[Place]) -> dict[str, Layout]:
    changed: dict[str, Layout] = {}
    for place in places:
        if place.gpu in gpus:
            changed[place.gpu] = changed.get(place.gpu, gpus[place.gpu]).plus(place.profile, place.mask)
    return gpus | changed if changed else gpus


def why_closed(node: Node, record: GpuNode) -> str:
    """Says why the agent can hand out nothing on the node now, or returns an empty string."""
    status = record.status
    if not (record.spec.carve or record.spec.whole_gpus):
        return "its pool does not carve it"
    if not node.ready:
        return "it is not Ready"
    if not status.boot_id or status.boot_id != node.boot_id:
        return "its agent has not reported since it booted"
    if status.problem:
        return status.problem
    if node.advertised_slices:
        return "a device plugin advertises MIG slices on it"
    if record.spec.whole_gpus and names.NVIDIA_GPU in node.allocatable:
        return "a device plugin advertises GPUs on it"
    if not any(gpu.state is GpuState.READY for gpu in status.gpus):
        return next((gpu.problem for gpu in status.gpus if gpu.problem), "it has no usable GPU")
    return "every GPU of it is cordoned" if record.spec.cordons and not _in_service(record) else ""

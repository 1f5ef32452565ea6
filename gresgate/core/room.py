"""What one node can take now."""

import math
from collections.abc import Iterable
from functools import cached_property

from gresgate.core.geometry import Layout, layout_of
from gresgate.core.gpu_node import GpuNode, GpuState, Place
from gresgate.core.node import Node
from gresgate.core.packing import Packing, pack
from gresgate.core.pod import Pod


class Room:
    """A slot is taken while the ledger allots it, the hardware holds a slice there, or a pod on its way holds it."""

    def __init__(self, node: Node, record: GpuNode) -> None:
        self.node = node
        self.record = record
        self.closed = why_closed(node, record)
        self._recorded = {} if self.closed else self._layouts((*record.spec.allocations, *record.status.slices))
        self.gpus = self._recorded
        self.owners = {allocation.pod.uid for allocation in record.spec.allocations}
        self._packings: dict[tuple[tuple[str, ...], tuple[str, ...]], Packing | None] = {}

    def set_held(self, places: Iterable[Place]) -> None:
        self.gpus, self._packings = _plus(self._recorded, places), {}

    @cached_property
    def emptied(self) -> dict[str, Layout]:
        """The GPUs as they would be once all of our pods had left."""
        return self._layouts(piece for piece in self.record.status.slices if not piece.pod_uid)

    @property
    def open_without_job(self) -> bool:
        """Slurm must know of everything that runs on its nodes."""
        return not self.closed and self.record.spec.in_slurm is False

    def open_to(self, pod: Pod) -> bool:
        return not self.closed if pod.needs_job else self.open_without_job

    def fit(self, pod: Pod) -> Packing | None:
        if not self.open_to(pod):
            return None
        barred = self._reserved_against(pod)
        packing = self._pack(pod.demand.profiles, barred)
        if packing or not barred or pod.gated:
            return packing
        # It was released before the reservation was made, and may use those GPUs as a last resort.
        packing = self._pack(pod.demand.profiles, ())
        return packing and packing._replace(cost=(math.inf, 0))

    def could_ever_fit(self, pod: Pod) -> bool:
        return pack(self.emptied, pod.demand.profiles) is not None

    def _pack(self, profiles: tuple[str, ...], barred: tuple[str, ...]) -> Packing | None:
        if (profiles, barred) not in self._packings:
            gpus = {uuid: gpu for uuid, gpu in self.gpus.items() if uuid not in barred}
            self._packings[profiles, barred] = pack(gpus, profiles)
        return self._packings[profiles, barred]

    def _reserved_against(self, pod: Pod) -> tuple[str, ...]:
        reservation = self.record.spec.reservation
        if reservation is None or reservation.pod.uid == pod.key or pod.priority > reservation.priority:
            return ()
        return reservation.gpus

    def _layouts(self, taken: Iterable[Place]) -> dict[str, Layout]:
        models = {model.name: model for model in self.record.status.models}
        usable = (gpu for gpu in self.record.status.gpus if gpu.state is GpuState.READY and gpu.model in models)
        return _plus({gpu.uuid: layout_of(models[gpu.model]) for gpu in usable}, {piece.place for piece in taken})


def _plus(gpus: dict[str, Layout], places: Iterable[Place]) -> dict[str, Layout]:
    gpus = dict(gpus)
    for place in places:
        if place.gpu in gpus:
            gpus[place.gpu] = gpus[place.gpu].plus(place.profile, place.mask)
    return gpus


def why_closed(node: Node, record: GpuNode) -> str:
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

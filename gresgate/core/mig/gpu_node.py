"""The GpuNode resource: the ledger of one node's GPUs, and its agent's report. Its CRD is generated from here."""

from collections.abc import Callable, Container, Sequence
from enum import StrEnum
from sys import intern
from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from gresgate.core.objects.demand import WHOLE
from gresgate.core.objects.pod import Grant, Pod, PodRef
from gresgate.core.objects.records import Record, Resource, interned

GpuOrder = Literal["PCI", "DeviceFile"]
_EVERY_SLOT = 16  # more than any GPU has


class Profile(Record, frozen=True):
    """A kind of slice, as NVML describes it. Size and starts count memory slots."""

    name: str
    size: int
    starts: tuple[int, ...]
    limit: int
    media: int = 0  # optical flow accelerators, which the profiles with media extensions compete for


class Model(Record, frozen=True, cache_hash=True):
    """The profiles that a kind of GPU offers."""

    name: str
    profiles: tuple[Profile, ...] = ()

    @property
    def slots(self) -> int:
        return max((start + profile.size for profile in self.profiles for start in profile.starts), default=0)


class Place(Record, frozen=True):
    """Identifies a slice or a whole GPU. MIG UUIDs cannot, for they repeat when slices are made again."""

    gpu: str
    profile: str
    start: int
    size: int

    @staticmethod
    def whole(gpu: str) -> "Place":
        return Place(gpu, WHOLE, 0, _EVERY_SLOT)

    @property
    def is_whole(self) -> bool:
        return self.profile == WHOLE

    @property
    def mask(self) -> int:
        return ((1 << self.size) - 1) << self.start

    @property
    def place(self) -> "Place":
        return Place(self.gpu, self.profile, self.start, self.size)

    def overlaps(self, other: "Place") -> bool:
        return self.gpu == other.gpu and bool(self.mask & other.mask)


class Allocation(Place, frozen=True):
    """A slice or a whole GPU that belongs to a pod."""

    pod: PodRef
    containers: tuple[str, ...]
    claim: str  # the name of the pod's ResourceClaim
    attempt: str  # new for each try to bind, so that a sweep that saw an older one fails
    job: int | None = None  # the Slurm job that holds the GPU: the pod's own for a whole GPU, a loan for a slice
    boot_id: str = ""  # set with `job`, for a reboot takes the fence away and may renumber the GPUs

    def is_of(self, pod: Pod) -> bool:
        return self.pod == pod.ref and self.claim == pod.claim

    def compacted(self, gpu: str, pod: Pod | None = None) -> "Allocation":
        if pod and self.is_of(pod):
            ref, claim = pod.ref, pod.claim
        else:
            ref, claim = replace(self.pod, namespace=interned(self.pod.namespace)), self.claim
        profile, containers = intern(self.profile), interned(self.containers)
        return replace(self, gpu=gpu, profile=profile, pod=ref, claim=claim, containers=containers)


class LoanState(StrEnum):
    GRANTED = "Granted"  # the agent is to put up the fence
    OPEN = "Open"  # the job still ran behind its fence, so MIG goes on and the GPU takes slices
    RETURNING = "Returning"  # for good: MIG goes off once the GPU is empty, and then the fence comes down


class Loan(Record, frozen=True):
    """A GPU that a Slurm job of gresgate's holds, so that it can be carved."""

    gpu: str
    job: int
    uid: str  # as in the job's tag, for job ids are reused
    attempt: str  # new for each run of the job
    boot_id: str
    state: LoanState
    user: str = ""
    restarts: int = 0
    end_time: int = 0  # 0 if it has no time limit
    ended: str = ""  # how Slurm ended it. Its pods must go.

    def outlasts(self, grant: Grant) -> bool:
        return not self.end_time or 0 < grant.end_time <= self.end_time


class Reservation(Record, frozen=True):
    """GPUs that are left to drain for a pod that has waited long, or from which pods are evicted for it."""

    pod: PodRef
    priority: int
    gpus: tuple[str, ...]


class Cordon(Record, frozen=True):
    """A GPU that is out of service. It goes by the UUID, for a reboot may change the indices."""

    gpu: str
    index: int
    why: str = ""
    by_fault: bool = False  # gresgate put it up, and lifts it once the GPU is sound again
    slurm_index: int | None = None
    job: int | None = None  # the Slurm job that keeps other jobs off the GPU
    note: str = ""  # why there is none


class SlurmGpus(Record, frozen=True, omit_defaults=False):
    """How Slurm sees a node whose whole GPUs the agent hands out."""

    count: int = 0
    order: GpuOrder | None = None
    slurmd_start_time: int = 0  # 0 on an external node
    is_mixed: bool = False  # it has several types of GPU, which Slurm numbers type by type


class GpuNodeSpec(Record, frozen=True):
    """Written by the gresgate service, and `cordons` also by `gresgate gpu`."""

    pool: str = ""
    carve: bool = False  # MIG is on for every GPU
    in_slurm: bool | None = None  # unset until Slurm has answered
    allocations: tuple[Allocation, ...] = ()
    reservation: Reservation | None = None
    leaving: bool = False  # its pool no longer selects it, and it stays until it is empty
    whole_gpus: bool = False  # the agent hands out whole GPUs
    on_demand: bool = False  # MIG is on only for a GPU that has slices or an open loan
    slurm: SlurmGpus | None = None
    loans: tuple[Loan, ...] = ()
    epilog_tried_since: int = 0  # the `slurmdStartTime` after which a loan was ended to see the Epilog run
    cordons: tuple[Cordon, ...] = ()
    later_reservations: tuple[Reservation, ...] = ()  # those after `reservation`, in order

    @property
    def reservations(self) -> tuple[Reservation, ...]:
        return (self.reservation, *self.later_reservations) if self.reservation else self.later_reservations

    def reservations_by_gpu(self) -> dict[str, Reservation]:
        """Returns the reservation that holds for each GPU, which is the first that names it."""
        return {gpu: reservation for reservation in reversed(self.reservations) for gpu in reservation.gpus}

    def cordon_of(self, gpu: str) -> Cordon | None:
        return next((cordon for cordon in self.cordons if cordon.gpu == gpu), None)

    @property
    def has_slices(self) -> bool:
        return self.carve or self.on_demand

    @property
    def needs_loans(self) -> bool:
        """Whether its GPUs are carved only while they are borrowed. Until Slurm has answered, they may be Slurm's."""
        return self.on_demand and self.in_slurm is not False


def reserving(reservations: Sequence[Reservation]) -> dict[str, Any]:
    """Returns the fields of a GpuNodeSpec that has these reservations. Earlier releases read only the first."""
    return {"reservation": reservations[0] if reservations else None, "later_reservations": tuple(reservations[1:])}


class Slice(Place, frozen=True):
    """A slice that the hardware holds, or a GPU that a pod holds whole. One with no pod was not made by gresgate."""

    pod_uid: str = ""
    prepared: bool = False
    problem: str = ""
    instance_id: int | None = None  # of its GPU instance, by which DCGM knows it


class GpuState(StrEnum):
    READY = "Ready"
    UNAVAILABLE = "Unavailable"
    LOST = "Lost"


class Gpu(Record, frozen=True):
    uuid: str  # empty if it fails before it can be asked
    index: int
    model: str
    state: GpuState
    problem: str = ""
    # These are reported only where the agent hands out whole GPUs. There a GPU is Ready in either mode.
    whole: bool = False  # MIG is off
    fixed: str = ""  # why it cannot change its mode now
    bus_id: str = ""  # on the PCI bus, in a form that sorts
    minor: int | None = None  # of its device file
    # These are reported everywhere.
    fatal: str = ""  # what the driver says must be done after an error
    turned_on: bool = False  # the agent turned MIG on, and turns it off when the node leaves its pool

    @property
    def why_faulty(self) -> str:
        return self.fatal or ("it is lost" if self.state is GpuState.LOST else "")


class Fault(Record, frozen=True):
    """Why a pod does not have its slices. If it is fatal, the pod cannot get them on this node."""

    pod_uid: str
    message: str
    fatal: bool = False
    attempt: str = ""  # of the allocation that a fatal one is about; empty if it holds for any


class GpuNodeStatus(Record, frozen=True):
    """Written by the node's agent."""

    boot_id: str = ""
    problem: str = ""  # why nothing is carved, and the fix
    surveyed: bool = False  # whether NVML answered; if not, the lists below say nothing
    models: tuple[Model, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    slices: tuple[Slice, ...] = ()
    faults: tuple[Fault, ...] = ()
    fenced: tuple[str, ...] = ()  # the attempts, of allocations and loans, for which a fence is up
    epilog_ran_since: int = 0  # the spec's `slurmdStartTime`, once gresgate's Epilog has run after it


class GpuNode(Resource, frozen=True):
    """The GPUs of one node. gresgate makes one for each node that a GpuPool selects."""

    spec: GpuNodeSpec = field(default_factory=GpuNodeSpec)
    status: GpuNodeStatus = field(default_factory=GpuNodeStatus)

    def compacted(self, pod_of: Callable[[str], Pod | None] = lambda uid: None) -> "GpuNode":
        """Returns an equal record that shares its strings and models with others, for a cache holds thousands."""
        uuids = {gpu.uuid: gpu.uuid for gpu in self.status.gpus}
        gpus = tuple(replace(gpu, model=intern(gpu.model)) for gpu in self.status.gpus)
        allocations = tuple(a.compacted(uuids.get(a.gpu, a.gpu), pod_of(a.pod.uid)) for a in self.spec.allocations)
        uids = {allocation.pod.uid: allocation.pod.uid for allocation in allocations}
        slices = tuple(
            replace(s, gpu=uuids.get(s.gpu, s.gpu), profile=intern(s.profile), pod_uid=uids.get(s.pod_uid, s.pod_uid))
            for s in self.status.slices
        )
        status = replace(self.status, models=interned(self.status.models), gpus=gpus, slices=slices)
        return GpuNode(self.metadata, replace(self.spec, allocations=allocations), status)

    def allocations_of(self, pod_uid: str) -> tuple[Allocation, ...]:
        return tuple(allocation for allocation in self.spec.allocations if allocation.pod.uid == pod_uid)

    def without(self, pod_uids: Container[str]) -> "GpuNode":
        """Returns the record as it will be when these pods have gone."""
        spec, status = self.spec, self.status
        allocations = tuple(allocation for allocation in spec.allocations if allocation.pod.uid not in pod_uids)
        reservations = [reservation for reservation in spec.reservations if reservation.pod.uid not in pod_uids]
        slices = tuple(piece for piece in status.slices if piece.pod_uid not in pod_uids)
        spec = replace(spec, allocations=allocations, **reserving(reservations))
        return replace(self, spec=spec, status=replace(status, slices=slices))

    def fatal_fault_of(self, pod_uid: str) -> Fault | None:
        """Returns the fault that ends the pod. One about an allocation that the pod no longer has does not."""
        attempts = {"", *(allocation.attempt for allocation in self.allocations_of(pod_uid))}
        return next((f for f in self.status.faults if f.pod_uid == pod_uid and f.fatal and f.attempt in attempts), None)

    def open_loans(self) -> dict[str, Loan]:
        """Returns, by GPU, the loans that may take slices."""
        boot_id = self.status.boot_id
        return {loan.gpu: loan for loan in self.spec.loans if loan.state is LoanState.OPEN and loan.boot_id == boot_id}

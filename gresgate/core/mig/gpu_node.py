"""The GpuNode resource: the ledger of one node's slices, and its agent's report. Its CRD is generated from here."""

from enum import StrEnum

from msgspec import field

from gresgate.core.objects.pod import PodRef
from gresgate.core.objects.records import Record, Resource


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
    """Identifies a slice. MIG UUIDs cannot, for they repeat when slices are made again."""

    gpu: str
    profile: str
    start: int
    size: int

    @property
    def mask(self) -> int:
        return ((1 << self.size) - 1) << self.start

    @property
    def place(self) -> "Place":
        return Place(self.gpu, self.profile, self.start, self.size)

    def overlaps(self, other: "Place") -> bool:
        return self.gpu == other.gpu and bool(self.mask & other.mask)


class Allocation(Place, frozen=True):
    """A slice that belongs to a pod."""

    pod: PodRef
    containers: tuple[str, ...]
    claim: str  # the name of the pod's ResourceClaim
    attempt: str  # new for each try to bind, so that a sweep that saw an older one fails


class Reservation(Record, frozen=True):
    """GPUs that are left to drain for a pod that has waited long."""

    pod: PodRef
    priority: int
    gpus: tuple[str, ...]


class GpuNodeSpec(Record, frozen=True):
    """Written by the gresgate service."""

    pool: str = ""
    carve: bool = False
    in_slurm: bool | None = None  # unset until Slurm has answered
    allocations: tuple[Allocation, ...] = ()
    reservation: Reservation | None = None
    leaving: bool = False  # its pool no longer selects it, and it stays until it is empty


class Slice(Place, frozen=True):
    """A slice that the hardware holds. One with no pod was not made by gresgate."""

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


class Fault(Record, frozen=True):
    """Why a pod does not have its slices. If it is fatal, the pod cannot get them on this node."""

    pod_uid: str
    message: str
    fatal: bool = False


class GpuNodeStatus(Record, frozen=True):
    """Written by the node's agent."""

    boot_id: str = ""
    problem: str = ""  # why nothing is carved, and the fix
    surveyed: bool = False  # whether NVML answered; if not, the lists below say nothing
    models: tuple[Model, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    slices: tuple[Slice, ...] = ()
    faults: tuple[Fault, ...] = ()


class GpuNode(Resource, frozen=True):
    """The slices of one node. gresgate makes one for each node that a GpuPool selects."""

    spec: GpuNodeSpec = field(default_factory=GpuNodeSpec)
    status: GpuNodeStatus = field(default_factory=GpuNodeStatus)

    def allocations_of(self, pod_uid: str) -> tuple[Allocation, ...]:
        return tuple(allocation for allocation in self.spec.allocations if allocation.pod.uid == pod_uid)

"""The NodePoolClaim resource: the intent for one cloud pool, and how far it has got. Its CRD is generated from here."""

from enum import StrEnum

from msgspec import field

from gresgate.core import names
from gresgate.core.objects.records import OwnerReference, Record, Resource
from gresgate.core.pools.provision import ProviderName
from gresgate.core.pools.shapes import PoolShape


class ClaimSpec(Record, frozen=True):
    """The pool that is wanted.

    The shapes are in the order in which they are tried. A pool that was found without a NodePoolClaim has none.
    """

    provider: ProviderName
    gpu_pool: str = ""
    namespace: str = ""  # whose cap the nodes count against
    owner: OwnerReference | None = None
    shapes: tuple[PoolShape, ...] = ()

    @property
    def nodes(self) -> int:
        return max((shape.nodes for shape in self.shapes), default=0)


class Phase(StrEnum):
    PENDING = "Pending"
    LAUNCHING = "Launching"
    JOINING = "Joining"
    READY = "Ready"
    DRAINING = "Draining"  # its nodes take no more pods, and the deletion can still be abandoned
    DELETING = "Deleting"


class ClaimStatus(Record, frozen=True, omit_defaults=False):
    """How far the pool has got. Times are seconds since the epoch."""

    phase: Phase = Phase.PENDING
    since: float = 0
    reason: str = ""
    message: str = ""
    launched: PoolShape | None = None
    hash: str = ""
    operation: str = ""
    failures: int = 0
    replacing: bool = False  # it is deleted in order to be made again
    unneeded_since: float | None = None


class NodePoolClaim(Resource, frozen=True):
    """One cloud pool, of the same name. It is stored before the cloud is called, and outlives the pool."""

    spec: ClaimSpec
    status: ClaimStatus = field(default_factory=ClaimStatus)

    @property
    def next_shape(self) -> PoolShape | None:
        shapes = self.spec.shapes
        return shapes[self.status.failures % len(shapes)] if shapes else None

    @property
    def shape(self) -> PoolShape | None:
        """What its nodes are, or will be."""
        return self.status.launched or self.next_shape

    @property
    def shared(self) -> bool:
        return any(shape.devices == "MIG" for shape in self.spec.shapes)

    @property
    def retiring(self) -> bool:
        return self.status.phase in (Phase.DRAINING, Phase.DELETING)

    @property
    def protected(self) -> bool:
        return self.metadata.annotations.get(names.PROTECT) == "true"

"""What one scheduling cycle decides."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gresgate.core.mig.gpu_node import Reservation
from gresgate.core.objects.node import Taint
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import ClaimSpec, NodePoolClaim
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.inventory import Placement
from gresgate.core.scheduling.queue import LikePods
from gresgate.core.scheduling.refusal import Refusal
from gresgate.core.scheduling.search import NoFit


class Steering(NamedTuple):
    """What a pod gains so that it lands in its own pool."""

    selector: Mapping[str, str]
    tolerated: tuple[Taint, ...]

    def is_done_for(self, pod: Pod) -> bool:
        """Says whether the pod has it all. A follower comes with the selector, but not with the tolerations."""
        tolerations = pod.rules.tolerations
        return pod.steered and all(any(each.tolerates(taint) for each in tolerations) for taint in self.tolerated)


class Admission(NamedTuple):
    pod: Pod
    verdict: Verdict
    placement: Placement | None = None  # none if the pod is to wait in kube-scheduler, as for an autoscaler
    steering: Steering | None = None


class Wait(NamedTuple):
    pods: Sequence[Pod]
    verdict: Verdict
    like: LikePods | None = None
    no_fit: NoFit | None = None


class NodeRequest(NamedTuple):
    """A NodePoolClaim to create, or to change if `stored` is set."""

    name: str
    spec: ClaimSpec
    stored: NodePoolClaim | None = None


class Progress(NamedTuple):
    """The progress of one reservation."""

    reservation: Reservation
    occupants: frozenset[str]
    since: float  # when it was made, or an occupant last left

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.reservation.gpus


class Lapse(NamedTuple):
    """A GPU whose reservation lapsed. It is not reserved again until one of these occupants has left."""

    node: str
    occupants: frozenset[str]
    since: float
    patience: float = 0  # set once one has left: how long the next reservation may go without progress


class Reservations(NamedTuple):
    by_node: Mapping[str, Progress] = {}
    lapses: Mapping[str, Lapse] = {}  # by GPU
    found_none: frozenset[str] = frozenset()  # pods that had nothing to reserve at `version`
    version: int = 0


class SharedNodes(NamedTuple):
    """How the slice pods that fit nowhere are spread over nodes that are yet to come."""

    inputs: object = None  # while these are equal, so is the rest
    requests: Sequence[NodeRequest] = ()
    awaited: frozenset[str] | None = None  # the NodePoolClaims that pods wait for, once that is known
    verdicts: Mapping[LikePods, Verdict] = {}


class LoanRequest(NamedTuple):
    """One GPU to borrow from Slurm, on any of these nodes."""

    nodes: frozenset[str]
    first_choice: str = ""  # where the job of its first pod runs


class LoanPlan(NamedTuple):
    """How the pods that wait for a loan are served, and which loans have done their work."""

    borrow: Sequence[LoanRequest] = ()  # all that are wanted beside `counted`, whether or not their jobs exist yet
    counted: frozenset[str] = frozenset()  # the UIDs of the loans that the ledgers had
    room: Mapping[str, str] = {}  # by pod: the node that has room for it now
    verdicts: Mapping[str, Verdict] = {}  # by pod
    idle_since: Mapping[str, float] = {}  # by the loan's attempt
    give_back: Mapping[str, str] = {}  # by the loan's attempt: its node


class Eviction(NamedTuple):
    """Pods to evict from some GPUs of one node. The GPUs are reserved first, and until they have served their end."""

    node: str
    reservation: Reservation  # names the pod that gets the room or, if a loan is to end, the first victim
    victims: tuple[Pod, ...]  # none if pods that are ending already make the room
    why: Verdict  # as the victims are told
    deadline: float  # for the room to come free
    ends_a_loan: bool = False

    @property
    def verdict(self) -> Verdict:
        """What the pod that gets the room is told."""
        victims = ", ".join(str(victim.ref) for victim in self.victims)
        verb = "moving" if self.why.reason is Reason.MOVED else "preempting"
        how = f"{verb} {victims}" if victims else "pods that are ending"
        return Verdict(Reason.MAKING_ROOM, f"Room is being made on node {self.node}, by {how}")


class Attempt(NamedTuple):
    """A search for victims that has found none. The next looks only at these nodes, and at those that changed."""

    inputs: object
    untried: Sequence[str]


class Evictions(NamedTuple):
    by_pod: Mapping[str, Eviction] = {}  # by the pod that the reservation names
    attempts: Mapping[LikePods, Attempt] = {}
    avoided_until: Mapping[str, float] = {}  # by node: evictions there have freed no room
    version: int = 0  # of the cluster, after the attempts


class Move(NamedTuple):
    """A pod that is evicted to start again elsewhere. Room is kept for its replacement."""

    pod: Pod
    gpus: tuple[str, ...]  # that it is to stay away from
    until: float
    replacement: str = ""  # the UID of a pod of the same controller that waits
    kept: tuple[str, ...] = ()  # the GPUs on which room was last kept for the replacement


class Moves(NamedTuple):
    pending: Mapping[str, Move] = {}  # by pod
    moved_at: Mapping[str, float] = {}  # by the UID of a controller whose pod was moved lately
    next_at: float = 0  # of the next look for pods to move
    looked_for: frozenset[LikePods | None] = frozenset()  # since the cluster last changed. None stands for the loans.
    inputs: object = None  # of those looks


@dataclass
class Plan:
    """The decisions of one cycle. The first five go on from the last cycle's, and all else is news."""

    reserve: Reservations = field(default_factory=Reservations)
    shared: SharedNodes = field(default_factory=SharedNodes)
    loans: LoanPlan = field(default_factory=LoanPlan)
    evictions: Evictions = field(default_factory=Evictions)
    moves: Moves = field(default_factory=Moves)

    admit: list[Admission] = field(default_factory=list)
    wait: list[Wait] = field(default_factory=list)  # the one source of the pod's condition
    requeue: list[Pod] = field(default_factory=list)  # admitted, and no longer assumed anywhere
    refusals: dict[Hashable, Refusal | None] = field(default_factory=dict)
    evict: list[Eviction] = field(default_factory=list)  # their room is reserved, and they have victims that run
    provision: list[NodeRequest] = field(default_factory=list)

    pools_decided: list[str] = field(default_factory=list)
    failures: list[tuple[Pod | None, Exception]] = field(default_factory=list)
    again_at: float | None = None  # when to plan again, even if nothing changes

    @property
    def reservations(self) -> dict[str, tuple[Reservation, ...]]:
        """What the ledgers should say, by node. The highest priority comes first, and then the earliest eviction."""
        wanted = [(eviction.node, eviction.reservation) for eviction in self.evictions.by_pod.values()]
        wanted += ((name, progress.reservation) for name, progress in self.reserve.by_node.items())
        wanted.sort(key=lambda pair: -pair[1].priority)
        by_node: dict[str, tuple[Reservation, ...]] = {}
        for name, reservation in wanted:
            by_node[name] = (*by_node.get(name, ()), reservation)
        return by_node

    def wake_at(self, time: float) -> None:
        self.again_at = time if self.again_at is None else min(self.again_at, time)

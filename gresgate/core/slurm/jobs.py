"""What Slurm says of a job: that it is there, that it is gone, or nothing that can be trusted."""

from collections.abc import Collection
from enum import Enum, auto

import msgspec

from gresgate.core import names
from gresgate.core.objects.pod import Grant, Pod, PodRef
from gresgate.core.objects.records import Record

_ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"} | {
    "OUT_OF_MEMORY"
}
_UNSETTLED = {"CONFIGURING", "POWER_UP_NODE", "STOPPED", "RECONFIG_FAIL"}
_OTHER_FLAGS = {"COMPLETING", "LAUNCH_FAILED", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT"} | {
    *("RESIZING", "REVOKED", "RESV_DEL_HOLD", "SIGNALING", "STAGE_OUT", "UPDATE_DB", "EXPEDITING")
}
_NOBODY = 99  # the uid that Slurm 24.11 gives the job of a user whom it cannot resolve
_NO_LIMIT = 365 * 86400  # how long Slurm says that a job without a time limit runs
LOAN, CORDON = "gresgate:loan", "gresgate:cordon"  # in place of the owner's name, which no pod can have
_NO_ESTIMATE = 300 * 86400  # behind a job with no time limit, Slurm says a year
_KNOWN = {"PENDING", "RUNNING", "SUSPENDED"} | _ENDED | _UNSETTLED | _OTHER_FLAGS


class Phase(Enum):
    WAITING = auto()  # pending, requeued or suspended
    RUNNING = auto()
    ENDED = auto()
    UNCLEAR = auto()  # neither admits nor deletes


def phase_of(states: Collection[str]) -> Phase:
    if not _KNOWN.issuperset(states):
        return Phase.UNCLEAR
    if not _ENDED.isdisjoint(states):
        return Phase.ENDED
    if "PENDING" in states or "SUSPENDED" in states:
        return Phase.WAITING
    if "COMPLETING" in states:
        return Phase.ENDED
    return Phase.RUNNING if "RUNNING" in states and _UNSETTLED.isdisjoint(states) else Phase.UNCLEAR


def expected_start(start_time: int, now: float) -> int | None:
    """Returns when Slurm expects a pending job to start, if it has any idea."""
    return start_time if 0 < start_time - now < _NO_ESTIMATE else None


class Tag(Record, frozen=True, omit_defaults=False, rename={"installation": "gresgate"}):
    """A placeholder's comment. Job ids are reused after Slurm loses its state, so only this says whose job it is."""

    installation: str
    owner: PodRef
    gang: bool = False  # other pods than the owner may be using it
    v: int = names.FORMAT

    @property
    def is_loan(self) -> bool:
        return self.owner.name == LOAN

    @property
    def is_cordon(self) -> bool:
        """Whether the job holds a cordoned GPU. Its owner's UID is then the name of the node."""
        return self.owner.name == CORDON

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def read(cls, comment: str) -> "Tag | None":
        try:
            return msgspec.json.decode(comment, type=cls)
        except (msgspec.DecodeError, RecursionError):
            return None


class Job(Record, frozen=True):
    id: int
    states: tuple[str, ...]
    user: str = ""
    tag: Tag | None = None
    nodes: tuple[str, ...] = ()
    excluded: frozenset[str] = frozenset()
    restarts: int = 0
    reason: str = ""
    start_time: int = 0  # an estimate while it is pending
    end_time: int = 0
    preempted: bool = False  # set at the start of a partition's GraceTime, while the state is still RUNNING
    uid: int | None = None
    submit_time: int = 0
    preemptible: bool = True
    tag_is_command: bool = False  # as in the jobs that we submit through slurmrestd, but not in a copied comment
    gpus: dict[str, tuple[int, ...]] = {}  # the indices that it holds on each node, while it runs
    description: str = ""  # the reason in more words, such as which nodes are not available

    @property
    def phase(self) -> Phase:
        phase = phase_of(self.states)
        if phase is Phase.RUNNING and self.preempted:
            return Phase.ENDED
        return Phase.UNCLEAR if phase is Phase.RUNNING and self.in_prolog else phase

    @property
    def in_prolog(self) -> bool:
        return "RUNNING" in self.states and self.reason == "Prolog"

    @property
    def is_pending(self) -> bool:
        return "PENDING" in self.states

    @property
    def is_held_up(self) -> bool:
        """Whether Slurm has looked at the job and not started it."""
        return self.reason not in ("", "None")

    @property
    def has_no_user(self) -> bool:
        return self.uid == _NOBODY

    @property
    def state(self) -> str:
        return "being preempted" if self.preempted and "RUNNING" in self.states else "+".join(self.states)

    def made_by(self, installation: str) -> bool:
        return self.tag is not None and self.tag.installation == installation

    def belongs_to(self, pod: Pod, installation: str) -> bool:
        return bool(self.made_by(installation) and self.tag and pod.ticket and self.tag.owner.uid == pod.ticket.owner)

    def grant_on(self, node: str) -> Grant:
        """Returns what the running job holds on the node, which goes by Slurm's name."""
        gpus, seconds = self.gpus.get(node, ()), self.end_time - self.start_time
        return Grant(gpus, seconds, self.end_time) if 0 < seconds < _NO_LIMIT else Grant(gpus)

    def node_for(self, pod: Pod) -> str | None:
        index = pod.ticket.seat if pod.ticket else -1
        return self.nodes[index] if 0 <= index < len(self.nodes) else None


class Gone(Record, frozen=True):
    """Slurm answered, to the job's own user, that there is no such job."""


class Unknown(Record, frozen=True):
    why: str


JobView = Job | Gone | Unknown

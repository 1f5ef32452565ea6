"""A pod, cut down to what decisions need."""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from sys import intern
from typing import Self, TypeVar

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.constraints import Constraints, Labels
from gresgate.core.objects.demand import MAX_SLICES, Demand, SliceRequest, demand_of
from gresgate.core.objects.manifest import PodManifest, PodSpec
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.records import OwnerReference, Record, interned
from gresgate.core.objects.selectors import NodeRules
from gresgate.core.objects.timing import Timing, timing_of
from gresgate.core.reasons import Reason

_T = TypeVar("_T", bound=Hashable)
_Wishes = tuple[Demand, NodeRules, Constraints, tuple[str, ...]]  # the last are the scheduling gates
_LONGEST_BACK_OFF, _NODES_AVOIDED, _FIRST_AVOIDED_SECONDS = 300, 16, 30
_LONGEST_REMEMBERED = 4096
_GANG_KEYS = frozenset(
    (
        names.POD_GROUP,
        names.LWS_GROUP,
        names.LWS_SIZE,
        names.LWS_EXCLUSIVE,
        names.LWS_SUBGROUP_EXCLUSIVE,
        *names.KUEUE_TOPOLOGY,
    )
)
_LABELS_OF_ONE_POD = (
    "apps.kubernetes.io/pod-index",
    names.COMPLETION_INDEX,
    "statefulset.kubernetes.io/pod-name",
)


class PodRef(Record, frozen=True):
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Followers(Record, frozen=True):
    """The pods that are made once their leader is bound, and must go to the leader's domain."""

    topology_key: str
    nodes: int


class JobMembership(Record, frozen=True, omit_defaults=False):
    """A pod's place in a Slurm job. It is stored on the pod, so its keys keep their spelling."""

    owner: str  # the UID of the pod that the job was submitted for: this one, or its gang's first
    user: str
    gang: str = ""
    seat: int = 0  # the index of the pod's node among the job's nodes
    seats: int = 1  # the job's node count
    shape: NodeResources = NodeResources()  # what the job holds on each node
    v: int = names.FORMAT
    followers: Followers | UnsetType = UNSET


class Run(Record, frozen=True, omit_defaults=False):
    """The run of a job under which a pod was bound. A requeued job keeps its id and starts another run."""

    job: int
    restarts: int
    node: str  # by Slurm's name, so that relabelling a node condemns no pod
    v: int = names.FORMAT


class Grant(Record, frozen=True, omit_defaults=False):
    """What a pod's running job holds on its node, and for how long."""

    gpus: tuple[int, ...] = ()  # by Slurm's index
    seconds: int = 0  # the job's time limit. This and `end_time` are 0 if it has none.
    end_time: int = 0
    v: int = names.FORMAT


class Retries(Record, frozen=True, omit_defaults=False):
    """How often a waiting pod has lost a job, when last, and the nodes that could not take it."""

    count: int = 0
    at: float = 0
    avoid: tuple[str, ...] = ()
    v: int = names.FORMAT

    @property
    def retry_at(self) -> float:
        return self.at + min(2.0 ** min(self.count - 1, 16), _LONGEST_BACK_OFF)

    @property
    def avoid_until(self) -> float:
        """When the pod may try those nodes again, for the others may never have room.

        The time doubles with each loss, so that a pod whom they always fail gets to wait its turn at the others.
        """
        return self.at + _FIRST_AVOIDED_SECONDS * 2.0 ** min(self.count - 1, 16) if self.avoid else 0

    def again(self, now: float, avoid: Iterable[str]) -> "Retries":
        return Retries(self.count + 1, now, tuple(dict.fromkeys((*self.avoid, *avoid)))[-_NODES_AVOIDED:])


_NO_RETRIES = Retries()
_NO_NOTES: dict[str, str] = {}  # shared by most pods, and never changed


class Pod(Record, frozen=True):
    ref: PodRef
    version: int = 0
    created: float = 0
    priority: int = 0
    demand: Demand = Demand()
    rules: NodeRules = NodeRules()
    claim: str = ""  # the name of its ResourceClaim, if the agent hands it slices or whole GPUs
    node: str = ""
    finished: bool = False
    gates: tuple[str, ...] = ()
    grace: int = 30
    kill_time: float | None = None  # set once the pod is being deleted: when its grace ends
    shown: tuple[str, str] | None = None  # the reason and message of its Admitted condition, while that is false
    unschedulable: str = ""  # the scheduler's last complaint
    disrupted: bool = False
    disruption: tuple[str, str] | None = None

    needs_job: bool = False
    controller: OwnerReference | None = None
    notes: dict[str, str] = {}  # the labels and annotations that concern its job or its gang
    deadline_seconds: int | None = None
    job: int | None = None
    ticket: JobMembership | None = None  # its place in that job
    granted_node: str = ""  # the node that its running job holds for it
    run: Run | None = None
    setback: Retries = _NO_RETRIES  # the jobs that it has given back, for the back-off
    brake: str = ""  # whether its deletion is held or confirmed, after Slurm has lost many jobs

    needs_pool: bool = False
    pool: str = ""  # the name that its workload's pool has, or would have

    exit_code: int = 0  # never 0 for a pod that has failed

    labels: Labels = ()
    constraints: Constraints = Constraints()
    awaits_sandbox: bool = False  # which its kubelet makes once it has prepared the ResourceClaims

    grant: Grant | None = None  # set with `granted_node`, if the agent hands out whole GPUs there

    priority_class: str = ""
    may_preempt: bool = True
    movable: bool = False  # it may be evicted to make room, and has a controller that makes it again
    started: float = 0  # when its kubelet took it up
    ready: bool = False
    timing: Timing = Timing()

    user: str = ""  # the Slurm user of the person who made it, in a tenant with `users`

    @classmethod
    def of(cls, manifest: PodManifest) -> Self:
        meta, spec, status = manifest.metadata, manifest.spec, manifest.status
        demand, rules, constraints, gates = _wishes_of(spec, meta.namespace)
        if claimed := meta.annotations.get(names.CLAIMED):
            demand = interned(replace(demand, claimed=tuple(claimed.split(",")[:MAX_SLICES])))
        waiting = status.condition(names.ADMITTED, "False")
        refusal = status.condition("PodScheduled", "False")
        doomed = status.condition("DisruptionTarget", "True")
        needs_job = names.NEEDS_JOB in meta.annotations
        needs_pool = names.NEEDS_POOL in meta.annotations
        job = meta.labels.get(names.JOB, "")
        movable = meta.annotations.get(names.MOVABLE, "").strip().lower() == "true" and meta.controller is not None
        grace, claim = meta.deletion_grace_period_seconds, spec.claim
        ours = needs_job or needs_pool or claim
        notes = job_notes(meta.labels | meta.annotations) | spec.gang_notes if ours else None
        return cls(
            ref=PodRef(interned(meta.namespace), meta.name, meta.uid),
            version=meta.version,
            created=meta.creation_timestamp.timestamp() if meta.creation_timestamp else 0,
            priority=interned(spec.priority),
            demand=demand,
            rules=rules,
            claim=claim,
            node=intern(spec.node_name),
            awaits_sandbox=status.condition("PodReadyToStartContainers", "False") is not None,
            finished=status.phase in ("Succeeded", "Failed"),
            gates=gates,
            grace=spec.termination_grace_period_seconds if grace is None else grace,
            kill_time=meta.deletion_timestamp.timestamp() if meta.deletion_timestamp else None,
            shown=interned((waiting.reason, waiting.message)) if waiting else None,
            unschedulable=refusal.message if refusal and refusal.reason == "Unschedulable" else "",
            disrupted=doomed is not None,
            disruption=(doomed.reason, doomed.message) if doomed else None,
            needs_job=needs_job,
            controller=interned(meta.controller) if ours or movable else None,
            notes=notes or _NO_NOTES,
            deadline_seconds=spec.active_deadline_seconds,
            job=int(job) if job.isdecimal() else None,
            ticket=_read(meta.annotations.get(names.TICKET), JobMembership),
            granted_node=meta.annotations.get(names.GRANTED_NODE, ""),
            grant=_read(meta.annotations.get(names.GRANT), Grant),
            run=_read(meta.annotations.get(names.RUN), Run),
            setback=_read(meta.annotations.get(names.SETBACK), Retries) or _NO_RETRIES,
            brake=meta.labels.get(names.BRAKE, ""),
            needs_pool=needs_pool,
            pool=meta.labels.get(names.POOL, ""),
            exit_code=(status.exit_code or 1) if status.phase == "Failed" else 0,
            labels=_labels(meta.labels) if meta.labels else (),
            constraints=constraints,
            priority_class=interned(spec.priority_class_name),
            may_preempt=spec.preemption_policy != "Never",
            movable=movable,
            started=status.start_time.timestamp() if status.start_time else 0,
            ready=status.condition("Ready", "True") is not None,
            timing=timing_of(meta.annotations),
            user=interned(meta.annotations.get(names.RECORDED_USER, "")),
        )

    @property
    def key(self) -> str:
        return self.ref.uid

    @property
    def ours(self) -> bool:
        """Whether the webhook gated it: it needs a job, a pool or the agent."""
        return self.needs_job or self.needs_pool or bool(self.claim)

    @property
    def devices(self) -> tuple[SliceRequest, ...]:
        """What the agent hands it: slices or whole GPUs, and never both."""
        return (self.demand.slices or self.demand.whole_gpus) if self.claim else ()

    @property
    def needs_slices(self) -> bool:
        return bool(self.claim and self.demand.slices)

    @property
    def needs_whole_gpus(self) -> bool:
        """Whether the agent, and no device plugin, hands it whole GPUs."""
        return bool(self.claim) and not self.demand.slices

    @property
    def gated(self) -> bool:
        return names.GATE in self.gates

    @property
    def awaits_admission(self) -> bool:
        """Says whether the pod is gated, or has left the gate, lost its room and been told to wait again.

        One that kube-scheduler refuses does not count, for only its bind can show that the cause has gone.
        """
        return self.gated or (self.shown is not None and self.shown[0] != Reason.UNSCHEDULABLE)

    @property
    def other_gates(self) -> tuple[str, ...]:
        return tuple(gate for gate in self.gates if gate != names.GATE)

    @property
    def awaits_node(self) -> bool:
        return self.ours and not self.node and not self.finished and self.kill_time is None

    @property
    def awaits_job(self) -> bool:
        return self.needs_job and self.awaits_node and self.job is None and not self.other_gates

    @property
    def awaits_pool(self) -> bool:
        return self.needs_pool and self.awaits_node and not self.other_gates

    @property
    def steered(self) -> bool:
        """Whether it selects its own pool."""
        return any((label, self.pool) in self.rules.selector for label in names.POOL_LABELS.values())

    @property
    def job_in_use(self) -> int | None:
        """The job that the pod holds.

        Once bound, the Binding's record counts, so that losing the label does not free the job under the pod.
        """
        return self.run.job if self.run else self.job

    @property
    def signature(self) -> Hashable:
        """What decides where it fits. Pods with the same signature are called like pods."""
        labels = self.labels if self.constraints.concern_other_pods else ()
        shared = tuple(label for label in labels if label[0] not in _LABELS_OF_ONE_POD)
        return self.ref.namespace, self.priority, self.needs_job, self.demand, self.rules, self.constraints, shared

    @property
    def rank(self) -> tuple[int, float, str, str]:
        """Its place in a queue: by priority, then age.

        Creation times have whole seconds, so names keep the order the same everywhere.
        """
        return -self.priority, self.created, self.ref.name, self.ref.uid


def job_notes(metadata: dict[str, str]) -> dict[str, str]:
    """Returns the job's settings and the marks of a gang. The user is no setting: the webhook decides it."""
    prefixes = (names.SETTINGS_PREFIX, names.BRIDGE_PREFIX)
    notes = {key: value for key, value in metadata.items() if key.startswith(prefixes) or key in _GANG_KEYS}
    notes.pop(names.USER, None)
    return notes


def _labels(labels: dict[str, str]) -> Labels:
    return interned(tuple(interned(label) for label in sorted(labels.items()) if label[0] != names.JOB))


def _wishes_of(spec: PodSpec, namespace: str) -> _Wishes:
    """Reads what the spec asks for. That is done once for all the replicas of a workload, whose specs are alike."""
    claims = tuple([claim for claim in spec.resource_claims if claim.name != names.CLAIM_REFERENCE])
    template = msgspec.json.encode(replace(spec, node_name="", resource_claims=claims))
    return (_remembered if len(template) < _LONGEST_REMEMBERED else _wishes)(template, namespace)


def _wishes(template: bytes, namespace: str) -> _Wishes:
    spec = msgspec.json.decode(template, type=PodSpec)
    gates = tuple(gate.name for gate in spec.scheduling_gates)
    return interned(_demand(spec)), interned(spec.node_rules), interned(spec.constraints(namespace)), interned(gates)


_remembered = lru_cache(maxsize=1024)(_wishes)


def _demand(spec: PodSpec) -> Demand:
    try:
        return demand_of(spec)
    except Invalid:
        return Demand()  # only a pod that evaded the webhook gets here, and it is granted nothing


def _read(annotation: str | None, kind: type[_T]) -> _T | None:
    try:
        return msgspec.json.decode(annotation, type=kind) if annotation else None
    except msgspec.DecodeError:
        return None

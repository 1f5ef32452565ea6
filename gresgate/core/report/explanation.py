"""The one reason that holds a pod, and the evidence for it.

A tenant may read neither the ledger nor other tenants' pods, and may have no route to the service. So `explain` puts
its question in a dry-run pod, and the webhook answers in its refusal. The API server has then checked that the asker
may create pods in that namespace, and the answer names no pod outside it but the holder of a reservation in its way,
and those that it would evict.
"""

from collections.abc import Sequence

from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.advice import ADVICE
from gresgate.core.report.history import Ending

QUESTION = "explain.gresgate.io/question"
ANSWER = "gresgate explains: "
_EVICTED = "EvictionByEvictionAPI"  # the API server writes this condition, so our own reason is in an event
_ENDS = (
    *(Reason.JOB_ENDED, Reason.JOB_VANISHED, Reason.JOB_LABEL_LOST, Reason.GANG_TIMED_OUT),
    *(Reason.SLICE_LOST, Reason.LOAN_ENDED, Reason.PREEMPTED, Reason.MOVED),
)


class Question(Record, frozen=True):
    """What `explain` asks about: a pod that exists, or else the dry-run pod that carries the question."""

    uid: str = ""
    together: int = 1
    history: str | None = None  # asks instead how pods ended: those with this name or owner, or this job id


class Evidence(Record, frozen=True):
    slurm_job: int | None = None
    slurm_user: str = ""
    node: str = ""
    place_in_queue: int | None = None
    free_slices: dict[str, int] | None = None  # on the nodes that the pod may use
    why_it_does_not_fit: str = ""
    pool: str = ""
    pool_progress: str = ""
    holds: tuple[str, ...] = ()  # the slices or whole GPUs of a bound pod
    free_gpus: int | None = None  # on the node that has most, of those outside Slurm that the pod may use
    borrowed_gpus: int | None = None  # in the whole cluster, if a node lends
    max_borrowed_gpus: int | None = None
    seconds_left: int | None = None  # until it is stopped for its time limit
    ended_at: int | None = None
    ended_by: str = ""


class Answer(Record, frozen=True):
    verdict: Verdict | None = None  # only for a pod that does not exist yet
    evidence: Evidence = Evidence()
    endings: tuple[Ending, ...] = ()


class Explanation(Record, frozen=True, omit_defaults=False):
    namespace: str
    name: str
    reason: str
    message: str
    evidence: Evidence
    next: str
    like: tuple[str, ...] = ()  # the other pods of which the same holds
    warnings: tuple[str, ...] = ()  # of what a manifest says in vain

    @classmethod
    def of(cls, namespace: str, name: str, verdict: Verdict, evidence: Evidence = Evidence()) -> "Explanation":  # noqa: B008
        return cls(namespace, name, verdict.reason, verdict.message, evidence, ADVICE[verdict.reason])


def verdict_of(manifest: PodManifest, events: Sequence[tuple[str, str]]) -> Verdict:
    """Says where the pod stands, and why. `events` are reasons and messages, the latest last."""
    pod, status = Pod.of(manifest), manifest.status
    if pod.finished:
        return Verdict(Reason.FINISHED, f"The pod has {status.phase.lower()}")
    if pod.kill_time is not None:
        cause = status.condition("DisruptionTarget", "True")
        why = Verdict(Reason.TERMINATING, "The pod is being deleted")
        if cause and cause.reason == _EVICTED and (ends := [event for event in events if event[0] in _ENDS]):
            return _known(*ends[-1])
        return _known(cause.reason, cause.message, why.reason) if cause else why
    if pod.node:
        return _when_bound(pod, manifest, events)
    if pod.shown:
        return _known(*pod.shown)
    if pod.gated:
        return Verdict(Reason.NOT_SEEN, "The pod is at the gate, and gresgate has not said why yet")
    if pod.gates:
        return Verdict(Reason.OTHER_GATE, f"Waiting for scheduling gate {', '.join(pod.gates)}")
    if pod.demand.slices and not pod.ours:
        return Verdict(Reason.NOT_MANAGED, "The pod asks for slices, but was not admitted by gresgate")
    if pod.unschedulable:
        return Verdict(Reason.UNSCHEDULABLE, pod.unschedulable)
    return Verdict(Reason.ADMITTED, f"The pod is with the scheduler {manifest.spec.scheduler_name}")


def why_deleted(events: Sequence[tuple[str, str]]) -> Verdict | None:
    ends = (_known(reason, f"The pod was deleted: {why}") for reason, why in events[::-1] if reason in _ENDS)
    return next(ends, None)


def why_ended(ending: Ending) -> Verdict:
    if ending.reason == Reason.DELETED:
        return Verdict(Reason.DELETED, "The pod was deleted")
    return _known(ending.reason, ending.message, Reason.DELETED)


def _when_bound(pod: Pod, manifest: PodManifest, events: Sequence[tuple[str, str]]) -> Verdict:
    latest = dict(events)
    if names.BRAKE in manifest.metadata.labels and Reason.DELETION_HELD in latest:
        return Verdict(Reason.DELETION_HELD, latest[Reason.DELETION_HELD])
    if manifest.status.condition("Ready", "True"):
        return Verdict(Reason.RUNNING, f"The pod runs on {pod.node}")
    if events and events[-1][0] == Reason.SLICE_DELAYED:
        return _known(*events[-1])
    return Verdict(Reason.STARTING, f"The pod is bound to {pod.node}, and is not Ready")


def _known(reason: str, message: str, otherwise: Reason = Reason.UNSCHEDULABLE) -> Verdict:
    """Makes a verdict of any reason. Kubernetes, or a newer service, may give one that this command lacks."""
    return Verdict(Reason(reason), message) if reason in set(Reason) else Verdict(otherwise, f"{reason}: {message}")

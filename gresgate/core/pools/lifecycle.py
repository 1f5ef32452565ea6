"""The next step for one cloud pool.

    Pending -> Launching -> Joining <-> Ready -> Draining -> Deleting -> Pending again, or the claim is closed

There is one way to a deletion, whatever the cause: the nodes are closed to pods, time passes for binds in flight, and
the cause is checked again. A pool that runs a pod is never deleted.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.pools.claim import ClaimStatus, NodePoolClaim, Phase
from gresgate.core.pools.cloud import CloudPool, CloudState, Operation
from gresgate.core.pools.shapes import has_drifted
from gresgate.core.pools.timing import PoolTiming
from gresgate.core.reasons import Reason, Verdict


class Owner(Enum):
    ALIVE = auto()
    ENDED = auto()
    REPLACED = auto()  # by a workload of the same name
    UNKNOWN = auto()


class Facts(NamedTuple):
    claim: NodePoolClaim
    cloud: CloudPool | None
    now: float
    foreign: bool = False  # the cloud's pool of this name is not ours
    operation: Operation | None = None
    owner: Owner = Owner.UNKNOWN
    awaited: bool = False  # by a pod that is not bound yet
    busy: bool = False
    protected: bool = False
    nodes: int = 0
    ready_nodes: int = 0  # with all of their devices
    open_nodes: int = 0  # that may still be given a pod
    cordoned_by_us: int = 0
    may_create: bool = True
    may_delete: bool = True  # by the budget
    paused: bool = False
    uninstalling: bool = False
    stray: str = ""  # a pod on its nodes, if none of those that it was made for is there
    node_problem: str = ""  # what the agent of one of its nodes reports

    @property
    def held(self) -> bool:
        return self.busy or self.protected or self.paused


class Action(Enum):
    NOTHING = auto()
    CREATE = auto()
    CORDON = auto()
    UNCORDON = auto()
    DELETE = auto()
    CLOSE = auto()


class Step(NamedTuple):
    """A new status and an action. The status is stored first, so the action is taken only on what was judged."""

    status: ClaimStatus
    action: Action = Action.NOTHING

    @property
    def destroys(self) -> bool:
        return self.status.phase in (Phase.DRAINING, Phase.DELETING) or self.action is Action.CLOSE


def next_step(facts: Facts, timing: PoolTiming) -> Step:
    status, cloud = facts.claim.status, facts.cloud
    needed = facts.awaited or facts.busy
    status = replace(status, unneeded_since=None if needed else status.unneeded_since or facts.now)
    if facts.foreign:
        taken = Verdict(Reason.POOL_FAILED, "The cloud has a pool of this name that this installation did not make")
        return Step(_with_verdict(status, taken)) if needed else Step(status, Action.CLOSE)
    if cloud is None:
        return _without_pool(facts, status, timing)
    if cloud.state is CloudState.UNCLEAR:
        return Step(status)
    if cloud.state is CloudState.STOPPING and status.phase is not Phase.DELETING:
        stopping = Verdict(Reason.POOL_DELETING, "Somebody else is deleting the pool")
        return Step(_entering(status, Phase.DELETING, facts.now, stopping, replacing=facts.awaited))
    cause = _why_it_should_go(facts, status, cloud, timing)
    if status.phase is Phase.DELETING:
        return _deleting(facts, status, cloud)
    if status.phase is Phase.DRAINING:
        return _draining(facts, status, cause, timing)
    if cause and not facts.held:
        failures = status.failures + (cause.reason is Reason.POOL_FAILED)
        replacing = cause.reason is not Reason.POOL_UNNEEDED and facts.awaited
        return Step(_entering(status, Phase.DRAINING, facts.now, cause, failures=failures, replacing=replacing))
    status = _progress(facts, status, cloud)
    if cause:
        held = "it stays while pods run on it" if facts.busy else "an admin has paused deletions"
        held = f"the annotation {names.PROTECT} keeps it" if facts.protected else held
        status = _with_verdict(status, Verdict(cause.reason, f"{cause.message}, but {held}"))
    elif facts.stray and not facts.awaited:  # a waiting pod is shown the message, and may be another team's
        status = replace(status, message=f"{status.message}, and pod {facts.stray} keeps it from being deleted")
    return Step(status, Action.UNCORDON if facts.cordoned_by_us else Action.NOTHING)


def after_refusal(status: ClaimStatus, why: str, now: float) -> ClaimStatus:
    failed = Verdict(Reason.POOL_FAILED, f"The cloud could not create {status.launched}: {why}")
    return _entering(_without_launch(status), Phase.PENDING, now, failed, failures=status.failures + 1)


def _without_pool(facts: Facts, status: ClaimStatus, timing: PoolTiming) -> Step:
    operation, shape = facts.operation, facts.claim.next_shape
    if operation and not operation.done:
        return Step(status)
    if not facts.awaited or shape is None:
        return Step(status, Action.CLOSE)
    if operation and operation.error and status.phase is Phase.LAUNCHING:
        return Step(after_refusal(status, operation.error, facts.now))
    if status.phase not in (Phase.PENDING, Phase.LAUNCHING):
        return Step(replace(_without_launch(status), phase=Phase.PENDING, since=facts.now))
    if status.phase is Phase.PENDING and facts.now < status.since + timing.back_off(status.failures):
        return Step(status)
    if not facts.may_create:
        return Step(
            _with_verdict(status, Verdict(Reason.POOL_PAUSED, f"GpuPool {facts.claim.spec.gpu_pool} creates no nodes"))
        )
    creating = Verdict(Reason.POOL_PROVISIONING, f"The cloud is creating {shape}")
    launch = {"launched": shape, "hash": shape.hash, "operation": ""}
    return Step(_entering(status, Phase.LAUNCHING, facts.now, creating, **launch), Action.CREATE)


def _progress(facts: Facts, status: ClaimStatus, cloud: CloudPool) -> ClaimStatus:
    shape = status.launched
    if facts.ready_nodes >= (shape.nodes if shape else max(facts.nodes, 1)):
        ready = Verdict(Reason.POOL_READY, f"{shape or 'The pool'} is ready")
        return _entering(status, Phase.READY, facts.now, ready, failures=0, operation="")
    if cloud.state is CloudState.CREATING:
        creating = Verdict(Reason.POOL_PROVISIONING, f"The cloud is creating {shape or 'the pool'}")
        return _entering(status, Phase.LAUNCHING, facts.now, creating)
    joining = Verdict(Reason.POOL_PROVISIONING, f"Waiting for {shape or 'its nodes'} to join with all devices")
    return _entering(status, Phase.JOINING, facts.now, joining, operation="")


def _draining(facts: Facts, status: ClaimStatus, cause: Verdict | None, timing: PoolTiming) -> Step:
    # A missed deadline is timed from a phase that is over, so it holds until the nodes are there.
    whole = facts.ready_nodes >= (status.launched.nodes if status.launched else 1)
    still_failed = status.reason == Reason.POOL_FAILED and not whole
    if facts.held or not (cause or still_failed):
        kept = Verdict(Reason.POOL_KEPT, "The deletion is abandoned: the pool is in use, wanted again, or held")
        return Step(_entering(status, Phase.JOINING, facts.now, kept, replacing=False), Action.UNCORDON)
    if facts.open_nodes:
        return Step(replace(status, since=facts.now), Action.CORDON)
    if (facts.nodes and facts.now < status.since + timing.recheck_seconds) or not facts.may_delete:
        return Step(status)
    return Step(replace(status, phase=Phase.DELETING, since=facts.now), Action.DELETE)


def _deleting(facts: Facts, status: ClaimStatus, cloud: CloudPool) -> Step:
    """Repeats the deletion until the cloud takes it.

    A busy cloud may take minutes to accept the request, and until then the pool can be saved.
    """
    if cloud.state is CloudState.STOPPING:
        return Step(status)
    if facts.held or facts.open_nodes:
        return Step(replace(status, phase=Phase.DRAINING, since=facts.now))
    return Step(status, Action.DELETE)


def _why_it_should_go(facts: Facts, status: ClaimStatus, cloud: CloudPool, timing: PoolTiming) -> Verdict | None:
    if why := _why_unneeded(facts, status, timing):
        return Verdict(Reason.POOL_UNNEEDED, why)
    if not facts.claim.spec.shapes or (facts.owner is Owner.UNKNOWN and status.unneeded_since):
        return None
    if has_drifted(cloud.tags.hash, facts.claim.spec.shapes):
        known = status.launched if status.hash == cloud.tags.hash else None
        changes = known.differences(facts.claim.spec.shapes[0]) if known else f"its hash is {cloud.tags.hash}"
        return Verdict(Reason.POOL_DRIFTED, f"The pool must be replaced ({changes})")
    if why := _why_failed(facts, status, cloud, timing):
        return Verdict(Reason.POOL_FAILED, f"{status.launched or 'The pool'} has failed: {why}")
    return None


def _why_unneeded(facts: Facts, status: ClaimStatus, timing: PoolTiming) -> str:
    if facts.uninstalling:
        return "gresgate is being uninstalled"
    if status.unneeded_since is None or facts.owner is Owner.UNKNOWN:
        return ""
    owner = facts.claim.spec.owner
    subject = f"{owner.kind} {owner.name}" if owner else "Its workload"
    if facts.owner is Owner.REPLACED:
        delay, why = 0.0, f"{subject} has been replaced by another of its name"
    elif not facts.claim.spec.shapes:
        # Its workload may be between two runs, and is not known. With no nodes there is nothing to lose.
        delay, why = timing.idle_seconds if facts.nodes else timing.delete_after_seconds, "Nothing owns the pool"
    elif facts.owner is Owner.ENDED:
        delay, why = timing.delete_after_seconds, f"{subject} is gone or finished"
    else:
        delay, why = timing.idle_seconds, f"The pool has had no pod for {timing.idle_seconds:g} s"
    return why if facts.now >= status.unneeded_since + delay else ""


def _why_failed(facts: Facts, status: ClaimStatus, cloud: CloudPool, timing: PoolTiming) -> str:
    if facts.ready_nodes >= (status.launched.nodes if status.launched else max(facts.nodes, 1)):
        return ""
    error = facts.operation.error if facts.operation else ""
    if error or cloud.state in (CloudState.FAILED, CloudState.DEGRADED):
        return error or cloud.problem or "the cloud reports an error"
    waited = facts.now - status.since
    if status.phase is Phase.LAUNCHING and cloud.state is CloudState.CREATING and waited > timing.launch_seconds:
        cause = f": {cloud.problem}" if cloud.problem else ""
        return f"the cloud did not create it within {timing.launch_seconds:g} s{cause}"
    if status.phase is Phase.JOINING and waited > timing.devices_seconds:
        cause = f": {facts.node_problem}" if facts.node_problem else ""
        return f"its nodes did not join with all devices within {timing.devices_seconds:g} s{cause}"
    return ""


def _without_launch(status: ClaimStatus) -> ClaimStatus:
    return replace(status, launched=None, hash="", operation="", replacing=False)


def _entering(status: ClaimStatus, phase: Phase, now: float, verdict: Verdict, **changes: Any) -> ClaimStatus:
    since = status.since if status.phase is phase and status.since else now
    return _with_verdict(replace(status, phase=phase, since=since, **changes), verdict)


def _with_verdict(status: ClaimStatus, verdict: Verdict) -> ClaimStatus:
    return replace(status, reason=verdict.reason, message=verdict.message)

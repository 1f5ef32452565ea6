"""Decides when the replicas of a Deployment or a StatefulSet are replaced, so that they never reach a limit together.

Each replica has a turn of its own, which ends before the replica would be stopped. Turns are as late as they can be
without overlapping, so replicas that began together are spread out once, and stay so.
"""

from collections.abc import Iterable
from typing import NamedTuple

from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.time_limits import TimeLimit, spell_limit, spell_time

_REPLICATED = ("ReplicaSet", "StatefulSet")
_START_SECONDS = 60  # the least that a turn allows for a new pod to become ready, if the limit has the time


class Turn(NamedTuple):
    pod: Pod
    limit: TimeLimit
    begins: float
    seconds: float


def workload_of(pod: Pod) -> str:
    """Returns the UID of a replica's controller, or an empty string.

    A member of a gang is no replica, for its successor would get the same job and the same limit.
    """
    owner = pod.controller
    if owner is None or owner.kind not in _REPLICATED or (pod.ticket and pod.ticket.gang):
        return ""
    return owner.uid


def is_live(pod: Pod) -> bool:
    return not pod.finished and pod.kill_time is None


def turns_of(limits: Iterable[tuple[Pod, TimeLimit]], replicas: int) -> list[Turn]:
    """Returns the turns of these pods, the earliest first. An only replica has none, for nothing would stand in."""
    if replicas < 2:
        return []
    turns: list[Turn] = []
    for pod, limit in sorted(limits, key=lambda pair: (pair[1].stop, pair[0].ref.name), reverse=True):
        seconds = _turn_seconds(limit, replicas)
        ends = min(limit.stop, turns[-1].begins) if turns else limit.stop
        turns.append(Turn(pod, limit, ends - seconds, seconds))
    return turns[::-1]


def why_wait(pod: Pod, live: Iterable[Pod], replicas: int) -> str:
    """Says why the workload cannot spare the pod now, or returns an empty string."""
    ready = sum(other.ready for other in live if other.key != pod.key)
    return f"only {ready} of the other {replicas - 1} replicas are ready" if ready < replicas - 1 else ""


def replaced(limit: TimeLimit) -> Verdict:
    return Verdict(Reason.REPLACED, f"The pod is replaced ahead of time, for it {spell_limit(limit)}")


def delayed(limit: TimeLimit, why: str) -> Verdict:
    return Verdict(
        Reason.REPLACEMENT_DELAYED,
        f"The pod is due to be replaced, but {why}. At {spell_time(limit.stop)} it is stopped in any case",
    )


def _turn_seconds(limit: TimeLimit, replicas: int) -> float:
    """Shares half of a pod's life among the replicas, or more of it where such a turn would be too short."""
    life = max(limit.stop - limit.start, 1)
    return min(max(life / (2 * replicas), limit.grace + _START_SECONDS), life / (replicas + 1))

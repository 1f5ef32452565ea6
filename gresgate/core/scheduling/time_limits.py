"""Decides when a bound pod is warned of its time limit, and when it is stopped.

It is stopped so early that its whole grace period lies before the limit. The limit is its Slurm job's, or else its
pool's.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from gresgate.core.objects.pod import Pod
from gresgate.core.objects.timing import MARGIN_SECONDS, grace_in, stop_within
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.jobs import Job, Phase
from gresgate.core.slurm.orphans import why_orphaned

WARN_SECONDS = 300  # without Slurm, whose settings have their own


class TimeLimit(NamedTuple):
    of: str  # whose it is, in words
    start: int
    stop: int  # when the pod is deleted
    grace: int

    @property
    def end(self) -> int:
        return self.stop + self.grace + MARGIN_SECONDS


def spell_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def runs_for(job: Job, pod: Pod, installation: str) -> bool:
    return job.phase is Phase.RUNNING and not why_orphaned(pod, job, installation)


def limit_of_job(pod: Pod, job: Job, gang: Iterable[Pod] = ()) -> TimeLimit | None:
    """Returns the limit that a running job sets its pod, or None.

    A gang stops together, in time for its longest grace period. A pod that replaced a member would stop at once.
    """
    if not (seconds := job.grant_on("").seconds):
        return None
    longest = max(grace_in(seconds, member.grace) for member in (pod, *gang))
    stop = stop_within(job.start_time, seconds, longest)
    return TimeLimit(f"Slurm job {job.id}", job.start_time, stop, grace_in(seconds, pod.grace))


def limit_of_pool(pod: Pod, pool: GpuPool, warn_seconds: float, now: float) -> TimeLimit | None:
    """Returns the limit of a pod outside Slurm, or None.

    A pool may be given a limit that its pods have passed already. So none is stopped before it has had a warning, or
    before the time that the warning named.
    """
    if not ((seconds := pool.spec.time_limit_seconds) and pod.claim and pod.started):
        return None
    start, grace = int(pod.started), grace_in(seconds, pod.grace)
    stop = stop_within(start, seconds, grace)
    warned = pod.timing.stops_by or int(now + min(notice_for(pod, warn_seconds), (stop - start) / 2))
    return TimeLimit(f"GpuPool {pool.key}", start, max(stop, warned), grace)


def notice_for(pod: Pod, warn_seconds: float) -> float:
    """Returns how long before it is stopped the pod is warned."""
    return warn_seconds if pod.timing.warn_seconds is None else pod.timing.warn_seconds


def is_stopping_within(pod: Pod, limit: TimeLimit) -> bool:
    """Says whether the pod is being deleted already, and not with a grace period that would outlast the limit."""
    return pod.kill_time is not None and pod.grace <= limit.grace


def near(limit: TimeLimit, replaced_at: float | None = None) -> Verdict:
    fate = f"is replaced from {spell_time(replaced_at)} on, or else stopped" if replaced_at else "is stopped"
    return Verdict(
        Reason.TIME_LIMIT_NEAR,
        f"The pod {spell_limit(limit)}. It {fate} at {spell_time(limit.stop)}, with {limit.grace} s of grace",
    )


def reached(limit: TimeLimit) -> Verdict:
    return Verdict(Reason.TIME_LIMIT_REACHED, f"The pod has {limit.grace} s to stop, for it {spell_limit(limit)}")


def spell_limit(limit: TimeLimit) -> str:
    return f"reaches its time limit at {spell_time(limit.end)}, under {limit.of}"

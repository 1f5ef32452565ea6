"""Decides when a bound pod is warned of its time limit, and when it is stopped.

It is stopped so early that its whole grace period lies before the limit. The limit is its Slurm job's, or else its
pool's.
"""

from datetime import UTC, datetime
from typing import NamedTuple

from gresgate.core.objects.pod import Pod
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.jobs import Job, JobView, Phase
from gresgate.core.slurm.orphans import why_orphaned

_MARGIN_SECONDS = 2  # for the deletion to reach the kubelet
_LARGEST_GRACE = 0.9  # of the limit


class TimeLimit(NamedTuple):
    of: str  # whose it is, in words
    start: int
    stop: int  # when the pod is deleted
    grace: int

    @property
    def when(self) -> str:
        return f"{datetime.fromtimestamp(self.stop, UTC):%Y-%m-%d %H:%M:%S} UTC"

    @property
    def end(self) -> str:
        return f"{datetime.fromtimestamp(self.stop + self.grace + _MARGIN_SECONDS, UTC):%Y-%m-%d %H:%M:%S} UTC"


def grace_in(seconds: int, grace: int) -> int:
    """Returns the grace period that a pod gets within a limit of so many seconds.

    One that would leave the pod next to no time to run is cut to half of the limit. It is never zero, which would not
    wait for the pod to stop.
    """
    return max(1, grace if grace < seconds * _LARGEST_GRACE else seconds // 2)


def limit_of_job(pod: Pod, job: JobView | None, installation: str) -> TimeLimit | None:
    """Returns the pod's limit, or None unless its own job is known to run and to have one."""
    if not isinstance(job, Job) or job.phase is not Phase.RUNNING or why_orphaned(pod, job, installation):
        return None
    seconds = job.grant_on("").seconds
    return _limit(f"Slurm job {job.id}", pod, job.start_time, seconds) if seconds else None


def limit_of_pool(pod: Pod, pool: GpuPool, warn_seconds: float, now: float) -> TimeLimit | None:
    """Returns the limit of a pod outside Slurm, or None.

    A pool may be given a limit that its pods have passed already. So none is stopped before it has had a warning, or
    before the time that the warning named.
    """
    if not (pool.spec.time_limit_seconds and pod.claim and pod.started):
        return None
    limit = _limit(f"GpuPool {pool.key}", pod, int(pod.started), pool.spec.time_limit_seconds)
    notice = min(warn_seconds, (limit.stop - limit.start) / 2)
    return limit._replace(stop=max(limit.stop, pod.timing.stops_by or int(now + notice)))


def warn_at(pod: Pod, stop: float, warn_seconds: float) -> float:
    return stop - (warn_seconds if pod.timing.warn_seconds is None else pod.timing.warn_seconds)


def is_stopping_within(pod: Pod, limit: TimeLimit) -> bool:
    """Says whether the pod is being deleted already, and not with a grace period that would outlast the limit."""
    return pod.kill_time is not None and pod.grace <= limit.grace


def near(limit: TimeLimit, is_replica: bool) -> Verdict:
    fate = "is replaced ahead of that, or else stopped" if is_replica else "is stopped"
    return Verdict(
        Reason.TIME_LIMIT_NEAR,
        f"The pod reaches its time limit at {limit.end}, under {limit.of}. "
        f"It {fate} at {limit.when}, with {limit.grace} s of grace",
    )


def reached(limit: TimeLimit) -> Verdict:
    return Verdict(
        Reason.TIME_LIMIT_REACHED,
        f"The pod has {limit.grace} s to stop, for it reaches its time limit at {limit.end}, under {limit.of}",
    )


def _limit(of: str, pod: Pod, start: int, seconds: int) -> TimeLimit:
    grace = grace_in(seconds, pod.grace)
    return TimeLimit(of, start, start + seconds - grace - _MARGIN_SECONDS, grace)

"""Finds the nodes of a gang's jobs that no pod is assigned to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from gresgate.core.objects.pod import JobMembership, Pod
from gresgate.core.slurm.jobs import Gone, Job, JobView, Phase


def unused_nodes(
    members: Iterable[Pod], view_of: Callable[[int], JobView | None], installation: str
) -> Iterator[tuple[int, JobMembership]]:
    """Yields a job id and a membership for each such node.

    A terminating pod still has its node. A job with only such pods is about to be cancelled, and takes no more.
    """
    by_job: defaultdict[tuple[int, JobMembership], dict[int, Pod]] = defaultdict(dict)
    for pod in members:
        if pod.ticket and pod.job_in_use and not pod.finished:
            by_job[pod.job_in_use, replace(pod.ticket, seat=0)][pod.ticket.seat] = pod
    for (job_id, membership), pods in by_job.items():
        staying = next((pod for pod in pods.values() if pod.kill_time is None), None)
        if staying and not is_over(view_of(job_id), staying, installation):
            yield from (
                (job_id, replace(membership, seat=index)) for index in range(membership.seats) if index not in pods
            )


def in_live_jobs(members: Iterable[Pod], view_of: Callable[[int], JobView | None], installation: str) -> list[Pod]:
    """Returns the members that have a node in a job which has not ended."""
    unfinished = (pod for pod in members if not pod.finished)
    return [pod for pod in unfinished if pod.job_in_use and not is_over(view_of(pod.job_in_use), pod, installation)]


def is_over(view: JobView | None, pod: Pod, installation: str) -> bool:
    if isinstance(view, Job):
        return view.phase is Phase.ENDED or not view.belongs_to(pod, installation)
    return isinstance(view, Gone)

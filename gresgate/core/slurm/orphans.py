"""Decides when a bound pod must go, and how long it holds its job. It may exist only while that job runs."""

from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.jobs import Job, JobView, Phase, Unknown

HELD, CONFIRMED = "held", "confirmed"
_BRAKE_PODS, _BRAKE_SHARE = 10, 1 / 5


def depends_on_job(pod: Pod) -> bool:
    return pod.needs_job and bool(pod.node) and not pod.finished


def why_orphaned(pod: Pod, view: JobView, installation: str) -> Verdict | None:
    """Says why the pod must be deleted, or returns None. An unknown or unclear job never deletes."""
    if not depends_on_job(pod) or isinstance(view, Unknown):
        return None
    if pod.job is None or pod.job != pod.job_in_use:
        return Verdict(Reason.JOB_LABEL_LOST, "The pod has lost the label that names its Slurm job")
    if not isinstance(view, Job) or not view.belongs_to(pod, installation):
        return Verdict(Reason.JOB_VANISHED, f"Slurm no longer knows job {pod.job}")
    if view.phase is Phase.UNCLEAR:
        return None
    if view.phase is not Phase.RUNNING:
        return Verdict(Reason.JOB_ENDED, f"Slurm job {view.id} is {view.state}")
    if pod.run and view.restarts != pod.run.restarts:
        return Verdict(Reason.JOB_ENDED, f"Slurm job {view.id} was requeued")
    if pod.run and pod.run.node not in view.nodes:
        return Verdict(Reason.JOB_ENDED, f"Slurm job {view.id} no longer holds node {pod.run.node}")
    return None


def brake_engages(vanished: int, bound: int) -> bool:
    """Says whether to hold deletions back.

    So many jobs gone with no last state looks more like a Slurm that lost its state than like jobs that ended.
    """
    return vanished > _BRAKE_PODS and vanished > bound * _BRAKE_SHARE


def holds_job_until(pod: Pod, node: Node | None, dead_node_seconds: float) -> float:
    """Returns the time until which the pod keeps its job.

    A terminating pod may still be using its GPUs. On a dead node nobody will ever report that it has stopped.
    """
    if pod.finished:
        return 0
    if pod.kill_time is not None and not (node and node.ready):
        return pod.kill_time + dead_node_seconds if pod.node else 0
    return float("inf")


def grace_within(pod: Pod, kill_wait_seconds: int) -> int:
    """Returns a grace period short enough for the pod to be gone while Slurm still holds its GPUs.

    It is never zero, which would not wait for the pod to stop.
    """
    margin = max(2, kill_wait_seconds // 6)
    return max(1, min(pod.grace, kill_wait_seconds - margin))

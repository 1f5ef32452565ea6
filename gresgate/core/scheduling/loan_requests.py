"""Matches the loans that a plan asks for with the jobs that wait in Slurm's queue, which keep their places."""

from collections.abc import Sequence

from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.grants import why_pending
from gresgate.core.scheduling.plan import LoanRequest
from gresgate.core.slurm.jobs import Job
from gresgate.core.slurm.nodes import NodeMap


def pair_up(
    requests: Sequence[LoanRequest], jobs: Sequence[Job], nodes: NodeMap
) -> tuple[list[tuple[LoanRequest, Job | None]], list[Job]]:
    """Returns each request with its job, and the jobs that are left over. Jobs that need no change come first."""
    spare, matched = list(jobs), {}
    for is_exact in (True, False):
        for position, request in enumerate(requests):
            fitting = (job for job in spare if not is_exact or job.excluded == excluded_for(request, job, nodes))
            if position not in matched and (job := next(fitting, None)):
                matched[position] = job
                spare.remove(job)
    return [(request, matched.get(position)) for position, request in enumerate(requests)], spare


def excluded_for(request: LoanRequest, job: Job | None, nodes: NodeMap) -> frozenset[str]:
    """Returns what the request's job should exclude.

    A new job tries the node on which the first pod's job runs, which spares that pod a move. It is let onto the other
    nodes once Slurm has failed to start it there.
    """
    everywhere = frozenset(nodes.slurm_nodes)
    unwanted = everywhere - {nodes.slurm_names.get(name) for name in request.nodes}
    if job is None:
        return everywhere - {nodes.slurm_names.get(request.first_choice)} if request.first_choice else unwanted
    is_being_tried = not job.is_held_up and unwanted <= job.excluded < everywhere
    return job.excluded if is_being_tried else unwanted


def why_waiting(job: Job, now: float) -> Verdict:
    return Verdict(Reason.LOAN_PENDING, f"Waiting to borrow a GPU: {why_pending(job, now).message}")

"""Decides what a job's state means for its pods that are not bound yet."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.core.objects.pod import Grant, Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.candidate_nodes import CandidateNodes
from gresgate.core.scheduling.filter import Cause, has_free_slices, was_not_refused
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.plan import LoanPlan
from gresgate.core.scheduling.queue import Borrower
from gresgate.core.scheduling.search import Search
from gresgate.core.slurm.jobs import Job, expected_start
from gresgate.core.slurm.nodes import NodeMap

_ESTIMATE_STEP = 300  # the estimate drifts with every backfill cycle, and each change is a write


class UnusableGrant(NamedTuple):
    """Why the pods of a running job cannot go to its nodes. If that is lasting, waiting will not help."""

    verdict: Verdict
    avoid: str = ""  # the node, by Slurm's name, unless the filter keeps the next job off it while the cause lasts
    lasting: bool = False
    needs_loan: bool = False  # nothing else is in the way


def why_pending(job: Job, now: float) -> Verdict:
    reason = f" ({job.description or job.reason})" if job.is_held_up else ""
    estimate = ""
    if job.is_pending and expected_start(job.start_time, now):
        start = datetime.fromtimestamp(-(-job.start_time // _ESTIMATE_STEP) * _ESTIMATE_STEP, UTC)
        estimate = f"; Slurm expects it to start by {start:%Y-%m-%d %H:%M} UTC"
    return Verdict(Reason.SLURM_PENDING, f"Slurm job {job.id} is {job.state}{reason}{estimate}")


def exclusions_for(job: Job, candidates: CandidateNodes, nodes: NodeMap) -> frozenset[str] | None:
    """Returns what a pending job should exclude, or None if it does so already.

    A node that is merely full is never newly excluded: the others may be ones that Slurm would never grant. A job
    that cannot start where there is room is let onto the nodes that lend, where no room comes unless a pod asks.
    """
    allowed = candidates.preferred | candidates.lending if job.is_held_up else candidates.tightest
    excluded = frozenset(nodes.slurm_nodes) - candidates.possible | (job.excluded & (candidates.possible - allowed))
    return None if excluded == job.excluded & nodes.slurm_nodes.keys() else excluded


def why_unusable(job: Job, members: Sequence[Pod], nodes: NodeMap, inventory: Inventory) -> UnusableGrant | None:
    """Says why a running job's pods cannot go to its nodes, or returns None. None goes until all of them can."""
    memberships = [pod.ticket for pod in members if pod.ticket and pod.kill_time is None]
    if (
        not any(pod.node for pod in members)
        and len({membership.seat for membership in memberships}) < memberships[0].seats
    ):
        return UnusableGrant(
            Verdict(Reason.GANG_INCOMPLETE, f"Slurm job {job.id} runs, but a pod of its gang is missing")
        )
    problems = (_why_node_is_unusable(job, pod, nodes, inventory) for pod in members if pod.awaits_node)
    return max(filter(None, problems), key=lambda problem: (problem.lasting, not problem.needs_loan), default=None)


def grant_for(pod: Pod, job: Job, node: NodeInfo | None) -> Grant | None:
    """Returns what the pod must record of its running job: nothing, unless it shares the node with Slurm GPU by GPU."""
    return job.grant_on(job.node_for(pod) or "") if pod.claim and node and node.record.spec.whole_gpus else None


def is_alone(pod: Pod) -> bool:
    return pod.ticket is not None and pod.ticket.seats == 1


def borrowers_of(job: Job, waiting: Sequence[Pod], nodes: NodeMap) -> Iterator[Borrower]:
    """Yields the job's slice pods. A lone one may follow room to another node once, for its job may never run there."""
    for pod in waiting:
        if pod.needs_slices and (name := job.node_for(pod) or "") in nodes.nodes:
            yield Borrower(pod, job.grant_on(name), nodes.nodes[name].name, is_alone(pod) and not pod.setback.count)


def should_leave(borrower: Borrower, loans: LoanPlan) -> bool:
    """Says whether the pod should give its job back now: there is room elsewhere, or none is on its way."""
    verdict, room = loans.verdicts.get(borrower.pod.key), loans.room.get(borrower.pod.key, borrower.node)
    is_in_vain = verdict is not None and verdict.reason in (Reason.NO_LOAN_POSSIBLE, Reason.LOANS_AT_LIMIT)
    return borrower.may_move and (is_in_vain or room != borrower.node)


def _why_node_is_unusable(job: Job, pod: Pod, nodes: NodeMap, inventory: Inventory) -> UnusableGrant | None:
    name = job.node_for(pod) or ""
    message = f"Slurm job {job.id} runs on {name}, which cannot take pod {pod.ref.name}"
    if (node := nodes.nodes.get(name)) is None:
        return (
            None if pod.granted_node else UnusableGrant(Verdict(Reason.GRANTED_NODE_UNFIT, message), name, lasting=True)
        )
    grant = grant_for(pod, job, inventory.nodes.get(node.name))
    obstacle = Search(replace(pod, grant=grant), inventory).obstacle(node.name)
    if obstacle is None:
        return None
    needs_loan = pod.needs_slices and obstacle.rule is has_free_slices and node.name in inventory.lenders
    if pod.granted_node and not (obstacle.is_lasting or needs_loan):
        return None
    verdict = Verdict(Reason.GRANTED_NODE_UNFIT, f"{message}{'' if obstacle.is_lasting else ' now'}: {obstacle.why}")
    for_any_job = Search(replace(pod, grant=None), inventory).obstacle(node.name)
    is_foreseeable = for_any_job and for_any_job.cause is not Cause.FULL and for_any_job.rule is not was_not_refused
    return UnusableGrant(verdict, "" if is_foreseeable else name, obstacle.is_lasting, needs_loan)

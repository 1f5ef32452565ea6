"""Keeps a job in Slurm's queue for each GPU that the plan borrows, and enters a job that starts in its node's ledger.

Watches: the gate's plan, and the loans' jobs that are in no ledger. Slurm alone remembers those.
Decides: which job serves which request (`core.scheduling.loan_requests`), and whether a job is of use
    (`core.slurm.loans`).
Writes: to Slurm, those jobs, their excluded nodes and their cancels; to a GpuNode, a new loan. How the jobs fare goes
    to the gate.
"""

import logging
import secrets

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.mig.gpu_node import GpuNode, Loan, LoanState
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.advice import unknown_user
from gresgate.core.scheduling.loan_requests import excluded_for, pair_up, why_waiting
from gresgate.core.scheduling.plan import LoanPlan, LoanRequest
from gresgate.core.slurm.jobs import Job, Phase
from gresgate.core.slurm.loans import granted_loan, has_fence, why_cut_short, why_no_loan
from gresgate.core.slurm.nodes import NodeMap
from gresgate.kube.errors import NotFound
from gresgate.reconcilers.gate import Gate
from gresgate.reconcilers.slurm.loan_jobs import LoanJobs
from gresgate.runtime.work import Work

log = logging.getLogger(__name__)

_SPARE_SECONDS = 5  # a job keeps its place in the queue this long without a request, as while its pod changes jobs
_FRESH_SECONDS = 2  # for which a read of the ledger still shows that no other leader has opened a loan


class Borrowing:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, gate: Gate) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._gate = gate
        self._jobs = LoanJobs(cluster, slurm)
        self._planned = LoanPlan()
        self._spare_since: dict[int, float] = {}
        self._work: Work[None] = Work("borrowing", self._reconcile, workers=1)

    async def run(self) -> None:
        async with self._slurm.jobs.listeners.adding(self._on_job), self._gate.planned.adding(self._on_plan):
            self._on_plan()
            await self._work.run()

    def _on_job(self, job_id: int) -> None:
        if self._jobs.notice(job_id):
            self._work.add(None)

    def _on_plan(self) -> None:
        plan, before = self._gate.loans, self._planned
        if (plan.borrow, plan.counted) != (before.borrow, before.counted):
            self._planned = plan
            self._work.add(None)

    async def _reconcile(self, _: None) -> float | None:
        in_ledgers, nodes = {loan.job: loan.user for _, loan in self._gate.inventory.loans()}, self._slurm.map.current
        self._jobs.follow(in_ledgers)
        if nodes is None or self._slurm.jobs.trouble:
            verdict = Verdict(Reason.SLURM_UNREACHABLE, self._slurm.jobs.trouble or self._slurm.map.trouble)
            self._gate.report_loans({request.nodes: verdict for request in self._gate.loans.borrow})
        else:
            for job in self._jobs.unended():
                if job.id not in in_ledgers and (not job.is_pending or self._why_useless(job)):
                    await self._enter_or_cancel(job, nodes)
            await self._match_the_plan(nodes)
        is_unsettled = self._gate.loans.borrow or self._slurm.jobs.loans.keys() - in_ledgers.keys()
        return self._slurm.settings.recheck_seconds if is_unsettled else None

    async def _enter_or_cancel(self, seen: Job, nodes: NodeMap) -> None:
        """Deals with a job that no longer waits. The GpuNode is read first, for another leader may have entered it."""
        asked_at = self._cluster.snapshot.now()
        record = await self._record_of(seen, nodes)
        if record and any(loan.job == seen.id for loan in record.spec.loans):
            return
        job = await self._jobs.read(seen)
        if job is None or job.nodes != seen.nodes or job.phase is Phase.UNCLEAR:
            return
        user = self._slurm.jobs.loans.get(job.id, "")
        loan = granted_loan(job, user, record, secrets.token_hex(6)) if record else None
        if why := self._why_useless(job) or ("" if loan else why_no_loan(job)):
            # Slurm's cancel takes no precondition. After slow reads, the next pass decides.
            if job.is_pending or self._cluster.snapshot.now() <= asked_at + _FRESH_SECONDS:
                await self._jobs.cancel(job, why)
        elif record and loan:
            await self._enter(job, loan, record)

    async def _record_of(self, job: Job, nodes: NodeMap) -> GpuNode | None:
        """Reads the GpuNode of the job's node live, since a cache that lags may lack it altogether."""
        node = nodes.nodes.get(job.nodes[0]) if job.nodes else None
        try:
            return await self._cluster.ledger.refresh(node.name) if node else None
        except NotFound:
            return None

    def _why_useless(self, job: Job) -> str:
        """Says why the job can never be a loan. Whoever owns a job can use its GPU, so it must be the loans' user's."""
        if (settings := self._slurm.settings.loans) is None:
            return "slurm.loans is not set"
        if job.has_no_user:
            return unknown_user(settings.user)
        if not (self._jobs.was_submitted_here(job) or job.user.partition("@")[0] == settings.user):
            return f"it is not a job of {settings.user}"
        if job.is_pending and job.restarts:
            return "it was requeued, and Slurm starts a new job minutes sooner"
        return why_cut_short(job, settings) if job.phase is Phase.RUNNING else ""

    async def _enter(self, job: Job, loan: Loan, record: GpuNode) -> None:
        """Enters the loan of a job that has started in the ledger.

        It is entered as Returning if the node does not lend now, and `Loans` then cancels it. A cancel from here could
        hit a loan that another leader has opened meanwhile.
        """
        ledger, node = self._cluster.ledger, self._cluster.snapshot.nodes.get(record.key)
        returned = [*record.spec.loans, replace(loan, state=LoanState.RETURNING)]
        if node is None or record.spec.slurm is None or record.status.boot_id != node.boot_id:
            await ledger.swap(record, loans=returned)
            self._jobs.note_failure(job, f"node {job.nodes[0]} does not lend now")
        elif not has_fence(record):
            # Its end makes the Epilog run, if there is one. Until that shows, the node lends nothing.
            await ledger.swap(record, loans=returned, epilog_tried_since=record.spec.slurm.slurmd_start_time)
        else:
            await ledger.swap(record, loans=[*record.spec.loans, loan])
            self._jobs.note_success()
            log.info("Slurm job %d has borrowed GPU %s of node %s", job.id, loan.gpu, node.name)
        self._jobs.forget(job)

    async def _match_the_plan(self, nodes: NodeMap) -> None:
        plan, now, settings = self._gate.loans, self._cluster.snapshot.now(), self._slurm.settings.loans
        # A job that the plan has not counted is on its way, even if it has just been entered.
        on_their_way = [job for job in self._jobs.unended() if job.tag and job.tag.owner.uid not in plan.counted]
        are_all_known = self._jobs.may_submit  # a job that comes to light during the calls below is in no pair
        pairs, spare = pair_up(plan.borrow, on_their_way, nodes)
        news = ((request, why_waiting(job, now) if job else self._jobs.failure) for request, job in reversed(pairs))
        self._gate.report_loans({request.nodes: verdict for request, verdict in news if verdict})
        self._spare_since = {job.id: self._spare_since.get(job.id, now) for job in spare}
        for job in spare:
            if now >= self._spare_since[job.id] + _SPARE_SECONDS and (fresh := await self._if_still_pending(job)):
                await self._jobs.cancel(fresh)
        for request, serving in pairs:
            if serving:
                await self._steer(serving, excluded_for(request, serving, nodes), nodes)
            elif settings and are_all_known and self._jobs.may_submit:
                choices = request, LoanRequest(request.nodes)
                await self._jobs.submit(settings, *(excluded_for(choice, None, nodes) for choice in choices))

    async def _steer(self, job: Job, excluded: frozenset[str], nodes: NodeMap) -> None:
        """Keeps the excluded nodes of a pending job up to date."""
        if excluded == job.excluded & nodes.slurm_nodes.keys() or not (fresh := await self._if_still_pending(job)):
            return
        if fresh.excluded - nodes.slurm_nodes.keys():  # Slurm refuses every update of a job that names a deleted node
            await self._jobs.cancel(fresh)
        else:
            await self._jobs.exclude(fresh, excluded)

    async def _if_still_pending(self, job: Job) -> Job | None:
        fresh = await self._jobs.read(job) if job.is_pending else None
        return fresh if fresh and fresh.is_pending else None

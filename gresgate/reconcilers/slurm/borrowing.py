"""Keeps a job in Slurm's queue for each GPU that the plan borrows, and enters a job that starts in its node's ledger.

Watches: the gate's plan, and the loans' jobs that are in no ledger. Slurm alone remembers those.
Decides: which job serves which request (`core.scheduling.loan_jobs`), and whether a job that has started is of use.
Writes: to Slurm, those jobs, their excluded nodes and their cancels; to a GpuNode, a new loan. How the jobs fare goes
    to the gate.
"""

import logging
import secrets

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.advice import unknown_user
from gresgate.core.scheduling.loan_jobs import excluded_for, pair_up, why_waiting
from gresgate.core.scheduling.plan import LoanPlan, LoanRequest
from gresgate.core.slurm.jobs import Gone, Job, JobView, Phase, Unknown, phase_of
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.loans import granted_loan, has_fence, loan_job, why_cut_short
from gresgate.core.slurm.nodes import NodeMap
from gresgate.reconcilers.gate import Gate
from gresgate.runtime.work import Work
from gresgate.slurm.api import Refused, SlurmError

log = logging.getLogger(__name__)

_SPARE_SECONDS = 5  # a job keeps its place in the queue this long without a request, as while its pod changes jobs
_LONGEST_PAUSE = 120


class Borrowing:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, gate: Gate) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._gate = gate
        self._planned = LoanPlan()
        self._submitted: set[str] = set()  # the UIDs of this term's loans that are in no ledger yet
        self._spare_since: dict[int, float] = {}
        self._failure: Verdict | None = None
        self._failures = 0
        self._not_before = 0.0
        self._work: Work[None] = Work("borrowing", self._reconcile, workers=1)

    async def run(self) -> None:
        async with self._slurm.jobs.listeners.adding(self._on_job), self._gate.planned.adding(self._on_plan):
            self._on_plan()
            await self._work.run()

    def _on_job(self, job_id: int) -> None:
        jobs = self._slurm.jobs
        if job := self._if_a_loan(jobs.view(job_id)):
            jobs.loans.setdefault(job_id, jobs.ownership.user_to_act_as(job))
        if job_id in jobs.loans:
            self._work.add(None)

    def _on_plan(self) -> None:
        plan, before = self._gate.loans, self._planned
        if (plan.borrow, plan.counted) != (before.borrow, before.counted):
            self._planned = plan
            self._work.add(None)

    def _if_a_loan(self, job: JobView | None) -> Job | None:
        """Returns the job if it is a loan of ours that has not ended."""
        if not (isinstance(job, Job) and job.tag and job.tag.is_loan and self._slurm.jobs.ownership.covers(job)):
            return None
        return None if phase_of(job.states) is Phase.ENDED else job

    async def _reconcile(self, _: None) -> float | None:
        jobs, nodes = self._slurm.jobs, self._slurm.map.current
        jobs.loans |= {loan.job: loan.user for _, loan in self._gate.inventory.loans()}
        if nodes is None or jobs.trouble:
            verdict = Verdict(Reason.SLURM_UNREACHABLE, jobs.trouble or self._slurm.map.trouble)
            self._gate.report_loans({request.nodes: verdict for request in self._gate.loans.borrow})
        else:
            for job in self._jobs_in_no_ledger():
                if "PENDING" not in job.states or self._why_useless(job):
                    await self._enter_or_cancel(job, nodes)
            await self._match_the_plan(nodes)
        return self._slurm.settings.poll_seconds if self._gate.loans.borrow or self._jobs_in_no_ledger() else None

    def _jobs_in_no_ledger(self) -> list[Job]:
        """Returns those jobs, and stops following the ones that have ended."""
        jobs, entered = self._slurm.jobs, {loan.job for _, loan in self._gate.inventory.loans()}
        views = {job_id: jobs.view(job_id) for job_id in sorted(jobs.loans.keys() - entered)}
        for job_id, view in views.items():
            if not (view is None or isinstance(view, Unknown) or self._if_a_loan(view)):
                del jobs.loans[job_id]
        return list(filter(None, map(self._if_a_loan, views.values())))

    def _why_useless(self, job: Job) -> str:
        """Says why the job can never be a loan. Whoever owns a job can use its GPU, so it must be the loans' user's."""
        settings = self._slurm.settings.loans
        if settings and job.has_no_user:
            return unknown_user(settings.user)
        is_ours = job.tag and job.tag.owner.uid in self._submitted
        if settings is None or not (is_ours or job.user.partition("@")[0] == settings.user):
            return "it is not a job of slurm.loans.user"
        return why_cut_short(job, settings) if job.phase is Phase.RUNNING else ""

    async def _enter_or_cancel(self, seen: Job, nodes: NodeMap) -> None:
        """Deals with a job that no longer waits. The GpuNode is read first, for another leader may have entered it."""
        snapshot, ledger, settings = self._cluster.snapshot, self._cluster.ledger, self._slurm.settings.loans
        node = nodes.nodes.get(seen.nodes[0]) if seen.nodes else None
        if node and snapshot.gpu_nodes.get(node.name):
            await ledger.refresh(node.name)
        record = snapshot.gpu_nodes.get(node.name) if node else None
        if record and any(loan.job == seen.id for loan in record.spec.loans):
            return
        job = self._if_a_loan(await self._slurm.jobs.read(seen.id))
        if job is None or (job.tag, job.nodes) != (seen.tag, seen.nodes) or job.phase is Phase.UNCLEAR:
            return
        if (why := self._why_useless(job)) or settings is None or job.phase is not Phase.RUNNING:
            if why or "PENDING" not in job.states:
                await self._cancel(job, why or f"it is {job.state}")
        elif not (node and record and record.spec.slurm and record.status.boot_id == node.boot_id):
            await self._cancel(job, f"node {job.nodes[0]} does not lend now")
        elif not has_fence(record):
            # Its end makes the Epilog run, if there is one. Until that shows, the node lends nothing.
            await ledger.swap(record, epilog_tried_since=record.spec.slurm.slurmd_start_time)
            await self._cancel(job)
        elif loan := granted_loan(job, settings.user, record, secrets.token_hex(6)):
            await ledger.swap(record, loans=[*record.spec.loans, loan])
            self._submitted.discard(loan.uid)
            self._failures = 0
            log.info("Slurm job %d has borrowed GPU %s of node %s", job.id, loan.gpu, node.name)
        else:
            await self._cancel(job, f"it is not certain which GPU of node {node.name} it has")

    async def _match_the_plan(self, nodes: NodeMap) -> None:
        plan, now, jobs = self._gate.loans, self._cluster.snapshot.now(), self._slurm.jobs
        followed = filter(None, (self._if_a_loan(jobs.view(job_id)) for job_id in sorted(jobs.loans)))
        # A job that the plan has not counted is on its way, even if it has just been entered.
        pairs, spare = pair_up(
            plan.borrow, [j for j in followed if j.tag and j.tag.owner.uid not in plan.counted], nodes
        )
        self._spare_since = {job.id: self._spare_since.get(job.id, now) for job in spare}
        news: dict[frozenset[str], Verdict] = {}
        for request, job in pairs:
            if job:
                news.setdefault(request.nodes, why_waiting(job, now))
            elif self._failure and self._failures:
                news.setdefault(request.nodes, self._failure)
        self._gate.report_loans(news)
        for job in spare:
            if now >= self._spare_since[job.id] + _SPARE_SECONDS and (fresh := await self._if_still_pending(job)):
                await self._cancel(fresh)
        for request, job in pairs:
            if job:
                await self._follow(job, request, nodes)
            elif self._slurm.settings.loans and self._may_submit():
                await self._submit(request, self._slurm.settings.loans, nodes)

    def _may_submit(self) -> bool:
        """Says whether every loan that exists is known, so that none is asked for twice."""
        jobs = self._slurm.jobs
        is_read = all(isinstance(jobs.view(job_id), Job | Gone) for job_id in jobs.loans)
        return self._cluster.snapshot.now() >= self._not_before and is_read and jobs.unended() is not None

    async def _submit(self, request: LoanRequest, settings: LoanSettings, nodes: NodeMap) -> None:
        uid = secrets.token_hex(16)
        exclusions = (excluded_for(each, None, nodes) for each in (request, LoanRequest(request.nodes)))
        try:
            job_id = await self._slurm.submit(loan_job(settings, self._slurm.installation, uid), *exclusions)
        except Refused as error:
            self._pause(Verdict(Reason.LOAN_FAILED, f"Slurm refused the loan: {error}"))
        except SlurmError as error:  # the job may exist, and polls must have the time to find it
            self._pause(Verdict(Reason.SLURM_UNREACHABLE, str(error)), 4 * self._slurm.settings.poll_seconds)
        else:
            self._submitted.add(uid)
            self._slurm.jobs.loans[job_id] = settings.user
            await self._slurm.jobs.read(job_id)

    async def _follow(self, job: Job, request: LoanRequest, nodes: NodeMap) -> None:
        """Keeps the excluded nodes of a pending job up to date."""
        excluded = excluded_for(request, job, nodes)
        if excluded == job.excluded & nodes.slurm_nodes.keys() or not (fresh := await self._if_still_pending(job)):
            return
        if fresh.excluded - nodes.slurm_nodes.keys():  # Slurm refuses every update of a job that names a deleted node
            await self._cancel(fresh)
        else:
            await self._slurm.api.exclude(self._as_its_user(fresh), excluded)
            await self._slurm.jobs.read(job.id)

    async def _if_still_pending(self, job: Job) -> Job | None:
        fresh = await self._slurm.jobs.read(job.id) if "PENDING" in job.states else None
        return fresh if isinstance(fresh, Job) and fresh.tag == job.tag and "PENDING" in fresh.states else None

    async def _cancel(self, job: Job, failure: str = "") -> None:
        if failure:
            self._pause(Verdict(Reason.LOAN_FAILED, f"The loan in Slurm job {job.id} is of no use: {failure}"))
        await self._slurm.api.cancel(self._as_its_user(job))
        log.info("cancelled Slurm job %d, a loan that %s", job.id, f"failed: {failure}" if failure else "is not needed")
        self._submitted.discard(job.tag.owner.uid if job.tag else "")
        await self._slurm.jobs.read(job.id)

    def _as_its_user(self, job: Job) -> Job:
        return replace(job, user=self._slurm.jobs.ownership.user_to_act_as(job))

    def _pause(self, failure: Verdict, least_seconds: float = 0) -> None:
        self._failure, self._failures = failure, self._failures + 1
        pause = max(least_seconds, min(_LONGEST_PAUSE, 2.0 ** min(self._failures - 1, 16)))
        self._not_before = self._cluster.snapshot.now() + pause

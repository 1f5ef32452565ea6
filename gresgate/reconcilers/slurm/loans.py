"""Takes each loan in a ledger through its states, and ends its job once the GPU is whole again.

Watches: the GpuNodes that have loans, the loans' jobs, and the gate's plan.
Decides: `core.slurm.loans`, once more after a fresh read of the job.
Writes: a GpuNode's loans, by compare-and-swap, and to Slurm the cancel of a loan that the agent has handed back.
"""

import logging

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeStatus, Loan
from gresgate.core.slurm.jobs import Job, JobView
from gresgate.core.slurm.loans import advanced, is_handed_back, is_over, may_have_missed_the_epilog
from gresgate.reconcilers.gate import Gate
from gresgate.runtime.work import Work

log = logging.getLogger(__name__)


class Loans:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, gate: Gate) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._gate = gate
        self._work = Work("loans", self._reconcile)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with (
            self._slurm.jobs.listeners.adding(self._on_job),
            self._gate.planned.adding(lambda: self._work.add_all(self._gate.loans.give_back.values())),
            snapshot.gpu_nodes.watching(lambda record, *_: self._on_node(record.key)),
            snapshot.nodes.watching(lambda node, *_: self._on_node(node.key)),
        ):
            await self._work.run()

    def _on_node(self, name: str) -> None:
        if (record := self._cluster.snapshot.gpu_nodes.get(name)) and record.spec.loans:
            self._work.add(name)

    def _on_job(self, job_id: int) -> None:
        if job_id in self._slurm.jobs.loans:
            self._work.add_all(name for name, loan in self._gate.inventory.loans() if loan.job == job_id)

    async def _reconcile(self, name: str) -> float | None:
        if (record := self._cluster.snapshot.gpu_nodes.get(name)) is None:
            return None
        if self._cluster.snapshot.nodes.get(name) is None:
            record = replace(record, status=GpuNodeStatus())  # a deleted node's last report will never be corrected
        latest = [await self._next(loan, record) for loan in record.spec.loans]
        loans = tuple(loan for loan in latest if not is_over(loan, record))
        if loans != record.spec.loans:
            needs_new_try = any(may_have_missed_the_epilog(loan) for loan in latest if loan not in loans)
            untried = {"epilog_tried_since": 0} if needs_new_try else {}
            await self._cluster.ledger.swap(record, loans=loans, **untried)
        is_ending = any(is_handed_back(loan, record) for loan in loans)
        return self._slurm.settings.recheck_seconds if is_ending else None

    async def _next(self, loan: Loan, record: GpuNode) -> Loan:
        """Returns the loan as it is now, and cancels its job if the agent has handed it back."""
        seen = self._slurm.jobs.view(loan.job)
        if not loan.ended and (seen is None or is_handed_back(loan, record) or self._after(loan, record, seen) != loan):
            job = await self._slurm.jobs.read(loan.job, loan.user)
            # Only a loan that the ledger has as Returning is cancelled, since no bind can have allotted on it since.
            was_handed_back, loan = is_handed_back(loan, record), self._after(loan, record, job)
            if was_handed_back and not loan.ended and isinstance(job, Job):
                await self._slurm.api.cancel(replace(job, user=loan.user))
                log.info("gave GPU %s of node %s back: cancelled Slurm job %d", loan.gpu, record.key, job.id)
        return loan

    def _after(self, loan: Loan, record: GpuNode, job: JobView) -> Loan:
        return advanced(loan, record, job, is_unwanted=loan.attempt in self._gate.loans.give_back)

"""Holds each cordoned GPU of a shared node in a Slurm job, so that no other job gets it.

Watches: the cordons in the GpuNodes, and their jobs.
Decides: `core.slurm.cordon_jobs`.
Writes: to Slurm, those jobs and their cancels; to a GpuNode, the job that holds each cordoned GPU, or why none does.
"""

from collections import defaultdict

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.mig.cordons import slurm_index_of
from gresgate.core.mig.gpu_node import Cordon, GpuNode
from gresgate.core.mig.gpu_order import gpu_map
from gresgate.core.slurm.cordon_jobs import Steps, next_steps, while_drained
from gresgate.core.slurm.jobs import Job, Phase, Unknown, phase_of
from gresgate.core.slurm.loans import cordon_job
from gresgate.runtime.work import Work
from gresgate.slurm.api import Refused, SlurmError, Surveying

_REFUSED_SECONDS = 30
_NO_INDEX = "it is not known which of Slurm's GPUs it is, so drain the node"
_NO_USER = "no job can hold it without slurm.loans and the backend rest, so drain the node"


class CordonJobs:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._jobs: defaultdict[str, set[int]] = defaultdict(set)  # by node
        self._work = Work("cordon-jobs", self._reconcile, workers=2)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with (
            self._slurm.jobs.listeners.adding(self._on_job),
            snapshot.gpu_nodes.watching(self._on_record),
            snapshot.switch_config.watching(lambda *_: self._work.add_all(self._jobs)),
            self._slurm.map.listeners.adding(lambda: self._work.add_all(self._jobs)),
        ):
            await self._work.run()

    def _on_job(self, job_id: int) -> None:
        job = self._slurm.jobs.view(job_id)
        if isinstance(job, Job) and job.tag and job.tag.is_cordon and self._slurm.jobs.ownership.covers(job):
            self._jobs[job.tag.owner.uid].add(job_id)
        self._work.add_all(node for node, jobs in self._jobs.items() if job_id in jobs)

    def _on_record(self, record: GpuNode, _old: GpuNode | None, _new: GpuNode | None) -> None:
        if record.spec.cordons or record.key in self._jobs:
            self._work.add(record.key)

    async def _reconcile(self, name: str) -> float | None:
        snapshot, nodes, pace = self._cluster.snapshot, self._slurm.map.current, self._slurm.settings.recheck_seconds
        if nodes is None or self._slurm.jobs.unended() is None:
            return pace  # a job that has not been read yet may hold the GPU already
        record, slurm_name = snapshot.gpu_nodes.get(name), nodes.slurm_names.get(name)
        if not (record and record.spec.slurm and slurm_name and record.spec.cordons) or snapshot.switches.uninstall:
            await self._carry_out(Steps({}, await self._unended(name), 0), name, frozenset())
            return None
        cordons = [_located(cordon, record) for cordon in record.spec.cordons]
        indices = {cordon.slurm_index for cordon in cordons if cordon.slurm_index is not None}
        api, steps, note = self._slurm.api, Steps({}, [], 0), _NO_USER
        if self._slurm.settings.loans and isinstance(api, Surveying):
            # In this order, or a job that starts in between would seem to wait on a full node, and be cancelled.
            in_use, jobs = await api.survey.gpus_in_use(slurm_name), await self._unended(name)
            steps = next_steps(indices, jobs, in_use, slurm_name, record.spec.slurm.count)
            if nodes.slurm_nodes[slurm_name].drained:
                steps = while_drained(steps, jobs)
            note = "it waits for the job that has it" if indices - steps.holding.keys() <= set(in_use) else ""
            try:
                await self._carry_out(steps, name, frozenset(nodes.slurm_nodes) - {slurm_name})
            except Refused as error:
                note, pace = f"Slurm refuses the job that would hold it: {error}", _REFUSED_SECONDS
        noted = tuple(_noted(cordon, steps, note) for cordon in cordons)
        if noted != record.spec.cordons:
            await self._cluster.ledger.swap(record, cordons=noted)
        return None if note == _NO_USER or (indices == steps.holding.keys() and not steps.cancel) else pace

    async def _unended(self, node: str) -> list[Job]:
        """Reads the node's jobs afresh, for some may be cancelled next."""
        jobs = []
        for job_id in sorted(self._jobs.get(node, ())):
            job = await self._slurm.jobs.read(job_id)
            if isinstance(job, Unknown):
                raise SlurmError(job.why)
            is_ours = isinstance(job, Job) and job.tag and job.tag.is_cordon and job.tag.owner.uid == node
            if isinstance(job, Job) and is_ours and phase_of(job.states) is not Phase.ENDED:
                jobs.append(job)
            else:
                self._jobs[node].discard(job_id)
        if not self._jobs.get(node):
            self._jobs.pop(node, None)
        return jobs

    async def _carry_out(self, steps: Steps, node: str, excluded: frozenset[str]) -> None:
        for job in steps.cancel:
            await self._slurm.api.cancel(replace(job, user=self._slurm.jobs.ownership.user_to_act_as(job)))
        if loans := self._slurm.settings.loans:
            for _ in range(steps.submit):
                self._jobs[node].add(
                    await self._slurm.submit(cordon_job(loans, self._slurm.installation, node), excluded)
                )


def _located(cordon: Cordon, record: GpuNode) -> Cordon:
    """Follows the GPU to another index, as after a reboot. While indices are in doubt, it keeps the last."""
    return cordon if gpu_map(record).doubt else replace(cordon, slurm_index=slurm_index_of(record, cordon.gpu))


def _noted(cordon: Cordon, steps: Steps, note: str) -> Cordon:
    if cordon.slurm_index is None:
        return replace(cordon, job=None, note=_NO_INDEX)
    job = steps.holding.get(cordon.slurm_index)
    return replace(cordon, job=job, note="" if job else note)

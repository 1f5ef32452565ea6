"""Cancels our jobs that no live pod holds. Nothing else in gresgate cancels a job."""

import logging
import math
from collections.abc import Iterable

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.cluster.work import Work
from gresgate.core.jobs import Job, JobView, Phase, Tag, phase_of
from gresgate.core.orphans import holds_job_until
from gresgate.core.pod import Pod

log = logging.getLogger(__name__)

_TERMINATING_RECHECK_SECONDS = 5  # its node may die meanwhile


class Leaks:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        # Anyone can copy our comment onto a job, so it must also be of a user that we submit as.
        self._users = {tenant.user for tenant in slurm.settings.tenants.values()}
        self._work = Work("leaks", self._reconcile)

    async def run(self) -> None:
        async with (
            self._slurm.board.listeners.adding(self._work.add),
            self._cluster.snapshot.pods.watching(self._on_pod),
        ):
            await self._work.run()

    def _on_pod(self, _latest: Pod, *versions: Pod | None) -> None:
        for pod in versions:
            if pod and pod.ticket and pod.job_in_use:
                self._users.add(pod.ticket.user)
                self._work.add(pod.job_in_use)

    async def _reconcile(self, job_id: int) -> float | None:
        board, cached = self._slurm.board, self._cluster.snapshot.pods_of_job[job_id]
        seen = board.view(job_id) or (None if cached else await board.read(job_id))
        if not isinstance(seen, Job) or (tag := self._tag_if_ours(seen)) is None:
            return None
        if (wait := self._held_for(seen, cached)) > 0:
            terminating = any(pod.kill_time is not None for pod in cached)
            return min(wait, _TERMINATING_RECHECK_SECONDS) if terminating else None
        if tag.owner.uid in board.submitting or self._held_for(seen, await self._live_pods(job_id, tag)) > 0:
            return self._slurm.settings.poll_seconds
        # Read last, for a cancel has no precondition, and the id may have gone to another job while pods were read.
        job = await board.read(job_id, seen.user)
        if not isinstance(job, Job) or self._tag_if_ours(job) != tag:
            return self._slurm.settings.poll_seconds
        await self._slurm.api.cancel(job)
        log.info("cancelled Slurm job %d of pod %s", job.id, tag.owner)
        return None

    def _tag_if_ours(self, job: JobView) -> Tag | None:
        """Goes by the states alone: a job in its preemption grace time still holds its GPUs."""
        if not isinstance(job, Job) or phase_of(job.states) is Phase.ENDED:
            return None
        return job.tag if job.made_by(self._slurm.installation) and job.user in self._users else None

    def _held_for(self, job: Job, pods: Iterable[Pod]) -> float:
        snapshot, settings = self._cluster.snapshot, self._slurm.settings
        holders = (pod for pod in pods if pod.job_in_use == job.id and job.belongs_to(pod, self._slurm.installation))
        ends = (holds_job_until(pod, snapshot.nodes.get(pod.node), settings.dead_node_seconds) for pod in holders)
        return max(ends, default=-math.inf) - snapshot.now()

    async def _live_pods(self, job_id: int, tag: Tag) -> list[Pod]:
        owner = await self._cluster.pods.read(tag.owner)
        if owner and owner.awaits_node and owner.job is None:
            owner = await self._cluster.pods.touch(owner)  # a label that chooses this job may be in flight
        others = await self._cluster.pods.labelled_with(job_id, tag.owner.namespace) if tag.gang else []
        return [owner, *others] if owner else others

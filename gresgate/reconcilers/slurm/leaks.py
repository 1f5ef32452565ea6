"""Ends the Slurm jobs that no live pod holds. Nothing else in gresgate ends a pod's job.

Watches: our Slurm jobs, and the pods that have one.
Decides: `core.slurm.orphans.holds_job_until` and `core.slurm.exit_codes`, after fresh reads of the pods and the job.
Writes: to Slurm, the pod's exit code or a cancel. It first touches a pod whose job label may be in flight.
"""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.objects.pod import Pod
from gresgate.core.slurm.exit_codes import exit_code_of, ran_to_its_end
from gresgate.core.slurm.jobs import Job, JobView, Phase, Tag, phase_of
from gresgate.core.slurm.orphans import holds_job_until
from gresgate.kube.errors import BadRequest, Denied
from gresgate.runtime.work import Work
from gresgate.slurm.api import Finishing, Refused

log = logging.getLogger(__name__)

_TERMINATING_RECHECK_SECONDS = 5  # its node may die meanwhile
_EXIT_SECONDS = 10  # Slurm does not say whether a signal arrived, so a script that has not exited by then is cancelled


@dataclass
class _Ending:
    finished: dict[str, Pod] = field(default_factory=dict)  # kept, for a pod may be deleted the moment it finishes
    cancel_at: float | None = None


class Leaks:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._endings: dict[int, _Ending] = {}
        self._work = Work("leaks", self._reconcile)

    async def run(self) -> None:
        async with (
            self._slurm.jobs.listeners.adding(self._work.add),
            self._cluster.snapshot.pods.watching(self._on_pod),
        ):
            await self._work.run()

    def _on_pod(self, _latest: Pod, *versions: Pod | None) -> None:
        for pod in versions:
            if pod and pod.ticket and pod.job_in_use:
                if ran_to_its_end(pod):
                    self._endings.setdefault(pod.job_in_use, _Ending()).finished[pod.key] = pod
                self._work.add(pod.job_in_use)

    async def _reconcile(self, job_id: int) -> float | None:
        jobs, cached = self._slurm.jobs, self._cluster.snapshot.pods_of_job[job_id]
        seen = jobs.view(job_id)  # the cache reads every listed job that has not ended, and then notifies us
        if not isinstance(seen, Job) or (tag := self._tag_if_ours(seen)) is None:
            if not jobs.trouble:
                self._endings.pop(job_id, None)
            return None
        if (wait := self._held_for(seen, cached)) > 0:
            terminating = any(pod.kill_time is not None for pod in cached)
            return min(wait, _TERMINATING_RECHECK_SECONDS) if terminating else None
        ending = self._endings.get(job_id) or _Ending()
        if ending.cancel_at and (wait := ending.cancel_at - self._cluster.snapshot.now()) > 0:
            return wait
        if tag.owner.uid in jobs.submitting or self._held_for(seen, await self._live_pods(job_id, tag)) > 0:
            return self._slurm.settings.recheck_seconds
        # Read last, for a cancel has no precondition, and the id may have gone to another job while pods were read.
        job = await jobs.read(job_id, jobs.ownership.user_to_act_as(seen))
        if not isinstance(job, Job) or self._tag_if_ours(job) != tag:
            return self._slurm.settings.recheck_seconds
        return await self._end(replace(job, user=jobs.ownership.user_to_act_as(job)), tag)

    def _tag_if_ours(self, job: JobView) -> Tag | None:
        """Returns the tag of a pod's job that has not ended.

        It goes by the states alone, for a job in its preemption grace time still holds its GPUs.
        """
        if not isinstance(job, Job) or phase_of(job.states) is Phase.ENDED:
            return None
        if job.tag and (job.tag.is_loan or job.tag.is_cordon):
            return None
        return job.tag if self._slurm.jobs.ownership.covers(job) else None

    def _held_for(self, job: Job, pods: Iterable[Pod]) -> float:
        """Returns the seconds for which these pods still hold the job."""
        snapshot, settings = self._cluster.snapshot, self._slurm.settings
        holders = (pod for pod in pods if pod.job_in_use == job.id and job.belongs_to(pod, self._slurm.installation))
        ends = (holds_job_until(pod, snapshot.nodes.get(pod.node), settings.dead_node_seconds) for pod in holders)
        return max(ends, default=-math.inf) - snapshot.now()

    async def _live_pods(self, job_id: int, tag: Tag) -> list[Pod]:
        """Reads from the API server the pods that may hold the job."""
        owner = await self._cluster.pods.read(tag.owner)
        if owner and owner.awaits_node and owner.job is None:
            with suppress(Denied, BadRequest):  # a policy that refuses this write has refused the label too
                owner = await self._cluster.pods.touch(owner)  # a label that chooses this job may be in flight
        others = await self._cluster.pods.labelled_with(job_id, tag.owner.namespace) if tag.gang else []
        return [owner, *others] if owner else others

    async def _end(self, job: Job, tag: Tag) -> float | None:
        api, ending = self._slurm.api, self._endings.get(job.id) or _Ending()
        pods = (*ending.finished.values(), *filter(ran_to_its_end, self._cluster.snapshot.pods_of_job[job.id]))
        exit_code = exit_code_of(pod for pod in pods if job.belongs_to(pod, self._slurm.installation))
        if exit_code is not None and ending.cancel_at is None and isinstance(api, Finishing):
            with suppress(Refused):
                await api.finish(job, exit_code)
                self._endings[job.id] = _Ending(cancel_at=self._cluster.snapshot.now() + _EXIT_SECONDS)
                log.info("told Slurm job %d of pod %s to exit with code %d", job.id, tag.owner, exit_code)
                return _EXIT_SECONDS
        await api.cancel(job)
        self._endings.pop(job.id, None)
        log.info("cancelled Slurm job %d of pod %s", job.id, tag.owner)
        return None

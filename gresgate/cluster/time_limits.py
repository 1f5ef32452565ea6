"""Looks up the time limits of bound pods, says when one may have changed, and writes the warning."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from gresgate.cluster import events
from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.scheduling import time_limits
from gresgate.core.scheduling.time_limits import TimeLimit, limit_of_job, limit_of_pool, near, notice_for, runs_for
from gresgate.core.slurm.jobs import Job


class TimeLimits:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster | None) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._warn_seconds = slurm.settings.warn_seconds if slurm else time_limits.WARN_SECONDS

    def of(self, pod: Pod) -> TimeLimit | None:
        """Returns the pod's limit by the caches, or None if it has none or that is unknown."""
        snapshot = self._cluster.snapshot
        if job := self._running_job(pod):
            is_gang = pod.ticket and pod.ticket.gang
            return limit_of_job(pod, job, snapshot.pods_of_job[job.id] if is_gang else ())
        pool = self._pool(pod)
        return limit_of_pool(pod, pool, self._warn_seconds, snapshot.now()) if pool else None

    def is_known(self, pod: Pod) -> bool:
        return bool(self._running_job(pod) or self._pool(pod))

    async def holds(self, pod: Pod, limit: TimeLimit) -> bool:
        """Says whether the pod's limit is still this one after a fresh read, for an admin may have extended its job."""
        if self._slurm and pod.ticket and pod.job_in_use:
            await self._slurm.jobs.read(pod.job_in_use, pod.ticket.user)
        return self.of(pod) == limit

    def notice_for(self, pod: Pod) -> float:
        return notice_for(pod, self._warn_seconds)

    async def warn(self, pod: Pod, limit: TimeLimit, replaced_at: float | None = None) -> None:
        """Warns people by an event, and the pod by an annotation, which the downward API can show it."""
        await self._cluster.pods.record_event(pod, near(limit, replaced_at))
        await self._cluster.pods.patch_metadata(pod, annotations={names.STOPS_BY: events.timestamp(limit.stop)})

    @asynccontextmanager
    async def watching(self, listener: Callable[[Pod], None]) -> AsyncIterator[None]:
        """Calls the listener for each pod whose job, node or pool has changed in a way that may move its limit."""
        snapshot = self._cluster.snapshot

        def tell(pods: Iterable[Pod]) -> None:
            for pod in pods:
                listener(pod)

        def on_pool(_latest: GpuPool, *versions: GpuPool | None) -> None:
            if len({pool and pool.spec.time_limit_seconds for pool in versions}) > 1:
                tell(pod for pod in snapshot.pods if not pod.needs_job)

        def on_record(record: GpuNode, old: GpuNode | None, _new: GpuNode | None) -> None:
            if old is None or old.spec.pool != record.spec.pool:
                tell(snapshot.pods_on[record.key])

        async with AsyncExitStack() as watches:
            await watches.enter_async_context(snapshot.pools.watching(on_pool))
            await watches.enter_async_context(snapshot.gpu_nodes.watching(on_record))
            if self._slurm:
                jobs = self._slurm.jobs.listeners
                await watches.enter_async_context(jobs.adding(lambda job_id: tell(snapshot.pods_of_job[job_id])))
            yield

    def _running_job(self, pod: Pod) -> Job | None:
        if not (self._slurm and pod.job_in_use and pod.node) or pod.finished:
            return None
        job = self._slurm.jobs.view(pod.job_in_use)
        return job if isinstance(job, Job) and runs_for(job, pod, self._slurm.installation) else None

    def _pool(self, pod: Pod) -> GpuPool | None:
        snapshot = self._cluster.snapshot
        record = None if pod.needs_job or pod.finished else snapshot.gpu_nodes.get(pod.node)
        return snapshot.pools.get(record.spec.pool) if record else None

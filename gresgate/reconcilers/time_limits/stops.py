"""Warns a pod of its time limit, and stops it so early that it gets its whole grace period.

Watches: bound pods, their Slurm jobs and their pools.
Decides: `core.scheduling.time_limits`, once more after a fresh read of the job.
Writes: the warning, and the pod's deletion. No disruption budget holds that back, for none can move the limit.
"""

from gresgate.cluster.handles import Cluster
from gresgate.cluster.time_limits import TimeLimits
from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.time_limits import is_stopping_within, reached
from gresgate.runtime.work import Work

_RECHECK_SECONDS = 1


class Stops:
    def __init__(self, cluster: Cluster, limits: TimeLimits) -> None:
        self._cluster = cluster
        self._limits = limits
        self._work = Work("time-limits", self._reconcile, workers=16)

    async def run(self) -> None:
        async with self._limits.watching(self._consider), self._cluster.snapshot.pods.watching(self._on_pod):
            await self._work.run()

    def _on_pod(self, pod: Pod, *_: object) -> None:
        self._consider(pod)

    def _consider(self, pod: Pod) -> None:
        if pod.node and (pod.timing.stops_by or self._limits.of(pod)):
            self._work.add(pod.key)

    async def _reconcile(self, pod_uid: str) -> float | None:
        if (pod := self._cluster.snapshot.pods.get(pod_uid)) is None:
            return None
        if (limit := self._limits.of(pod)) is None:
            if self._limits.is_known(pod):
                await self._withdraw_warning(pod)
            return None
        if is_stopping_within(pod, limit):
            return None
        left = limit.stop - self._cluster.snapshot.now()
        if left <= 0:
            if not await self._limits.holds(pod, limit):
                return _RECHECK_SECONDS
            await self._cluster.pods.evict(pod, reached(limit), limit.grace)
            return None
        if pod.timing.stops_by == limit.stop:
            return left
        if (until_warning := left - self._limits.notice_for(pod)) > 0:
            await self._withdraw_warning(pod)
            return until_warning
        await self._limits.warn(pod, limit)
        return 0

    async def _withdraw_warning(self, pod: Pod) -> None:
        if pod.timing.stops_by:
            await self._cluster.pods.patch_metadata(pod, annotations={names.STOPS_BY: None})

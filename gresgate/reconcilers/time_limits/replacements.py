"""Replaces the pods of a Deployment or a StatefulSet ahead of their time limits, one by one.

Watches: the pods of ReplicaSets and StatefulSets, their Slurm jobs and their pools.
Decides: `core.scheduling.replacements`, once more after a fresh read of the job.
Writes: the warning before a pod's turn, and its eviction through the Eviction API, so that a disruption budget holds.
"""

from dataclasses import dataclass

from gresgate.cluster.cache import Index
from gresgate.cluster.handles import Cluster
from gresgate.cluster.time_limits import TimeLimits
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.replacements import Turn, delayed, is_live, replaced, turns_of, why_wait, workload_of
from gresgate.kube.errors import Conflict, KubeError, NotFound
from gresgate.runtime.work import Work

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_QUIET_SECONDS = 60  # a budget's status lags behind its pods, so a short wait is not worth an event


@dataclass
class _Progress:
    """What the pods alone do not show. A StatefulSet or a quota leaves a gap between a pod and its successor."""

    evicted: str = ""  # the UID of the last pod, which the cache may still show as ready
    replicas: int = 0  # how many there were before that, until there are as many again
    due_since: float | None = None
    told: str = ""


class Replacements:
    def __init__(self, cluster: Cluster, limits: TimeLimits) -> None:
        self._cluster = cluster
        self._limits = limits
        self._replicas = Index(workload_of)
        self._progress: dict[str, _Progress] = {}
        self._work = Work("replacements", self._reconcile)

    async def run(self) -> None:
        async with self._limits.watching(self._consider), self._cluster.snapshot.pods.watching(self._on_pod):
            await self._work.run()

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        self._replicas.update(old, new)
        self._consider(pod)

    def _consider(self, pod: Pod) -> None:
        if (workload := workload_of(pod)) and (workload in self._progress or self._limits.of(pod)):
            self._work.add(workload)

    async def _reconcile(self, workload: str) -> float | None:
        progress = self._progress.setdefault(workload, _Progress())
        live = [pod for pod in self._replicas[workload] if is_live(pod) and pod.key != progress.evicted]
        if not (limits := [(pod, limit) for pod in live if (limit := self._limits.of(pod))]):
            if not (live and progress.replicas):
                del self._progress[workload]
            return None
        if len(live) >= progress.replicas:
            progress.replicas = 0
        replicas, now = max(len(live), progress.replicas), self._cluster.snapshot.now()
        turns = turns_of(limits, replicas)
        warnings = {turn.pod.key: turn.begins - self._limits.notice_for(turn.pod) for turn in turns}
        unwarned = [turn for turn in turns if turn.pod.timing.stops_by != turn.limit.stop]
        if due := next((turn for turn in unwarned if warnings[turn.pod.key] <= now), None):
            await self._limits.warn(due.pod, due.limit, max(due.begins, now))
            return 0
        waits = [warnings[turn.pod.key] - now for turn in unwarned]
        if turns and turns[0].begins <= now:
            return min([*waits, await self._replace(turns[0], live, replicas, progress)])
        progress.due_since = None
        return min([*waits, turns[0].begins - now]) if turns else None

    async def _replace(self, turn: Turn, live: list[Pod], replicas: int, progress: _Progress) -> float:
        """Evicts the pod once the others are ready, and returns when to look again.

        After a whole turn only the budget holds it back, or one broken replica would have the rest stop together.
        """
        now = self._cluster.snapshot.now()
        progress.due_since = progress.due_since or now
        waited = now - progress.due_since
        why = why_wait(turn.pod, live, replicas) if waited < turn.seconds else ""
        if not why and await self._limits.holds(turn.pod, turn.limit) and not (why := await self._evict(turn)):
            progress.evicted, progress.due_since = turn.pod.key, None
            progress.replicas = len(live)
            return 0
        if why and waited >= min(turn.seconds / 2, _QUIET_SECONDS) and progress.told != turn.pod.key + why:
            await self._cluster.pods.record_event(turn.pod, delayed(turn.limit, why))
            progress.told = turn.pod.key + why
        return min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    async def _evict(self, turn: Turn) -> str:
        """Returns why the API server has not evicted the pod, or an empty string."""
        try:
            await self._cluster.pods.request_eviction(turn.pod, replaced(turn.limit))
        except (Conflict, NotFound):
            raise
        except KubeError as error:
            return f"the API server says: {str(error).rstrip('.')}"
        return ""

"""Carries out the evictions that the scheduling cycle has planned.

Watches: the plan. Its evictions have their room reserved already.
Writes: evictions, through the Eviction API. Dry runs for all victims come first. Once one is refused, no other goes,
    and the cycle chooses again.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

from gresgate.cluster.handles import Cluster
from gresgate.core.errors import Paused
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.plan import Eviction
from gresgate.core.scheduling.state import State
from gresgate.kube.errors import Conflict, Denied, NotFound, Throttled
from gresgate.runtime.work import Work

log = logging.getLogger(__name__)

_SPARE_SECONDS = 60


class Evictor:
    def __init__(self, cluster: Cluster, state: State, plan_again: Callable[[], None]) -> None:
        self._cluster = cluster
        self._state = state
        self._plan_again = plan_again
        self._work: Work[str] = Work("evictions", self._evict, workers=2)
        self._evicted: set[str] = set()  # until the cache shows it

    def notice(self) -> None:
        """Takes in a new plan."""
        planned = self._state.last.evict
        self._evicted &= {victim.key for eviction in planned for victim in eviction.victims}
        for eviction in planned:
            self._work.add(eviction.reservation.pod.uid)

    async def run(self) -> None:
        await self._work.run()

    async def _evict(self, pod_uid: str) -> None:
        eviction = self._planned(pod_uid)
        if eviction is None or not (victims := [pod for pod in eviction.victims if pod.key not in self._evicted]):
            return
        if not all([await self._request(victim, eviction, dry_run=True) for victim in victims]):
            return
        if await self._is_awaited(eviction) and self._planned(pod_uid) == eviction:
            for victim in victims:
                if not await self._request(victim, eviction, dry_run=False):
                    return  # a budget can run out after the dry run, and the rest would go in vain
                self._evicted.add(victim.key)

    def _planned(self, pod_uid: str) -> Eviction | None:
        return next((each for each in self._state.last.evict if each.reservation.pod.uid == pod_uid), None)

    async def _is_awaited(self, eviction: Eviction) -> bool:
        """Asks the API server whether the pod still waits, for the cache may be behind."""
        if eviction.ends_a_loan:
            return True
        pod = await self._cluster.pods.read(eviction.reservation.pod)
        return pod is not None and pod.awaits_node

    async def _request(self, victim: Pod, eviction: Eviction, dry_run: bool) -> bool:
        """Says whether the victim is out of the way, or in a dry run whether it would be."""
        try:
            with suppress(NotFound, Conflict):  # it has gone, and its name may be another pod's
                await self._cluster.pods.request_eviction(victim, eviction.why, dry_run)
        except (Throttled, Denied, Paused) as refusal:
            log.info("cannot evict pod %s: %s", victim.ref, refusal)
            now = self._cluster.snapshot.now()
            self._state.spare([victim], now + _SPARE_SECONDS, now)
            self._plan_again()
            return False
        return True

"""Keeps the GpuNodes' reservations in step with the pods that have waited too long.

They are stored, so that the extender on any replica respects them too.
"""

import asyncio

from gresgate.cluster.handles import Cluster
from gresgate.cluster.work import Work
from gresgate.core.inventory import Inventory
from gresgate.core.pod import Pod
from gresgate.core.reservations import closest_rooms, reserve

_PACE_SECONDS = 0.2  # a burst of changes makes one pass


class Reservations:
    def __init__(self, cluster: Cluster, inventory: Inventory, after_seconds: float) -> None:
        self._cluster = cluster
        self._inventory = inventory
        self._after_seconds = after_seconds
        self._blocked: list[Pod] = []
        self._work: Work[None] = Work("reservations", self._reconcile, workers=1)

    async def run(self) -> None:
        await self._work.run()

    def consider(self, blocked: list[Pod]) -> None:
        self._blocked = blocked
        self._work.add(None)

    async def _reconcile(self, _: None) -> float | None:
        await asyncio.sleep(_PACE_SECONDS)
        overdue_before = self._cluster.snapshot.now() - self._after_seconds
        rooms = self._inventory.rooms
        stored = {name: room.record.spec.reservation for name, room in rooms.items() if room.record.spec.reservation}
        kept = {name: held for name, held in stored.items() if held.pod.uid in self._inventory.holds}
        overdue = [pod for pod in self._blocked if pod.created <= overdue_before]
        candidates = {name: rooms[name] for name in stored} | closest_rooms(overdue, self._inventory)
        wanted = reserve(overdue, candidates, kept)
        changed = [rooms[name].record for name in stored | wanted if stored.get(name) != wanted.get(name)]
        for record in changed:
            await self._cluster.ledger.swap(record, reservation=wanted.get(record.key))
        return min(
            (pod.created - overdue_before for pod in self._blocked if pod.created > overdue_before), default=None
        )

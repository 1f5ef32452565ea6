"""Remembers the choice of a node from filter until bind.

The scheduler filters the next pod before the last one's bind has landed, and never says when it gives a choice up. So
each choice is assumed for a short time. That only saves retries: the ledger decides.
"""

import asyncio
from collections.abc import Collection

from gresgate.cluster.feeding import feeding
from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.extender.choice import Unfit, choose
from gresgate.runtime.listeners import Listeners

_ASSUMED_SECONDS = 10


class Chooser:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.inventory = Inventory()
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self.ready = False
        self.was_ready = asyncio.Event()
        self.changed: Listeners[[]] = Listeners()  # hears of all but pods

    async def run(self) -> None:
        await self._snapshot.synced()
        self.inventory = Inventory()
        async with feeding(self._snapshot, self.inventory, self.inventory.update_pod, lambda _: self.changed.notify()):
            try:
                self.ready = True
                self.was_ready.set()
                await asyncio.Future()
            finally:
                self.ready = False

    def consider(self, pod: Pod, offered: Collection[str]) -> list[Placement]:
        """Returns where the pod would go, and assumes nothing. Raises Unfit."""
        self.forget(pod.key)
        return choose(pod, offered, self.inventory)

    def choose(self, pod: Pod, offered: Collection[str]) -> list[Placement]:
        placements = self.consider(pod, offered)
        if placements[0].places:
            self.inventory.assume(pod, placements[0])
            self._expiries[pod.key] = asyncio.get_running_loop().call_later(_ASSUMED_SECONDS, self.forget, pod.key)
        return placements

    def may_preempt(self, pod: Pod, node: str, victims: Collection[str]) -> bool:
        """Says whether the scheduler may evict these victims for the pod.

        Priority orders the gate. It takes no slice and no Slurm job away from a pod that has one.
        """
        try:
            self.consider(pod, [node])
        except Unfit:
            return False
        return not any(map(self._snapshot.pods.get, victims))

    def forget(self, pod_uid: str) -> None:
        if expiry := self._expiries.pop(pod_uid, None):
            expiry.cancel()
            self.inventory.forget(pod_uid)

"""Choices that are remembered from filter until bind.

The scheduler filters the next pod before the last one's bind has landed, and never says when it gives a choice up.
So each choice holds its slices in memory for a short time. The holds only save retries: the ledger decides.
"""

import asyncio
from collections.abc import Collection

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.inventory import Inventory, Placement
from gresgate.core.pod import Pod
from gresgate.extender.choice import Unfit, choose

_HOLD_SECONDS = 10


class Chooser:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.inventory = Inventory()
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self.ready = False

    async def run(self) -> None:
        await self._snapshot.synced()
        self.inventory = Inventory()
        async with self._snapshot.feeding(self.inventory):
            try:
                self.ready = True
                await asyncio.Future()
            finally:
                self.ready = False

    def consider(self, pod: Pod, offered: Collection[str]) -> Placement:
        """Raises Unfit."""
        self.let_go(pod.key)
        return choose(pod, offered, self.inventory, self._snapshot.nodes.get, self._snapshot.pods_on.__getitem__)

    def choose(self, pod: Pod, offered: Collection[str]) -> Placement:
        placement = self.consider(pod, offered)
        if placement.places:
            self.inventory.hold(pod, placement)
            self._expiries[pod.key] = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self.let_go, pod.key)
        return placement

    def may_preempt(self, pod: Pod, node: str, victims: Collection[str]) -> bool:
        """Priority orders the gate. It takes no slice and no Slurm job away from a pod that has one."""
        try:
            self.consider(pod, [node])
        except Unfit:
            return False
        return not any(map(self._snapshot.pods.get, victims))

    def let_go(self, pod_uid: str) -> None:
        if expiry := self._expiries.pop(pod_uid, None):
            expiry.cancel()
            self.inventory.let_go(pod_uid)

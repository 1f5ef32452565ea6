"""Writes allocations by compare-and-swap, one write at a time for each node.

Tight packing sends a burst to the same node. So all the pods that arrive during one write share the next, and
while other pods are on their way through the scheduler, a write waits a moment for them.
"""

import asyncio
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from gresgate.cluster.handles import Cluster
from gresgate.core.mig.gpu_node import Allocation
from gresgate.core.objects.pod import Pod
from gresgate.extender.choice import Unfit
from gresgate.extender.chooser import Chooser
from gresgate.kube.errors import Conflict

_SWAP_TRIES = 20  # in a burst, the agent reports between most of our writes
_PAUSE_SECONDS, _MOST_PAUSES = 0.05, 6


@dataclass
class _Batch:
    pods: dict[str, Pod] = field(default_factory=dict)
    allotted: list[Allocation] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)


class Allotter:
    def __init__(self, cluster: Cluster, chooser: Chooser) -> None:
        self._cluster = cluster
        self._chooser = chooser
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # a lock goes with its last user
        self._next: defaultdict[str, _Batch] = defaultdict(_Batch)

    async def allot(self, pod: Pod, node: str) -> list[Allocation]:
        batch = self._next[node]
        batch.pods[pod.key] = pod
        async with self._turns.setdefault(node, asyncio.Lock()):
            if self._next.get(node) is batch:
                await self._gather(batch)
                await self._store(node, self._next.pop(node))
        if allotted := [allocation for allocation in batch.allotted if allocation.pod.uid == pod.key]:
            return allotted
        raise Unfit(batch.refusals.get(pod.key, f"GpuNode {node} could not be written"))

    async def _gather(self, batch: _Batch) -> None:
        """Waits for as long as the batch keeps growing. The scheduler binds in the background, so it loses nothing."""
        size = 0
        for _ in range(_MOST_PAUSES):
            if size == len(batch.pods) or all(pod.key in batch.pods for pod in self._cluster.snapshot.released):
                return
            size = len(batch.pods)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _store(self, node: str, batch: _Batch) -> None:
        for _ in range(_SWAP_TRIES):
            ours = [allocation for pod in batch.pods.values() for allocation in self._allocations(pod, node, batch)]
            record, owners = self._cluster.snapshot.gpu_nodes.get(node), {allocation.pod.uid for allocation in ours}
            if record is None or not ours:
                return
            others = [allocation for allocation in record.spec.allocations if allocation.pod.uid not in owners]
            try:
                await self._cluster.ledger.swap(record, allocations=[*others, *ours])
            except Conflict:
                await self._cluster.ledger.refresh(node)
            else:
                batch.allotted = ours
                return

    def _allocations(self, pod: Pod, node: str, batch: _Batch) -> list[Allocation]:
        """Chooses the places of one pod's slices or whole GPUs. Each choice is assumed, so the next pod's avoids it."""
        try:
            places, attempt = self._chooser.choose(pod, [node])[0].places, secrets.token_hex(6)
        except Unfit as why:
            batch.refusals[pod.key] = str(why)
            return []
        holder_of = self._chooser.inventory.nodes[node].holder_of
        return [
            Allocation(p.gpu, p.profile, p.start, p.size, pod.ref, d.containers, pod.claim, attempt, *holder_of(p, pod))
            for p, d in zip(places, pod.devices, strict=True)
        ]

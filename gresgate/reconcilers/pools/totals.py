"""Keeps each GpuPool's status up to date, at a pace that a burst of pods does not quicken.

Watches: GpuPools, nodes and GpuNodes.
Decides: `core.pools.totals`, and `core.scheduling.machines` for what provisioned nodes have reported.
Writes: the GpuPool's status.
"""

import asyncio
from collections import Counter
from collections.abc import Collection

from msgspec import UNSET

from gresgate.cluster.handles import Cluster
from gresgate.core.mig.geometry import Layout
from gresgate.core.objects.node import Node
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolStatus
from gresgate.core.pools.limits import why_unusable
from gresgate.core.pools.totals import free_slices, overlaps
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.machines import learned_by
from gresgate.kube import paths
from gresgate.runtime.work import Work

_PACE_SECONDS = 2


class PoolTotals:
    def __init__(self, cluster: Cluster, inventory: Inventory, providers: Collection[str]) -> None:
        self._kube = cluster.kube
        self._snapshot = cluster.snapshot
        self._inventory = inventory
        self._providers = providers
        self._overlaps: dict[str, tuple[str, ...]] = {}  # the GpuPools of each node that several select
        self._work: Work[None] = Work("pool-totals", self._reconcile, workers=1)

    async def run(self) -> None:
        async with (
            self._snapshot.nodes.watching(self._on_node),
            self._snapshot.pools.watching(self._on_pool),
            self._snapshot.gpu_nodes.watching(lambda *_: self._work.add(None)),
        ):
            await self._work.run()

    def _on_node(self, node: Node, _old: Node | None, new: Node | None) -> None:
        self._work.add(None)
        self._overlaps.pop(node.name, None)
        if new and len(pools := self._snapshot.pools_of(node)) > 1:
            self._overlaps[node.name] = tuple(pool.key for pool in pools)

    def _on_pool(self, pool: GpuPool, old: GpuPool | None, new: GpuPool | None) -> None:
        self._work.add(None)
        if not (old and new) or old.spec != pool.spec:
            for node in self._snapshot.nodes:
                self._on_node(node, node, node)

    async def _reconcile(self, _: None) -> None:
        for pool in self._snapshot.pools:
            if (status := self._status_of(pool)) != pool.status:
                path = paths.named(paths.GPU_POOLS, pool.key)
                self._snapshot.pools.absorb(await self._kube.swap(path, pool.version, "status", status, GpuPool))
        await asyncio.sleep(_PACE_SECONDS)

    def _status_of(self, pool: GpuPool) -> GpuPoolStatus:
        nodes = [node for node in self._inventory.nodes.values() if node.record.spec.pool == pool.key]
        layouts: Counter[Layout] = Counter(gpu for n in nodes if not n.node.cordoned for gpu in n.recorded.values())
        models, sizes = learned_by(pool, self._inventory)
        free, provision = free_slices(layouts), pool.spec.provision
        problems = (
            overlaps(pool.key, self._overlaps.values()),
            why_unusable(pool.key, provision, self._providers) if provision else "",
        )
        return GpuPoolStatus(
            nodes=len(nodes),
            gpus=sum(len(node.record.status.gpus) or node.node.whole_gpus for node in nodes),
            free_slices=max(free.values(), default=0),
            free=free,
            problem="; ".join(filter(None, problems)),
            machines=models,
            sizes=sizes or UNSET,
        )

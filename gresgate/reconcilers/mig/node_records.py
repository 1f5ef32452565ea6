"""Gives each node of a GpuPool its GpuNode, whichever came first, and removes the GpuNode once it is empty."""

from contextlib import ExitStack

from gresgate.cluster.handles import Cluster
from gresgate.cluster.slurm_map import SlurmMap
from gresgate.cluster.work import Work
from gresgate.core.gpu_node import GpuNode, GpuNodeSpec
from gresgate.core.gpu_pool import pool_of
from gresgate.core.node import Node
from gresgate.kube import paths
from gresgate.kube.client import Json


class NodeRecords:
    def __init__(self, cluster: Cluster, slurm_map: SlurmMap | None) -> None:
        self._cluster = cluster
        self._slurm_map = slurm_map
        self._work = Work("node-records", self._reconcile)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        with ExitStack() as watches:
            watches.enter_context(snapshot.nodes.watching(self._on_one))
            watches.enter_context(snapshot.gpu_nodes.watching(self._on_one))
            watches.enter_context(snapshot.pools.watching(self._on_all))
            if self._slurm_map:
                watches.enter_context(self._slurm_map.listeners.adding(self._on_all))
            await self._work.run()

    def _on_one(self, latest: Node | GpuNode, *_: object) -> None:
        self._work.add(latest.key)

    def _on_all(self, *_: object) -> None:
        self._work.add_all(node.name for node in self._cluster.snapshot.nodes)

    async def _reconcile(self, name: str) -> None:
        snapshot, ledger = self._cluster.snapshot, self._cluster.ledger
        node, record = snapshot.nodes.get(name), snapshot.gpu_nodes.get(name)
        pool = node and pool_of(node, snapshot.pools)
        wanted = (
            GpuNodeSpec(pool.key, pool.spec.mig == "Dynamic", self._in_slurm(name, record)) if pool else GpuNodeSpec()
        )
        if record is None:
            if pool:
                await ledger.open(name, wanted)
        elif pool is None and _is_empty(record, node):
            await ledger.close(record)
        elif GpuNodeSpec(record.spec.pool, record.spec.carve, record.spec.in_slurm) != wanted:
            await ledger.swap(record, pool=wanted.pool, carve=wanted.carve, in_slurm=wanted.in_slurm)
        if node and wanted.carve:
            await self._remove_stale_resources(node)

    def _in_slurm(self, name: str, record: GpuNode | None) -> bool | None:
        if self._slurm_map is None:
            return False
        if self._slurm_map.current is None:
            return record.spec.in_slurm if record else None
        return name in self._slurm_map.current.in_slurm

    async def _remove_stale_resources(self, node: Node) -> None:
        """A removed device plugin leaves its names at zero, and the kubelet fails every pod that asks for one."""
        if stale := dict.fromkeys(name for name, count in node.advertised_slices.items() if not count):
            patch = {
                "metadata": {"resourceVersion": str(node.version)},
                "status": {"capacity": stale, "allocatable": stale},
            }
            await self._cluster.kube.patch(paths.named(paths.NODES, node.name) + "/status", patch, Json)


def _is_empty(record: GpuNode, node: Node | None) -> bool:
    """The last report of a node that no longer exists will never be corrected."""
    return not record.spec.allocations and (node is None or not any(piece.pod_uid for piece in record.status.slices))

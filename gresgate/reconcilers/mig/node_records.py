"""Gives each node of a GpuPool its GpuNode, whichever came first, and removes the GpuNode once it is empty.

Watches: nodes, GpuNodes, GpuPools, NodePoolClaims, pods, Slurm's nodes, and the uninstall switch.
Decides: which GpuPool has the node (`core.pools.gpu_pool`), whether it is carved, and whether it is Slurm's.
Writes: GpuNodes, except their allocations and reservations, and the removal of stale MIG resources from a node.
"""

from collections.abc import Iterable
from contextlib import AsyncExitStack

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster
from gresgate.cluster.slurm_map import SlurmMap
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.runtime.work import Work


class NodeRecords:
    def __init__(self, cluster: Cluster, slurm_map: SlurmMap | None) -> None:
        self._cluster = cluster
        self._slurm_map = slurm_map
        self._work = Work("node-records", self._reconcile)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with AsyncExitStack() as watches:
            if self._slurm_map:
                await watches.enter_async_context(self._slurm_map.listeners.adding(self._on_all))
            await watches.enter_async_context(snapshot.nodes.watching(self._on_node))
            await watches.enter_async_context(snapshot.gpu_nodes.watching(self._on_node))
            await watches.enter_async_context(snapshot.pools.watching(self._on_pool))
            await watches.enter_async_context(snapshot.pool_claims.watching(self._on_pool_claim))
            await watches.enter_async_context(snapshot.switch_config.watching(self._on_all))
            await watches.enter_async_context(snapshot.pods.watching(self._on_pod))
            await self._work.run()

    def _on_node(self, latest: Node | GpuNode, *_: object) -> None:
        self._work.add(latest.key)

    def _on_all(self, *_: object) -> None:
        self._work.add_all(node.name for node in self._cluster.snapshot.nodes)

    def _on_pool(self, pool: GpuPool, old: GpuPool | None, new: GpuPool | None) -> None:
        if not (old and new) or old.spec != pool.spec:
            self._on_all()

    def _on_pool_claim(self, pool_claim: NodePoolClaim, *_: object) -> None:
        self._work.add_all(node.name for node in self._cluster.snapshot.nodes_of_pool[pool_claim.key])

    def _on_pod(self, pod: Pod, *_: object) -> None:
        if (record := self._cluster.snapshot.gpu_nodes.get(pod.node)) and record.spec.leaving:
            self._work.add(pod.node)

    async def _reconcile(self, name: str) -> None:
        snapshot, ledger = self._cluster.snapshot, self._cluster.ledger
        node, record = snapshot.nodes.get(name), snapshot.gpu_nodes.get(name)
        pool = next(iter(snapshot.pools_of(node)), None) if node else None
        pool_claim = snapshot.pool_claims.get(node.provisioned) if node else None
        # The swap that stops the carving also defeats a bind that has yet to allot, before the node is deleted.
        carve = pool is not None and pool.spec.mig == "Dynamic" and not (pool_claim and pool_claim.retiring)
        wanted = GpuNodeSpec(pool.key, carve, self._in_slurm(name, record)) if pool else GpuNodeSpec()
        if record and record.spec.pool != wanted.pool and not _is_empty(record, node, snapshot.pods_on[name]):
            wanted = replace(wanted, pool=record.spec.pool, leaving=True)
        if record is None:
            if pool:
                await ledger.create(name, wanted)
        elif pool is None and not wanted.leaving and _is_empty(record, node, ()):
            await ledger.delete(record)
        elif replace(record.spec, allocations=(), reservation=None) != wanted:
            await ledger.swap(record, pool=wanted.pool, carve=carve, in_slurm=wanted.in_slurm, leaving=wanted.leaving)
        if node and carve:
            await self._remove_stale_resources(node)

    def _in_slurm(self, name: str, record: GpuNode | None) -> bool | None:
        if self._slurm_map is None:
            return False
        if self._slurm_map.current is None:
            return record.spec.in_slurm if record else None
        return name in self._slurm_map.current.in_slurm

    async def _remove_stale_resources(self, node: Node) -> None:
        """Removes the MIG resources that a former device plugin left at zero.

        The kubelet fails every pod that asks for one of them.
        """
        if stale := dict.fromkeys(name for name, count in node.advertised_slices.items() if not count):
            patch = {
                "metadata": {"resourceVersion": str(node.version)},
                "status": {"capacity": stale, "allocatable": stale},
            }
            await self._cluster.kube.patch(paths.named(paths.NODES, node.name) + "/status", patch, Json)


def _is_empty(record: GpuNode, node: Node | None, pods: Iterable[Pod]) -> bool:
    """Says whether no slice and no live pod is left on the node.

    The last report of a node that no longer exists will never be corrected, so it does not count.
    """
    reported = node is not None and any(piece.pod_uid for piece in record.status.slices)
    return not (record.spec.allocations or reported) and all(pod.finished for pod in pods)

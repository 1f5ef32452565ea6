"""Gives each node of a GpuPool its GpuNode, whichever came first, and removes the GpuNode once it is empty.

Watches: nodes, GpuNodes, GpuPools, NodePoolClaims, pods, Slurm's nodes, and the uninstall switch.
Decides: which GpuPool has the node (`core.pools.gpu_pool`), what the agent hands out there, and how Slurm sees it.
Writes: GpuNodes, but for their allocations, reservations and loans, and the removal of stale resources from a node.
"""

from collections.abc import Iterable
from contextlib import AsyncExitStack

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster
from gresgate.cluster.slurm_map import SlurmMap
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, GpuState, SlurmGpus
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.runtime.work import Work

_FIELDS = ("pool", "carve", "in_slurm", "leaving", "whole_gpus", "on_demand", "slurm")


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
        wanted = self._spec_in(pool, node, record) if pool and node else GpuNodeSpec()
        is_held = record and (
            not _is_empty(record, node, snapshot.pods_on[name]) or (not pool and _has_mig_on(record, node))
        )
        if record and record.spec.pool != wanted.pool and is_held:
            wanted = replace(wanted, pool=record.spec.pool, leaving=True)
        if record is None:
            if pool:
                await ledger.create(name, wanted)
        elif pool is None and not wanted.leaving and _is_empty(record, node, ()):
            await ledger.delete(record)
        elif changes := {f: getattr(wanted, f) for f in _FIELDS if getattr(wanted, f) != getattr(record.spec, f)}:
            await ledger.swap(record, **changes)
        if node and (wanted.carve or wanted.whole_gpus):
            await self._remove_stale_resources(node, wanted.whole_gpus)

    def _spec_in(self, pool: GpuPool, node: Node, record: GpuNode | None) -> GpuNodeSpec:
        spec = GpuNodeSpec(pool.key, in_slurm=self._in_slurm(node.name, record))
        pool_claim = self._cluster.snapshot.pool_claims.get(node.provisioned)
        if pool_claim and pool_claim.retiring:
            return spec  # which also defeats a bind that has yet to allot, before the node is deleted
        if not pool.spec.agent_has_whole_gpus:
            return replace(spec, carve=pool.spec.mig == "Dynamic")
        slurm = self._slurm_gpus(node.name, pool, record)
        return replace(spec, whole_gpus=True, on_demand=pool.spec.mig == "OnDemand", slurm=slurm)

    def _slurm_gpus(self, name: str, pool: GpuPool, record: GpuNode | None) -> SlurmGpus | None:
        if self._slurm_map is None:
            return None
        known = record.spec.slurm if record else None
        if (nodes := self._slurm_map.current) is None:
            return known
        peer = nodes.slurm_nodes.get(nodes.slurm_names.get(name, ""))
        return peer.gpus(pool.spec.gpu_order, known) if peer else None

    def _in_slurm(self, name: str, record: GpuNode | None) -> bool | None:
        if self._slurm_map is None:
            return False
        if self._slurm_map.current is None:
            return record.spec.in_slurm if record else None
        return name in self._slurm_map.current.in_slurm

    async def _remove_stale_resources(self, node: Node, whole_gpus: bool) -> None:
        """Removes the resources that are now the agent's, and that a former device plugin left at zero.

        The kubelet fails every pod that asks for one of them.
        """
        ours = (*node.advertised_slices, names.NVIDIA_GPU) if whole_gpus else node.advertised_slices
        if stale := dict.fromkeys(name for name in ours if node.allocatable.get(name) == 0):
            patch = {
                "metadata": {"resourceVersion": str(node.version)},
                "status": {"capacity": stale, "allocatable": stale},
            }
            await self._cluster.kube.patch(paths.named(paths.NODES, node.name) + "/status", patch, Json)


def _has_mig_on(record: GpuNode, node: Node | None) -> bool:
    """Says whether the agent has yet to turn MIG off. An uninstall waits for that, but not on a node that is down."""
    return (
        node is not None and node.ready and any(g.turned_on and g.state is GpuState.READY for g in record.status.gpus)
    )


def _is_empty(record: GpuNode, node: Node | None, pods: Iterable[Pod]) -> bool:
    """Says whether no slice, loan or live pod is left on the node, nor a GPU that its agent has yet to make whole.

    The last report of a node that no longer exists will never be corrected, so it does not count.
    """
    status = record.status
    # An agent that has left its pool locates its GPUs only for as long as it has something to undo.
    is_undoing = any(gpu.bus_id and not gpu.whole for gpu in status.gpus)
    reported = node is not None and (status.fenced or is_undoing or any(piece.pod_uid for piece in status.slices))
    return not (record.spec.allocations or record.spec.loans or reported) and all(pod.finished for pod in pods)

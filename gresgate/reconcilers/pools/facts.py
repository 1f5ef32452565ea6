"""Gathers what is known of one cloud pool: from the caches, or afresh for a step towards its deletion."""

from collections.abc import Sequence

from gresgate.cluster.handles import Cluster
from gresgate.cluster.owners import Owners
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, GpuState
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import OwnerReference
from gresgate.core.pools.claim import NodePoolClaim, Phase
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.lifecycle import Facts, Owner
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.pools.workloads import has_finished
from gresgate.core.reasons import Reason
from gresgate.core.scheduling.inventory import Inventory
from gresgate.kube import paths
from gresgate.kube.errors import Denied, NotServed
from gresgate.providers.api import Provider

_CANNOT_USE_A_POOL = (Reason.POOL_NOT_ALLOWED, Reason.VOLUME_NOT_READY, Reason.UNSCHEDULABLE)


class PoolFacts:
    """Reads the `Facts` of a NodePoolClaim. A read that fails raises, and so nothing is decided."""

    def __init__(self, cluster: Cluster, settings: Settings, inventory: Inventory) -> None:
        self._inventory = inventory
        self._kube = cluster.kube
        self._snapshot = cluster.snapshot
        self._settings = settings
        self._owners = Owners(cluster.kube)

    async def cached(self, claim: NodePoolClaim, provider: Provider, awaited: bool) -> Facts:
        # The operation comes first: once it is done, the pool's absence means something.
        operation = await provider.operation(claim.status.operation) if claim.status.operation else None
        cloud, snapshot = await provider.pool(claim.key), self._snapshot
        nodes, pool = snapshot.nodes_of_pool[claim.key], snapshot.pools.get(claim.spec.gpu_pool)
        facts = Facts(
            claim,
            cloud,
            snapshot.now(),
            foreign=cloud is not None and cloud.tags.installation != self._settings.installation,
            operation=operation,
            awaited=awaited or any(map(_waits_for_it, snapshot.pods_of_pool[claim.key])),
            busy=any(not pod.finished for node in nodes for pod in snapshot.pods_on[node.name]),
            may_create=pool is not None and pool.spec.provision is not None and not pool.spec.provision.paused,
            paused=snapshot.switches.is_paused(snapshot.now()),
            uninstalling=bool(snapshot.switches.uninstall),
            stray=self._stray_on(claim, nodes),
        )
        facts = _with_nodes(facts, nodes, [snapshot.gpu_nodes.get(node.name) for node in nodes])
        return facts if facts.awaited or facts.busy else facts._replace(owner=await self._owner(claim))

    async def confirmed(self, facts: Facts) -> Facts:
        """Reads the pool's nodes and pods again, from the API server.

        Pods are read last, for by then the nodes were seen closed. Other schedulers' pods count too.
        """
        claim, kube = facts.claim, self._kube
        label = names.POOL_LABELS[claim.spec.provider]
        nodes = [Node.of(n) for n in await kube.all(paths.NODES, NodeManifest, labelSelector=f"{label}={claim.key}")]
        records = [await kube.find(paths.named(paths.GPU_NODES, node.name), GpuNode) for node in nodes]
        labelled = await kube.all(paths.PODS, PodManifest, labelSelector=f"{names.POOL}={claim.key}")
        facts = facts._replace(awaited=facts.awaited or any(_waits_for_it(Pod.of(pod)) for pod in labelled))
        for node in nodes if facts.cloud else ():
            if any(
                map(_uses_its_node, await kube.all(paths.PODS, PodManifest, fieldSelector=f"spec.nodeName={node.name}"))
            ):
                facts = facts._replace(busy=True)
                break
        return _with_nodes(facts, nodes, records)

    def may_delete(self) -> bool:
        deleting = sum(other.status.phase is Phase.DELETING for other in self._snapshot.pool_claims)
        return deleting < self._settings.pools.deletions_at_once

    def _stray_on(self, claim: NodePoolClaim, nodes: Sequence[Node]) -> str:
        infos = filter(None, (self._inventory.nodes.get(node.name) for node in nodes))
        pods = [pod for info in infos for pod in info.pods.values() if not _belongs_to_its_node(pod.controller)]
        if any(pod.claim if claim.shared else pod.pool == claim.key for pod in pods):
            return ""
        return min((f"{pod.ref.namespace}/{pod.ref.name}" for pod in pods), default="")

    async def _owner(self, claim: NodePoolClaim) -> Owner:
        if (link := claim.spec.owner) is None:
            return Owner.ENDED
        if link.kind == "GpuPool":
            pool = await self._kube.find(paths.named(paths.GPU_POOLS, link.name), GpuPool)
            return Owner.ALIVE if pool else Owner.ENDED
        try:
            owner = await self._owners.read(link, claim.spec.namespace)
        except (Denied, NotServed):
            return Owner.UNKNOWN
        if owner and owner["metadata"]["uid"] != link.uid:
            return Owner.REPLACED
        return Owner.ALIVE if owner and not has_finished(owner) else Owner.ENDED


def _with_nodes(facts: Facts, nodes: Sequence[Node], records: Sequence[GpuNode | None]) -> Facts:
    pairs = list(zip(nodes, records, strict=True))
    return facts._replace(
        busy=facts.busy or any(record and record.spec.allocations for record in records),
        protected=facts.claim.protected or any(node.protected for node in nodes),
        nodes=len(nodes),
        ready_nodes=sum(_has_its_devices(node, record, facts.claim.shape) for node, record in pairs),
        open_nodes=sum(not node.cordoned or bool(record and record.spec.carve) for node, record in pairs),
        cordoned_by_us=sum(node.cordoned_by_us for node in nodes),
        node_problem=next((problem for record in records if record and (problem := _problem_of(record))), ""),
    )


def _problem_of(record: GpuNode) -> str:
    return record.status.problem or next((gpu.problem for gpu in record.status.gpus if gpu.problem), "")


def _has_its_devices(node: Node, record: GpuNode | None, shape: PoolShape | None) -> bool:
    if shape is None or not node.ready:
        return node.ready
    if shape.devices == "MIG":
        status = record.status if record else None
        return bool(
            status and not status.problem and sum(g.state is GpuState.READY for g in status.gpus) >= shape.per_node
        )
    return (node.tpus if shape.devices == "TPU" else node.whole_gpus) >= shape.per_node


def _waits_for_it(pod: Pod) -> bool:
    """Says whether the pod waits for its pool. A pool is not kept for a pod that could not use it."""
    cannot_use_it = pod.shown is not None and pod.shown[0] in _CANNOT_USE_A_POOL
    return pod.awaits_pool and (pod.gated or pod.steered) and not cannot_use_it


def _uses_its_node(pod: PodManifest) -> bool:
    return pod.status.phase not in ("Succeeded", "Failed") and not _belongs_to_its_node(pod.metadata.controller)


def _belongs_to_its_node(controller: OwnerReference | None) -> bool:
    return controller is not None and controller.kind in ("DaemonSet", "Node")

"""Everything that gresgate watches."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gresgate.cluster.cache import Cache
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects import switches
from gresgate.core.objects.budgets import Budget, BudgetManifest
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.switches import Switches, SwitchesConfigMap
from gresgate.core.objects.volumes import StorageClass, StorageManifest, Volume, VolumeClaim
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool, pools_of
from gresgate.core.slurm.jobless import is_jobless, is_slurms, of_another_scheduler
from gresgate.kube import paths
from gresgate.kube.client import Kube

# A pod's scheduler cannot be changed, whereas a pod that lost a label would drop out of a watch by label.
OUR_PODS = tuple({"fieldSelector": f"spec.schedulerName={name}"} for name in names.SCHEDULERS)
_STAGGER_SECONDS = 0.02  # two dozen TLS handshakes at once would hold up the event loop
_NOT_OURS = ",".join(f"spec.schedulerName!={name}" for name in names.SCHEDULERS)
_OTHER_PODS = f"{_NOT_OURS},status.phase!=Succeeded,status.phase!=Failed"


class Snapshot:
    """All the caches. They change only between awaits, so a function that does not await sees one state."""

    def __init__(self, kube: Kube, now: Callable[[], float] = time.time, namespace: str = names.NAMESPACE) -> None:
        self.now = now
        self.pods = Cache(kube, paths.PODS, PodManifest, Pod.of, *OUR_PODS, compact=self._compact_pod)
        self.other_pods = Cache(kube, paths.PODS, PodManifest, of_another_scheduler, {"fieldSelector": _OTHER_PODS})
        self.nodes = Cache(kube, paths.NODES, NodeManifest, Node.of)
        self.gpu_nodes = Cache(kube, paths.GPU_NODES, GpuNode, lambda record: record, compact=self._compact_gpu_node)
        self.pools = Cache.of_all(kube, paths.GPU_POOLS, GpuPool)
        self.pool_claims = Cache.of_all(kube, paths.POOL_CLAIMS, NodePoolClaim)
        self.switch_config = Cache.of_one(
            kube, paths.namespaced("v1", namespace, "configmaps"), switches.NAME, SwitchesConfigMap
        )
        self.volume_claims = Cache(kube, paths.VOLUME_CLAIMS, StorageManifest, VolumeClaim.of)
        self.volumes = Cache(kube, paths.VOLUMES, StorageManifest, Volume.of)
        self.storage_classes = Cache(kube, paths.STORAGE_CLASSES, StorageManifest, StorageClass.of)
        self.budgets = Cache(kube, paths.BUDGETS, BudgetManifest, Budget.of)
        self.caches: tuple[Cache[Any], ...] = (
            self.pods,
            self.other_pods,
            self.nodes,
            self.gpu_nodes,
            self.pools,
            self.pool_claims,
            self.switch_config,
            self.volume_claims,
            self.volumes,
            self.storage_classes,
            self.budgets,
        )
        self.pods_on = self.pods.index(lambda pod: pod.node)
        self.other_gpu_pods_on = self.other_pods.index(lambda pod: pod.demand.wants_devices and pod.node)
        self._jobless = [cache.index(is_jobless) for cache in (self.pods, self.other_pods)]
        self.pods_of_job = self.pods.index(lambda pod: pod.job_in_use)
        self.pods_of_gang = self.pods.index(lambda pod: pod.ticket and pod.ticket.gang)
        self._unbound = self.pods.index(lambda pod: pod.awaits_node)
        self._released = self.pods.index(lambda pod: pod.awaits_node and not (pod.gates or pod.unschedulable))
        self._constrained = self.pods.index(_is_constrained)
        self.pods_by_brake = self.pods.index(lambda pod: pod.brake)
        self.pods_of_pool = self.pods.index(lambda pod: pod.pool)
        self.nodes_of_pool = self.nodes.index(lambda node: node.provisioned)

    @property
    def is_synced(self) -> bool:
        return all(cache.synced.is_set() for cache in self.caches)

    @property
    def waiting(self) -> list[Pod]:
        return self._unbound[True]

    @property
    def released(self) -> list[Pod]:
        """The pods that have left the gate, and that the scheduler is about to bind."""
        return self._released[True]

    @property
    def constrained_with_job(self) -> list[Pod]:
        """The unbound pods that have a job, and whose node may limit another pod's."""
        return self._constrained[True]

    @property
    def jobless_on_slurm_nodes(self) -> list[Pod]:
        return [pod for index in self._jobless for pod in index[True] if is_slurms(self.nodes.get(pod.node))]

    @property
    def switches(self) -> Switches:
        return config_map.data if (config_map := self.switch_config.get(switches.NAME)) else Switches()

    def pools_of(self, node: Node) -> list[GpuPool]:
        if self.switches.uninstall:
            return []
        claim = self.pool_claims.get(node.provisioned)
        return pools_of(node, self.pools, claim.spec.gpu_pool if claim else "")

    async def synced(self) -> None:
        for cache in self.caches:
            await cache.synced.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in self.caches:
                tasks.create_task(cache.run())
                await asyncio.sleep(_STAGGER_SECONDS)

    def _compact_pod(self, pod: Pod) -> Pod:
        """Shares the pod's names with its allocation. Whichever of the two is read later takes the other's."""
        record = self.gpu_nodes.get(pod.node)
        for allocation in record.allocations_of(pod.key) if record else ():
            if allocation.is_of(pod):
                return replace(pod, ref=allocation.pod, claim=allocation.claim)
        return pod

    def _compact_gpu_node(self, record: GpuNode) -> GpuNode:
        return record.compacted(self.pods.get)


def _is_constrained(pod: Pod) -> bool:
    is_limiting = pod.constraints.concern_other_pods or bool(pod.constraints.host_ports)
    return is_limiting and pod.job is not None and pod.awaits_node

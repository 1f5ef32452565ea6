"""Finds out which pods share a dedicated pool, and how many they will be.

Watches: the pods that need a pool. Their owners are not watched, but read again now and then.
Decides: `core.pools.workloads`.
Writes: the label with the pool's name. What the owners ask for goes to the gate, which decides about the pool.
"""

from functools import partial

from gresgate.cluster.handles import Cluster
from gresgate.cluster.owners import Owners
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import Demand
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.workloads import PoolWorkload, workload_of
from gresgate.core.reasons import Reason, Verdict
from gresgate.reconcilers.gate import Gate
from gresgate.runtime.work import Work, run_all

_REREAD_SECONDS = 30


class DedicatedPools:
    def __init__(self, cluster: Cluster, gate: Gate, settings: Settings) -> None:
        self._cluster = cluster
        self._snapshot = cluster.snapshot
        self._gate = gate
        self._settings = settings
        self._owners = Owners(cluster.kube)
        self._naming = Work("pool-names", self._name)
        self._describing = Work("dedicated-pools", self._describe)

    async def run(self) -> None:
        async with self._snapshot.pods.watching(self._on_pod):
            await run_all(self._naming, self._describing)

    def _on_pod(self, pod: Pod, *_: object) -> None:
        if pod.pool:
            self._describing.add(pod.pool)
        elif pod.needs_pool:
            self._naming.add(pod.key)

    async def _name(self, pod_uid: str) -> float | None:
        """Labels a pod with the name of its workload's pool."""
        pod = self._snapshot.pods.get(pod_uid)
        if pod is None or pod.pool or not pod.awaits_pool:
            return None
        workload = await self._workload_of(pod)
        if isinstance(workload, Verdict):
            self._gate.report(pod, workload)
            return _REREAD_SECONDS
        await self._cluster.pods.patch_metadata(pod, {names.POOL: workload.pool})
        return None

    async def _describe(self, name: str) -> float | None:
        """Passes to the gate what the owners of the pool's largest waiting pod ask for."""
        if not (waiting := [pod for pod in self._snapshot.pods_of_pool[name] if pod.awaits_pool]):
            return None
        largest = max(waiting, key=lambda pod: (pod.gated, pod.demand.gpus, pod.created, pod.ref.name))
        self._gate.describe(largest, await self._workload_of(largest))
        return _REREAD_SECONDS

    async def _workload_of(self, pod: Pod) -> PoolWorkload | Verdict:
        lineage = await self._owners.of(pod)
        if lineage.orphaned:
            return Verdict(Reason.POOL_NOT_ALLOWED, "No pool is made for the pod, for its owner is being deleted")
        try:
            gets_pool = partial(self._gets_pool, pod.ref.namespace)
            return workload_of(pod, lineage, self._settings.installation, self._settings.workload_kinds, gets_pool)
        except Invalid as error:
            return Verdict(Reason.POOL_NOT_ALLOWED, f"No pool can be made for the pod: {error}")

    def _gets_pool(self, namespace: str, demand: Demand) -> bool:
        """A tenant's GPUs come from Slurm, and some namespaces' from the agent."""
        if demand.gpus and (self._settings.tenant(namespace) or namespace in self._settings.whole_gpu_namespaces):
            return False
        return any(pool.provision_for(namespace, demand) for pool in self._snapshot.pools)

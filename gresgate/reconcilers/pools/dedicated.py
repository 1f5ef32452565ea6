"""Gets each TPU slice and GPU gang a pool of its own, and steers its pods there.

A pod is first labelled with the name of its pool. From then on the pods of one name are served together.
"""

from collections.abc import Collection

from gresgate.cluster.handles import Cluster
from gresgate.cluster.owners import Owners
from gresgate.cluster.work import Work, run_all
from gresgate.core import names
from gresgate.core.admission import why_other_gate
from gresgate.core.errors import Invalid
from gresgate.core.gpu_pool import GpuPool
from gresgate.core.node import Node
from gresgate.core.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.limits import why_not_more
from gresgate.core.pools.naming import Tenancy, tenancy_of
from gresgate.core.pools.prospects import prospect
from gresgate.core.pools.steering import Order, order_for, standing_nodes_suffice, verdict_for
from gresgate.core.reasons import Reason, Verdict

_REREAD_SECONDS = 30  # owners are not watched


class DedicatedPools:
    def __init__(self, cluster: Cluster, providers: Collection[str], installation: str) -> None:
        self._cluster = cluster
        self._snapshot = cluster.snapshot
        self._providers = providers
        self._installation = installation
        self._owners = Owners(cluster.kube)
        self._unserved: set[str] = set()
        self._naming = Work("pool-names", self._name)
        self._serving = Work("dedicated-pools", self._serve)

    async def run(self) -> None:
        async with (
            self._snapshot.pods.watching(self._on_pod),
            self._snapshot.nodes.watching(self._on_node),
            self._snapshot.claims.watching(self._on_claim),
            self._snapshot.pools.watching(self._on_gpu_pool),
        ):
            await run_all(self._naming, self._serving)

    def _on_pod(self, pod: Pod, *_: object) -> None:
        if pod.pool:
            self._serving.add(pod.pool)
        elif pod.needs_pool:
            self._naming.add(pod.key)

    def _on_node(self, node: Node, *_: object) -> None:
        if node.provisioned:
            self._serving.add(node.provisioned)

    def _on_claim(self, claim: NodePoolClaim, _old: NodePoolClaim | None, new: NodePoolClaim | None) -> None:
        self._serving.add_all([claim.key] if new else [claim.key, *self._unserved])

    def _on_gpu_pool(self, pool: GpuPool, old: GpuPool | None, new: GpuPool | None) -> None:
        if not (old and new) or old.spec != pool.spec:
            self._serving.add_all(self._snapshot.pods_of_pool)

    async def _name(self, pod_uid: str) -> float | None:
        pod = self._snapshot.pods.get(pod_uid)
        if pod is None or pod.pool or not pod.awaits_node:
            return None
        tenancy = why_other_gate(pod) or await self._tenancy(pod)
        if isinstance(tenancy, Verdict):
            await self._cluster.pods.show(pod, tenancy)
            return _REREAD_SECONDS
        await self._cluster.pods.mark(pod, {names.POOL: tenancy.pool})
        return None

    async def _tenancy(self, pod: Pod) -> Tenancy | Verdict:
        lineage = await self._owners.of(pod)
        if lineage.orphaned:
            return Verdict(Reason.POOL_NOT_ALLOWED, "No pool is made for the pod, for its owner is being deleted")
        try:
            return tenancy_of(pod, lineage.links, lineage.owners, lineage.pod_group, self._installation)
        except Invalid as error:
            return Verdict(Reason.POOL_NOT_ALLOWED, f"No pool can be made for the pod: {error}")

    async def _serve(self, name: str) -> float | None:
        self._unserved.discard(name)
        if not (waiting := self._waiting(name)):
            return None
        largest = max(waiting, key=lambda pod: (pod.gated, pod.demand.gpus, pod.created, pod.version))
        tenancy = await self._tenancy(largest)
        order = tenancy if isinstance(tenancy, Verdict) else order_for(largest, tenancy, self._snapshot.pools)
        if isinstance(order, Verdict):
            refusal: Verdict | None = order
        else:
            async with self._cluster.claims.counting:
                if released := self._why_no_pool_is_needed(largest, order):
                    await self._answer(name, released)
                    return None
                refusal = await self._claim(name, order)
        if refusal:
            self._unserved.add(name)
        await self._answer(name, refusal)
        return _REREAD_SECONDS

    def _why_no_pool_is_needed(self, pod: Pod, order: Order) -> Verdict | None:
        snapshot = self._snapshot
        if snapshot.claims.get(pod.pool) or any(other.steered for other in snapshot.pods_of_pool[pod.pool]):
            return None
        if order.spec.provider == "None" and not order.provision.paused:
            return Verdict(Reason.ADMITTED, f"GpuPool {order.pool.key} leaves it to the cluster's autoscaler")
        others = (other for name in snapshot.pods_of_pool for other in snapshot.pods_of_pool[name])
        released = [other for other in others if not (other.gated or other.steered or other.finished)]
        if standing_nodes_suffice(pod, order, snapshot.nodes, snapshot.pods_on.__getitem__, released):
            return Verdict(Reason.ADMITTED, f"GpuPool {order.pool.key} has idle nodes for the pod")
        return None

    async def _claim(self, name: str, order: Order) -> Verdict | None:
        claim = self._snapshot.claims.get(name)
        if claim and (claim.spec == order.spec or claim.spec.provider != order.spec.provider):
            return None  # only the provider that made a pool can delete it
        if claim is None or order.spec.nodes > claim.spec.nodes:
            others = (other.spec for other in self._snapshot.claims if other.key != name)
            if refusal := why_not_more(order.spec, order.provision, others, self._providers):
                return refusal
        if claim:
            await self._cluster.claims.want(claim, order.spec)
        elif self._waiting(name):
            await self._cluster.claims.open(name, order.spec)
        return None

    async def _answer(self, name: str, verdict: Verdict | None) -> None:
        in_use = any(pod.node and not pod.finished for pod in self._snapshot.pods_of_pool[name])
        for pod in [pod for pod in self._waiting(name) if pod.gated]:
            claim, nodes = self._snapshot.claims.get(name), self._snapshot.nodes_of_pool[name]
            own = verdict_for(pod, claim, nodes, in_use) if claim else None
            if claim and own and own.admits and (in_use or verdict is None):
                await self._release(await self._steer(pod, claim), own)
            elif verdict and verdict.admits:
                await self._release(pod, verdict)
            elif shown := verdict or own:
                await self._cluster.pods.show(pod, shown)

    async def _steer(self, pod: Pod, claim: NodePoolClaim) -> Pod:
        if pod.steered:
            return pod
        taints = prospect(claim.shape, claim.spec.provider).taints if claim.shape else ()
        return await self._cluster.pods.steer(pod, {names.POOL_LABELS[claim.spec.provider]: claim.key}, taints)

    async def _release(self, pod: Pod, verdict: Verdict) -> None:
        await self._cluster.pods.ungate(await self._cluster.pods.show(pod, verdict))

    def _waiting(self, name: str) -> list[Pod]:
        return [pod for pod in self._snapshot.pods_of_pool[name] if pod.awaits_pool]

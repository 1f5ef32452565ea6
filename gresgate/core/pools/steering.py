"""Whether a pod that needs an atomic pool may go to the scheduler, and to which nodes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gresgate.core.errors import Invalid
from gresgate.core.gpu_pool import GpuPool, oldest_first
from gresgate.core.node import Node
from gresgate.core.pod import Pod
from gresgate.core.pools.choices import atomic_shapes
from gresgate.core.pools.claim import ClaimSpec, NodePoolClaim, Phase
from gresgate.core.pools.naming import Tenancy
from gresgate.core.pools.provision import Provision
from gresgate.core.pools.shapes import has_drifted
from gresgate.core.reasons import Reason, Verdict


class Order(NamedTuple):
    pool: GpuPool
    provision: Provision
    spec: ClaimSpec


def order_for(pod: Pod, tenancy: Tenancy, pools: Iterable[GpuPool]) -> Order | Verdict:
    """From the oldest GpuPool that allows what the pod selects."""
    refusals = []
    for pool in oldest_first(pools):
        if provision := pool.provision_for(pod.ref.namespace, pod.demand):
            try:
                shapes = atomic_shapes(pod, tenancy.width, provision)
            except Invalid as error:
                refusals.append(f"in GpuPool {pool.key}, {error}")
                continue
            return Order(
                pool, provision, ClaimSpec(provision.provider, pool.key, pod.ref.namespace, tenancy.owner, shapes)
            )
    why = "; ".join(refusals) or f"no GpuPool creates such nodes for namespace {pod.ref.namespace} any more"
    return Verdict(Reason.POOL_NOT_ALLOWED, f"No pool can be made for the pod: {why}")


def standing_nodes_suffice(
    pod: Pod, order: Order, nodes: Iterable[Node], pods_on: Callable[[str], Iterable[Pod]], on_their_way: Sequence[Pod]
) -> bool:
    """Whether the GpuPool has adopted enough idle nodes. `on_their_way` are pods that were released to such nodes."""
    if any(other.pool == pod.pool for other in on_their_way):
        return True  # a gang stays together
    idle = [
        node
        for node in nodes
        if order.pool.selects(node) and not node.provisioned and node.ready
        if pod.rules.allow(node) and _has_devices(node, pod) and all(other.finished for other in pods_on(node.name))
    ]
    rivals = sum(not other.node and any(map(other.rules.select, idle)) for other in on_their_way)
    return len(idle) - rivals >= order.spec.shapes[0].nodes


def verdict_for(pod: Pod, claim: NodePoolClaim, nodes: Sequence[Node], in_use: bool) -> Verdict:
    """A pool that is in use takes the rest of its gang even when it has drifted, or it would never become idle."""
    status = claim.status
    usable = not claim.retiring and any(
        node.ready and pod.rules.select(node) and _has_devices(node, pod) for node in nodes
    )
    if usable and (in_use or (status.phase is Phase.READY and not has_drifted(status.hash, claim.spec.shapes))):
        return Verdict(Reason.ADMITTED, f"Pool {claim.key} is ready")
    if status.phase is Phase.READY and status.reason == Reason.POOL_READY:
        return Verdict(Reason.POOL_DRIFTED, f"Pool {claim.key} was made for other selectors than the pod's")
    return progress_of(claim)


def progress_of(claim: NodePoolClaim) -> Verdict:
    status = claim.status
    if status.reason in (Reason.POOL_FAILED, Reason.POOL_PAUSED, Reason.POOL_DRIFTED):
        retry = "; it will be tried again" if status.reason == Reason.POOL_FAILED else ""
        return Verdict(Reason(status.reason), f"Pool {claim.key}: {status.message}{retry}")
    if claim.retiring:
        return Verdict(Reason.POOL_DELETING, f"Pool {claim.key} is being deleted, and is made again once it has gone")
    return Verdict(Reason.POOL_PROVISIONING, f"Pool {claim.key} is on its way: {claim.shape}")


def _has_devices(node: Node, pod: Pod) -> bool:
    return node.tpus >= pod.demand.tpus and node.whole_gpus >= pod.demand.gpus

"""Decides for the pods of one TPU slice or GPU gang: idle nodes, or a pool of their own, and when they may go there."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata
from gresgate.core.objects.selectors import Toleration
from gresgate.core.pools.choices import atomic_shapes
from gresgate.core.pools.claim import ClaimSpec, NodePoolClaim, Phase
from gresgate.core.pools.gpu_pool import GpuPool, oldest_first
from gresgate.core.pools.limits import why_not_more
from gresgate.core.pools.progress import progress_of
from gresgate.core.pools.prospects import prospect
from gresgate.core.pools.provision import Provision
from gresgate.core.pools.shapes import PoolShape, has_drifted
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.filter import Cause
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.machines import Machines, left_to_autoscaler
from gresgate.core.scheduling.plan import Admission, NodeRequest, Plan, Steering, Wait
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.prefilter import context_of
from gresgate.core.scheduling.queue import Queue
from gresgate.core.scheduling.search import Search

_NO_DEVICES = Verdict(Reason.ADMITTED, "Its group asks for no GPU or TPU, and so needs no pool")


class WantedPool(NamedTuple):
    pool: GpuPool
    provision: Provision
    spec: ClaimSpec


def plan_dedicated_pool(
    plan: Plan, name: str, cluster: Inventory, queue: Queue, machines: Machines, policy: Policy
) -> None:
    gang = queue.dedicated[name]
    waiting = sorted((pod for pod in gang.pods.values() if pod.awaits_pool), key=lambda pod: pod.rank)
    largest = gang.pods.get(gang.described_by)
    if gang.workload is None or largest is None or not largest.awaits_pool:
        return  # its owners are being read
    live = [pod for pod in gang.pods.values() if not pod.finished]
    unplaced = [pod for pod in waiting if not (pod.key in queue.admitted or pod.key in queue.backing_off)]
    claim, workload = cluster.pool_claims.get(name), gang.workload
    if isinstance(workload, Verdict):
        wanted: WantedPool | Verdict = workload
    else:
        largest = workload.largest or largest
        wanted = wanted_pool(largest, workload, cluster, machines) if workload.width else _NO_DEVICES
        if verdict := _why_no_pool_is_needed(largest, workload, wanted, claim, cluster):
            plan.admit += (Admission(pod, verdict) for pod in unplaced if pod.gated)
            return
    if isinstance(wanted, WantedPool) and claim is None and not any(pod.steered for pod in gang.pods.values()):
        has_left = any(not pod.gated or pod.key in queue.admitted for pod in live)
        if _admit_without_a_pool(plan, unplaced, largest, wanted, has_left, cluster):
            return
    refusal = wanted if isinstance(wanted, Verdict) else _why_no_request(name, wanted, plan, cluster, policy)
    if isinstance(wanted, WantedPool) and refusal is None and _differs(claim, wanted.spec):
        plan.provision.append(NodeRequest(name, wanted.spec, claim))
        claim = replace(claim, spec=wanted.spec) if claim else NodePoolClaim(Metadata(name), wanted.spec)
    in_use = any(pod.node for pod in live)
    for pod in unplaced:
        admission = _admit_to_pool(pod, claim, in_use, cluster) if claim and (in_use or not refusal) else refusal
        if isinstance(admission, Admission):
            _admit(plan, admission, cluster)
        elif admission:
            plan.wait.append(Wait([pod], refusal or admission))


def wanted_pool(pod: Pod, workload: PoolWorkload, cluster: Inventory, machines: Machines) -> WantedPool | Verdict:
    """Returns the pool to ask for, from the oldest GpuPool that has a machine on which the pod would run."""
    if refusal := _selects_another_pool(pod):
        return refusal
    context = context_of(pod, cluster)
    if context.volume_problem:
        return Verdict(Reason.VOLUME_NOT_READY, context.volume_problem)
    if context.refusal:
        return Verdict(Reason.UNSCHEDULABLE, f"The scheduler refuses such pods: {context.refusal.message}")
    refusals = []
    for pool in oldest_first(cluster.gpu_pools.values()):
        if provision := pool.provision_for(pod.ref.namespace, pod.demand):
            capacity = partial(_pods_per_node, pod, pool, provision, cluster, machines)
            try:
                shapes = atomic_shapes(pod, workload.width, provision, capacity)
            except Invalid as error:
                refusals.append(f"in GpuPool {pool.key}, {error}")
                continue
            spec = ClaimSpec(provision.provider, pool.key, pod.ref.namespace, workload.owner, shapes)
            return WantedPool(pool, provision, spec)
    why = "; ".join(refusals) or f"no GpuPool creates such nodes for namespace {pod.ref.namespace} any more"
    return Verdict(Reason.POOL_NOT_ALLOWED, f"No pool can be made for the pod: {why}")


def _why_no_pool_is_needed(
    pod: Pod, workload: PoolWorkload, wanted: WantedPool | Verdict, claim: NodePoolClaim | None, cluster: Inventory
) -> Verdict | None:
    """Returns why the pods are left to kube-scheduler and the nodes that are there, if they are."""
    if not workload.width:
        return _NO_DEVICES
    if claim or not workload.is_last_resort:
        return None
    if isinstance(wanted, Verdict):
        return wanted._replace(reason=Reason.ADMITTED)
    not_ours = [name for name, node in cluster.nodes.items() if not node.node.provisioned]
    return Verdict(Reason.ADMITTED, "A node has room for the pod") if Search(pod, cluster).best(not_ours) else None


def _selects_another_pool(pod: Pod) -> Verdict | None:
    """Refuses a follower whose selector is not from its own leader. The webhook leaves a follower's selector alone."""
    for key, pool in pod.rules.selector:
        if key in names.POOL_LABELS.values() and pool != pod.pool:
            return Verdict(Reason.POOL_NOT_ALLOWED, f"The pod selects pool {pool}, which is another workload's")
    return None


def _pods_per_node(
    pod: Pod, pool: GpuPool, provision: Provision, cluster: Inventory, machines: Machines, shape: PoolShape
) -> int:
    """Fills a template with copies of the pod. Raises Invalid if it takes none.

    The template stands alone, so the answer does not move with the rest of the cluster. It has no taints, since the
    pod will be made to tolerate them, and a spread over the nodes of one pool can always be met.
    """
    node, record = machines.template(pod.pool, pool, provision.provider, shape)
    own_pool = {key: value for key, value in pod.rules.selector if key in names.POOL_LABELS.values()}
    alone = Inventory()
    alone.storage = cluster.storage
    alone.update_node(node.name, replace(node, taints=(), labels=node.labels | own_pool), record)
    for copies in range(shape.per_node):
        copy = replace(pod, ref=replace(pod.ref, uid=str(copies)), constraints=replace(pod.constraints, spread=()))
        search = Search(copy, alone)
        if placement := search.fit(node.name):
            alone.assume(copy, placement)
        elif copies:
            return copies
        elif obstacle := search.closest:
            raise Invalid(obstacle.why.removeprefix("it "))
    return shape.per_node


def _admit_without_a_pool(
    plan: Plan, unplaced: Sequence[Pod], largest: Pod, wanted: WantedPool, has_left: bool, cluster: Inventory
) -> bool:
    """Admits the pods to an autoscaler or to adopted nodes, if they can go there. A gang stays together."""
    if verdict := left_to_autoscaler(wanted.pool):
        plan.admit += (Admission(pod, verdict) for pod in unplaced if pod.gated)
        return True
    adopted = list(_adopted_nodes(wanted.pool, cluster))
    idle = [fit.node for fit in Search(largest, cluster).fits([name for name in adopted if _is_idle(name, cluster)])]
    if not has_left and len(idle) < wanted.spec.shapes[0].nodes:
        return False
    verdict = Verdict(Reason.ADMITTED, f"GpuPool {wanted.pool.key} has idle nodes for the pod")
    for pod in unplaced:
        _admit(plan, Admission(pod, verdict, Search(pod, cluster).best(adopted if has_left else idle)), cluster)
    return True


def _adopted_nodes(pool: GpuPool, cluster: Inventory) -> Iterator[str]:
    nodes = cluster.nodes.values() if pool.spec.node_selector else ()
    cluster.nodes_checked += len(nodes) // 10
    return (node.name for node in nodes if pool.selects(node.node) and not node.node.provisioned)


def _is_idle(name: str, cluster: Inventory) -> bool:
    requested = cluster.nodes[name].requested
    return not (requested.gpus or requested.tpus)


def _why_no_request(name: str, wanted: WantedPool, plan: Plan, cluster: Inventory, policy: Policy) -> Verdict | None:
    claim = cluster.pool_claims.get(name)
    if not _differs(claim, wanted.spec) or (claim and wanted.spec.nodes <= claim.spec.nodes):
        return None
    specs = {key: other.spec for key, other in cluster.pool_claims.items()} | {r.name: r.spec for r in plan.provision}
    others = (spec for key, spec in specs.items() if key != name)
    return why_not_more(wanted.spec, wanted.provision, others, policy.providers)


def _differs(claim: NodePoolClaim | None, spec: ClaimSpec) -> bool:
    """Says whether the NodePoolClaim must be written. It keeps its provider, which alone can delete its pool."""
    return claim is None or (claim.spec != spec and claim.spec.provider == spec.provider)


def _admit_to_pool(pod: Pod, claim: NodePoolClaim, in_use: bool, cluster: Inventory) -> Admission | Verdict:
    """Admits the pod to its own pool, or says why not.

    A pool that is in use takes the rest of its gang even when it has drifted, or it would never become idle.
    """
    if refusal := _selects_another_pool(pod):
        return refusal
    status, nodes = claim.status, cluster.nodes_of_pool.get(claim.key, set())
    taints = prospect(claim.shape, claim.spec.provider).taints if claim.shape else ()
    steering = Steering({names.POOL_LABELS[claim.spec.provider]: claim.key}, taints)
    search = Search(_steered(pod, steering), cluster)
    placement = search.best(nodes)
    closest = None if placement else search.closest
    is_usable = not claim.retiring and (placement or (closest and closest.cause is Cause.FULL))
    is_current = status.phase is Phase.READY and not has_drifted(status.hash, claim.spec.shapes)
    if is_usable and (in_use or is_current):
        return Admission(pod, Verdict(Reason.ADMITTED, f"Pool {claim.key} is ready"), placement, steering)
    if is_current and closest:
        return Verdict(Reason.NO_NODE_FITS, f"Node {closest.node} of its pool cannot take the pod: {closest.why}")
    if status.phase is Phase.READY and status.reason == Reason.POOL_READY:
        return Verdict(Reason.POOL_DRIFTED, f"Pool {claim.key} was made for other selectors than the pod's")
    return progress_of(claim)


def _steered(pod: Pod, steering: Steering) -> Pod:
    selector = tuple(sorted({**dict(pod.rules.selector), **steering.selector}.items()))
    tolerations = (*pod.rules.tolerations, *(Toleration(t.key, "Exists", effect=t.effect) for t in steering.tolerated))
    is_done = steering.is_done_for(pod)
    return pod if is_done else replace(pod, rules=replace(pod.rules, selector=selector, tolerations=tolerations))


def _admit(plan: Plan, admission: Admission, cluster: Inventory) -> None:
    """Adds the admission to the plan. A pod that has left the gate already needs one only to be assumed."""
    if admission.placement:
        cluster.assume(admission.pod, admission.placement)
    if admission.placement or admission.pod.gated:
        plan.admit.append(admission)

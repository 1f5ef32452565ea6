"""Decides how many shared nodes the blocked slice pods need, by placing them on templates of nodes to come."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import OwnerReference
from gresgate.core.pools.choices import shared_shapes, why_not_carvable
from gresgate.core.pools.claim import ClaimSpec, NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool, oldest_first
from gresgate.core.pools.limits import why_not_more
from gresgate.core.pools.progress import progress_of
from gresgate.core.pools.provision import ProviderName, Provision
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.pools.workloads import pool_name
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.filter import has_a_usable_gpu
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.machines import Machines, is_template, left_to_autoscaler
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.plan import NodeRequest, SharedNodes, Wait
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.queue import LikePods
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.turns import Turns, weighted_share


def plan_shared_nodes(
    blocked: Sequence[Wait], cluster: Inventory, machines: Machines, policy: Policy, last: SharedNodes
) -> SharedNodes:
    """Returns the nodes that the blocked pods need. None is bought for a missing volume or an unknown cause."""
    if not (pools := oldest_first(pool for pool in cluster.gpu_pools.values() if pool.spec.provision)):
        return SharedNodes(awaited=frozenset())
    claims = [claim for _, claim in sorted(cluster.pool_claims.items()) if claim.shared]
    curable = [
        (wait.like, wait.pods, wait.no_fit.context)
        for wait in blocked
        if wait.like and wait.no_fit and not (wait.no_fit.context.volume_problem or wait.no_fit.context.refusal)
    ]
    coming = [claim for claim in claims if _is_on_its_way(claim, cluster)]
    pods = [(like, like.version, len(pods), context) for like, pods, context in curable]
    admitted_to = _claims_with_admitted_pods(claims, cluster)
    inputs = pods, pools, dict(cluster.pool_claims), coming, admitted_to, machines.learned
    if inputs == last.inputs:
        return last
    sizing = _Sizing(cluster, machines, policy, pools)
    with cluster.trial():
        for claim in coming if curable else ():
            sizing.expect(claim)
        turns = Turns(((like, pods) for like, pods, _ in curable), weighted_share(cluster, policy.weights), {})
        for like, pod in turns:
            if sizing.serve(like, pod):
                turns.served()
    requests = [NodeRequest(name, spec) for name, spec in sizing.new.items()]
    requests += (request for claim in claims for request in _following_its_gpu_pool(claim, cluster))
    return SharedNodes(inputs, requests, admitted_to | sizing.awaited, sizing.verdicts)


class _Sizing:
    def __init__(self, cluster: Inventory, machines: Machines, policy: Policy, pools: Sequence[GpuPool]) -> None:
        self._cluster = cluster
        self._machines = machines
        self._policy = policy
        self._pools = pools
        self._coming: list[tuple[str, str, Verdict]] = []  # a claim, its template, and what its pods are told
        self._full_for: Counter[LikePods] = Counter()  # how many of those have refused such a pod
        self.new: dict[str, ClaimSpec] = {}
        self.awaited: set[str] = set()
        self.verdicts: dict[LikePods, Verdict] = {}

    def expect(self, claim: NodePoolClaim) -> None:
        if claim.shape and (pool := self._cluster.gpu_pools.get(claim.spec.gpu_pool)):
            is_troubled = (progress := progress_of(claim)).reason is not Reason.POOL_PROVISIONING
            template = self._add_template(claim.key, pool, claim.spec.provider, claim.shape)
            self._coming.append((claim.key, template, progress if is_troubled else _on_their_way(pool)))

    def serve(self, like: LikePods, pod: Pod) -> bool:
        """Finds the pod a node to come, or asks for one more. Returns whether it has one."""
        if self._take_a_coming_node(like, pod):
            return True
        if refusal := self._ask_for_a_node(pod):
            self.verdicts.setdefault(like, refusal)
        return self._take_a_coming_node(like, pod)

    def _take_a_coming_node(self, like: LikePods, pod: Pod) -> bool:
        search = Search(pod, self._cluster)
        for name, template, verdict in self._coming[self._full_for[like] :]:
            if not _why_unsuitable(search, template):
                if placement := search.fit(template):
                    self._cluster.assume(pod, placement)
                self.awaited.add(name)
                self.verdicts.setdefault(like, verdict)
                return True
            self._full_for[like] += 1
        return False

    def _ask_for_a_node(self, pod: Pod) -> Verdict | None:
        """Adds a claim and its template, from the oldest GpuPool that can. Otherwise returns why none does."""
        refusal = None
        for pool in self._pools:
            if (provision := pool.provision_for(pod.ref.namespace, pod.demand)) is None:
                continue
            name = next(self._free_names(pool))
            whys = [
                (shape, self._why_not_shape(pod, name, pool, provision, shape)) for shape in shared_shapes(provision)
            ]
            if not (shapes := tuple(shape for shape, why in whys if not why)):
                causes = "; ".join(dict.fromkeys(f"{shape.machine_type}: {why}" for shape, why in whys))
                refusal = refusal or Verdict(
                    Reason.POOL_NOT_ALLOWED, f"No machine of GpuPool {pool.key} suits the pod ({causes})"
                )
                continue
            if verdict := left_to_autoscaler(pool):
                return verdict
            owner = OwnerReference(f"{names.GROUP}/{names.VERSION}", "GpuPool", pool.key, pool.metadata.uid)
            spec = ClaimSpec(provision.provider, pool.key, pod.ref.namespace, owner, shapes)
            others = [*(claim.spec for claim in self._cluster.pool_claims.values()), *self.new.values()]
            if (refusal := why_not_more(spec, provision, others, self._policy.providers)) is None:
                self.new[name] = spec
                template = self._add_template(name, pool, provision.provider, shapes[0])
                self._coming.append((name, template, _on_their_way(pool)))
                return None
        return refusal

    def _why_not_shape(self, pod: Pod, name: str, pool: GpuPool, provision: Provision, shape: PoolShape) -> str:
        """Says why such a node would not take the pod. An empty one that exists counts before the template."""
        if why := why_not_carvable(shape, provision.provider):
            return why
        search = Search(pod, self._cluster)
        for node in self._empty_nodes(pool, shape):
            if (obstacle := search.obstacle(node.name)) and obstacle.is_lasting and not node.closed:
                return obstacle.why
        with self._cluster.trial():
            template = self._add_template(name, pool, provision.provider, shape)
            return _why_unsuitable(Search(pod, self._cluster), template)

    def _empty_nodes(self, pool: GpuPool, shape: PoolShape) -> Iterator[NodeInfo]:
        for name, claim in sorted(self._cluster.pool_claims.items()):
            if claim.spec.gpu_pool == pool.key and claim.status.launched == shape:
                nodes = _nodes_of(name, self._cluster)
                yield from (node for node in nodes if not any(other.ours for other in node.pods.values()))

    def _add_template(self, name: str, pool: GpuPool, provider: ProviderName, shape: PoolShape) -> str:
        node, record = self._machines.template(name, pool, provider, shape)
        self._cluster.add_template(node, record)
        return node.name

    def _free_names(self, pool: GpuPool) -> Iterator[str]:
        """Yields unused names in a fixed order, so that two leaders that see the same need choose the same."""
        candidates = (pool_name(self._policy.installation, pool.key, pool.metadata.uid, str(n)) for n in count())
        return (name for name in candidates if name not in self._cluster.pool_claims and name not in self.new)


def _why_unsuitable(search: Search, template: str) -> str:
    """Says why the template does not take the pod. While its geometry is unknown, it takes all that might fit."""
    obstacle = search.obstacle(template)
    return obstacle.why if obstacle and obstacle.rule is not has_a_usable_gpu else ""


def _claims_with_admitted_pods(claims: Sequence[NodePoolClaim], cluster: Inventory) -> frozenset[str]:
    """Returns those on whose nodes a pod is assumed. If such a node went as idle, the pod would ask for another."""
    nodes = {placement.node for placement in cluster.assumed.values()}
    return frozenset(claim.key for claim in claims if not nodes.isdisjoint(cluster.nodes_of_pool.get(claim.key, ())))


def _is_on_its_way(claim: NodePoolClaim, cluster: Inventory) -> bool:
    """Says whether its node is yet to come, which holds exactly until pods can be admitted to it."""
    return claim.status.replacing or not (claim.retiring or any(map(_has_arrived, _nodes_of(claim.key, cluster))))


def _has_arrived(node: NodeInfo) -> bool:
    is_starting = not node.node.cordoned and any(taint.passing for taint in node.node.taints)
    # A bind that failed leaves a slice, which the agent is about to destroy. That is no reason to buy another node.
    is_clearing = any(piece.pod_uid and not (piece.prepared or piece.problem) for piece in node.record.status.slices)
    return bool(node.owners) or not (node.closed or node.record.spec.in_slurm is None or is_starting or is_clearing)


def _nodes_of(claim: str, cluster: Inventory) -> Iterator[NodeInfo]:
    return (cluster.nodes[name] for name in cluster.nodes_of_pool.get(claim, ()) if not is_template(name))


def _following_its_gpu_pool(claim: NodePoolClaim, cluster: Inventory) -> Iterator[NodeRequest]:
    """Yields a change to the claim if its GpuPool no longer offers the shapes that it names."""
    pool = cluster.gpu_pools.get(claim.spec.gpu_pool)
    provision = pool.spec.provision if pool else None
    offered = shared_shapes(provision) if provision and provision.provider == claim.spec.provider else ()
    if offered and not all(shape in offered for shape in claim.spec.shapes):
        machines = {shape.machine for shape in claim.spec.shapes}
        shapes = tuple(shape for shape in offered if shape.machine in machines) or offered
        yield NodeRequest(claim.key, replace(claim.spec, shapes=shapes), claim)


def _on_their_way(pool: GpuPool) -> Verdict:
    return Verdict(Reason.POOL_PROVISIONING, f"Nodes of GpuPool {pool.key} are on their way")

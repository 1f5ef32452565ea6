"""Works out, once for a pod, what the filter needs to know beyond the node that it looks at."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.objects.constraints import Spread
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.volumes import Storage, Volume
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.refusal import Refusal
from gresgate.core.scheduling.topology import SpreadQuery, Topology

Domains = dict[str, set[str]]  # the values of each topology key


class Cap(NamedTuple):
    """What a GpuPool allows a namespace, and how much of that is left, in GPUs."""

    gpus: float
    left: float


class Context(NamedTuple):
    """What concerns one pod in the cluster. While it stays equal, a node's verdict changes only with that node."""

    volume_problem: str
    volumes: list[Volume]
    pools_of_others: list[str]  # GpuPools that create no nodes for the pod's namespace
    repelled_from: Domains
    crowded: Domains
    refusal: Refusal | None
    caps: dict[str, Cap]  # by GpuPool, where the pod may go over


def context_of(pod: Pod, cluster: Inventory) -> Context:
    namespace, topology, pools = pod.ref.namespace, cluster.topology, cluster.gpu_pools.values()
    volume_problem, volumes = _volumes_of(pod, cluster.storage) if pod.constraints.volumes else ("", [])
    may_be_repelled = pod.constraints.anti_affinity or topology.anti_affinity
    spread = pod.constraints.spread
    return Context(
        volume_problem=volume_problem,
        volumes=volumes,
        pools_of_others=[p.key for p in pools if p.spec.provision and namespace not in p.spec.provision.namespaces],
        repelled_from=_by_key(_repelled_from(pod, topology)) if may_be_repelled else {},
        crowded=_by_key(pair for each in spread for pair in _crowded(pod, each, topology)) if spread else {},
        refusal=cluster.refusals.get(pod.signature) if cluster.refusals else None,
        caps=dict(_near_caps(pod, cluster)) if pod.claim and not pod.needs_job else {},
    )


def can_preempt(pod: Pod, other: Pod) -> bool:
    """Says whether kube-scheduler could preempt the other pod for this one. The extender vetoes that for ours."""
    return not other.ours and other.priority < pod.priority


def _near_caps(pod: Pod, cluster: Inventory) -> Iterator[tuple[str, Cap]]:
    """Leaves out the caps that are far off, for the context would change with every pod of the namespace."""
    for name, pool in cluster.gpu_pools.items():
        if (gpus := pool.cap_for(pod.ref.namespace)) is not None:
            left = gpus - cluster.shares.of(pod.ref.namespace, name) + _own_share(pod, name, cluster)
            if left < len(pod.devices):
                yield name, Cap(gpus, left)


def _own_share(pod: Pod, pool: str, cluster: Inventory) -> float:
    """Returns what the pod holds in the pool already, by an assumption or from a bind that failed."""
    assumed = cluster.assumed.get(pod.key)
    nodes = (cluster.nodes.get(name or "") for name in {cluster.allotted_on.get(pod.key), assumed and assumed.node})
    return sum(node.share_for(pod) for node in nodes if node and node.record.spec.pool == pool)


def _volumes_of(pod: Pod, storage: Storage) -> tuple[str, list[Volume]]:
    """Returns why a volume is not ready, if one is not, and the volumes that only some nodes can mount."""
    problems = (storage.why_unusable(pod.ref.namespace, name) for name in pod.constraints.volumes)
    volumes = (storage.volume_of(pod.ref.namespace, name) for name in pod.constraints.volumes)
    return next(filter(None, problems), ""), [volume for volume in volumes if volume and volume.node_affinity]


def _repelled_from(pod: Pod, topology: Topology) -> Iterator[tuple[str, str]]:
    """Yields the domains that anti-affinity closes: by the pod's own terms, and by those of the pods there."""
    own = [(term, topology.pods_selected[term.pods]) for term in pod.constraints.anti_affinity]
    theirs = [(term, topology.anti_affinity[term]) for term in topology.terms_against(pod)]
    for term, others in own + theirs:
        is_per_node = term.topology_key == names.HOSTNAME  # kube-scheduler preempts only on the node that it takes
        staying = (placed for placed in others.values() if not (is_per_node and can_preempt(pod, placed.pod)))
        for name in {placed.node for placed in staying if placed.pod.key != pod.key}:
            if (domain := topology.domain_of(name, term.topology_key)) is not None:
                yield term.topology_key, domain


def _crowded(pod: Pod, spread: Spread, topology: Topology) -> Iterator[tuple[str, str]]:
    """Yields the domains in which the pod would exceed maxSkew."""
    key, all_keys = spread.topology_key, tuple(each.topology_key for each in pod.constraints.spread)
    nodes = topology.nodes_counted[query := SpreadQuery(spread, all_keys, pod.rules)]
    counts = Counter(
        nodes[placed.node].labels[key]
        for placed in topology.pods_selected[spread.pods].values()
        if placed.node in nodes and placed.pod.kill_time is None and placed.pod.key != pod.key
    )
    is_one_empty = len(counts) < max(topology.count_domains(query), spread.min_domains)
    least = 0 if is_one_empty else min(counts.values(), default=0)
    itself = spread.pods.selects(pod.ref.namespace, pod.labels)
    return ((key, domain) for domain, count in counts.items() if count + itself - least > spread.max_skew)


def _by_key(pairs: Iterator[tuple[str, str]]) -> Domains:
    domains: Domains = {}
    for key, domain in pairs:
        domains.setdefault(key, set()).add(domain)
    return domains

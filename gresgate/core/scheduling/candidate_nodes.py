"""Chooses which of Slurm's nodes a job may run on.

A job lists the nodes to exclude, never the ones to use: Slurm fails a running job when a node that it listed and
did not use is deleted.
"""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from gresgate.core.objects.pod import Followers, JobMembership, Pod
from gresgate.core.objects.profiles import profile_of_gres_type
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.filter import Cause, Obstacle, has_free_slices
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.search import Search
from gresgate.core.slurm.nodes import NodeMap, SlurmNode


class CandidateNodes(NamedTuple):
    possible: frozenset[str]  # could take the pods once Slurm has room there
    preferred: frozenset[str]  # could take them as soon as Slurm has; all the possible ones if those are too few
    external: bool
    closest: Obstacle | None  # of the nodes that are not possible
    lending: frozenset[str] = frozenset()  # the possible ones on which room can be borrowed
    tightest: frozenset[str] = frozenset()  # the preferred ones, but for those whose room is on an idle loan
    no_domain_for: Followers | None = None

    def why_too_few(self, wanted: int) -> Verdict:
        if followers := self.no_domain_for:
            message = (
                f"No {followers.topology_key} has {followers.nodes} Slurm node(s) for the pods that follow this one"
            )
            return Verdict(Reason.NO_SLURM_NODE, message)
        if self.closest and self.closest.rule.reason is Reason.VOLUME_NOT_READY:
            return Verdict(Reason.VOLUME_NOT_READY, self.closest.why)
        subject = "No Slurm node" if wanted == 1 else f"Fewer than {wanted} Slurm nodes"
        example = f". Node {self.closest.node} cannot: {self.closest.why}" if self.closest else ""
        return Verdict(Reason.NO_SLURM_NODE, f"{subject} can take the pod{example}")


def candidates_for(
    pods: Sequence[Pod], job: JobMembership, nodes: NodeMap, cluster: Inventory, now: float
) -> CandidateNodes:
    """Runs the filter on each of Slurm's nodes, for a job of these pods."""
    searches = [(pod, Search(pod, cluster)) for pod in {pod.signature: pod for pod in pods}.values()]
    node_count, untyped_gpus = job.seats, job.shape.has_untyped_gpus
    may_lead_from = _in_large_domains(job.followers, nodes) if job.followers else nodes.nodes.keys()
    lasting: list[Obstacle] = []
    possible, later = set(), {name for pod in pods if now < pod.setback.avoid_until for name in pod.setback.avoid}
    for name, node in nodes.nodes.items():
        # An untyped gpu:1 would be given a static slice where there are any.
        if name in may_lead_from and not (untyped_gpus and _has_static_slices(nodes.slurm_nodes[name])):
            obstacles = [(pod, obstacle) for pod, search in searches if (obstacle := search.obstacle(node.name))]
            lasting += (ruled_out := [obstacle for _, obstacle in obstacles if obstacle.is_lasting])
            if not ruled_out:
                possible.add(name)
            if any(_is_unknown_to_slurm(pod, obstacle) for pod, obstacle in obstacles):
                later.add(name)
    # A job is either a batch job or an external one, and a batch job is the safer kind.
    with_slurmd = {name for name in possible if not nodes.slurm_nodes[name].external}
    external = len(with_slurmd) < node_count
    usable = frozenset(possible - with_slurmd if external else with_slurmd)
    preferred = usable - later if len(usable - later) >= node_count else usable
    pod, search = searches[0]
    lending = frozenset(name for name in usable if pod.needs_slices and nodes.nodes[name].name in cluster.lenders)
    idle = {name for name in lending if (fit := search.fit(nodes.nodes[name].name)) and _is_on_empty_gpus(fit, cluster)}
    tightest = preferred - idle if len(preferred - idle) >= node_count else preferred
    closest = min(lasting, key=attrgetter("distance"), default=None)
    no_domain = job.followers if job.followers and not may_lead_from else None
    return CandidateNodes(usable, preferred, external, closest, lending, tightest, no_domain)


def _in_large_domains(followers: Followers, nodes: NodeMap) -> set[str]:
    """Returns the nodes from which a leader's followers could get their job: without sharing its node, if possible."""
    domains = {name: node.labels.get(followers.topology_key) for name, node in nodes.nodes.items()}
    sizes = Counter(domain for domain in domains.values() if domain is not None)
    needed = followers.nodes + any(size > followers.nodes for size in sizes.values())
    return {name for name, domain in domains.items() if domain is not None and sizes[domain] >= needed}


def may_clash(pod: Pod, other: Pod) -> bool:
    """Says whether the node of one pod limits the other's. Slurm cannot be told, so their jobs go one at a time."""
    shares_a_port = not set(pod.constraints.host_ports).isdisjoint(other.constraints.host_ports)
    pairs = (pod, other), (other, pod)
    return shares_a_port or any(a.constraints.refer_to(b.ref.namespace, b.labels) for a, b in pairs)


def _is_unknown_to_slurm(pod: Pod, obstacle: Obstacle) -> bool:
    """Says whether Slurm could grant the node in spite of the obstacle.

    Slurm counts GPUs, CPUs and memory itself, and may preempt for them. Of carved slices it knows only the sum.
    """
    return obstacle.cause is Cause.UNAVAILABLE or (bool(pod.claim) and obstacle.rule is has_free_slices)


def _is_on_empty_gpus(fit: Placement, cluster: Inventory) -> bool:
    return not any(cluster.nodes[fit.node].gpus[place.gpu].slots_used for place in fit.places)


def _has_static_slices(node: SlurmNode) -> bool:
    return any(gres.name == "gpu" and profile_of_gres_type(gres.type) for gres in node.gres)

"""Chooses the pods of lower priority whose eviction lets a slice pod start, outside Slurm.

The cheapest set has the lowest top priority, then the fewest pods, then the least work lost.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Set

from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.plan import Reservations
from gresgate.core.scheduling.room import victims_on, would_start
from gresgate.core.scheduling.victims import Allowance, Cost, Victims, VictimSearch, work_lost

NODES_AT_ONCE = 64  # as in kube-scheduler, a large cluster gets the cheapest set on a sample of its nodes
_SETS_TRIED = 64  # a set makes a place for the slices, and fails only if the node also lacks CPU or memory


def preempting_pools(cluster: Inventory) -> frozenset[str]:
    return frozenset(name for name, pool in cluster.gpu_pools.items() if pool.spec.preemption == "LowerPriority")


def can_have_room_made(pod: Pod) -> bool:
    """Says whether the filter alone decides if the pod starts. Otherwise an eviction might be in vain."""
    return pod.needs_slices and not (pod.needs_job or pod.constraints.others)


def nodes_to_try(pod: Pod, cluster: Inventory, among: Set[str]) -> Iterator[str]:
    """Yields each of these nodes on which the pod may preempt, the most promising first."""
    pools = preempting_pools(cluster) if pod.may_preempt else ()
    names = cluster.occupants.nodes_with_lower_than(pod.priority, among) if pools else ()
    return (name for name in names if name in cluster.nodes and cluster.nodes[name].record.spec.pool in pools)


def cheapest_victims(
    pod: Pod, names: Iterable[str], cluster: Inventory, allowance: Allowance, draining: Reservations, now: float
) -> Victims | None:
    pools = preempting_pools(cluster)

    def may_evict(other: Pod) -> bool:
        is_allowed = cluster.nodes[other.node].record.spec.pool in pools
        return is_allowed and other.priority < pod.priority and not other.needs_job

    def cost_of(pods: Collection[Pod]) -> Cost:
        return max((other.priority for other in pods), default=-math.inf), len(pods), work_lost(pods, cluster, now)

    sets = victims_on(names, VictimSearch(pod, cluster, allowance, may_evict, cost_of, now), draining)
    return next((victims for victims in sets[:_SETS_TRIED] if would_start(pod, victims, cluster, now)), None)

"""Which one node a pod should get, of those that the scheduler offers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from gresgate.core import names
from gresgate.core.inventory import Inventory, Placement
from gresgate.core.node import Node
from gresgate.core.pod import Pod


class Unfit(Exception):
    """The pod cannot go there now. The message reaches the pod's events."""


def choose(
    pod: Pod,
    offered: Collection[str],
    inventory: Inventory,
    node_named: Callable[[str], Node | None],
    pods_on: Callable[[str], Iterable[Pod]],
) -> Placement:
    if not pod.ours:
        raise Unfit(f"the pod was not admitted; label its namespace {names.MANAGED}=true and create it again")
    if pod.needs_pool:
        return Placement("", ())
    if pod.needs_job:
        if not pod.granted_node:
            raise Unfit("the pod's Slurm job is not running")
        if pod.granted_node not in offered:
            raise Unfit(f"the pod's Slurm job runs on {pod.granted_node}")
        offered = [pod.granted_node]
        _check_seat(pod, node_named(pod.granted_node), pods_on(pod.granted_node))
    if not pod.claim:
        return Placement(pod.granted_node, ())
    if placement := inventory.best(pod, offered):
        return placement
    raise Unfit(f"no room for {pod.demand.spell_slices()}")


def _check_seat(pod: Pod, node: Node | None, neighbours: Iterable[Pod]) -> None:
    if node is None:
        raise Unfit(f"node {pod.granted_node} is unknown")
    live = [other for other in neighbours if not other.finished and other.key != pod.key]
    if any(other.job_in_use == pod.job and other.ticket == pod.ticket for other in live):
        raise Unfit(f"another pod has this seat in Slurm job {pod.job}")
    # Our scheduler ignores these resource names, and the kubelet fails a pod whose static slice is still in use.
    used = Counter(profile for user in (pod, *live) if not user.claim for profile in user.demand.profiles)
    for profile in () if pod.claim else pod.demand.profiles:
        if used[profile] > node.allocatable.get(names.MIG_PREFIX + profile, 0):
            raise Unfit(f"every {profile} slice on {node.name} is in use")

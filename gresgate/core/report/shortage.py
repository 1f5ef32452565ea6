"""Tells `explain` what is free on the nodes that a pod may use, and why that is not enough."""

from collections import Counter

from gresgate.core.mig.geometry import Layout, offered
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.totals import free_slices
from gresgate.core.scheduling.filter import Cause, Obstacle, has_free_slices
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.search import Search


def shortage(pod: Pod, cluster: Inventory) -> tuple[dict[str, int], str]:
    search = Search(pod, cluster)
    obstacles = {name: search.obstacle(name) for name in cluster.nodes if pod.granted_node in ("", name)}
    usable = [cluster.nodes[name] for name, obstacle in obstacles.items() if _is_at_most_full(obstacle)]
    layouts = Counter(layout for node in usable for layout in _gpus_for(pod, node))
    free = {profile: count for profile, count in free_slices(layouts).items() if count}
    if (closest := search.closest) is None or not layouts or None in obstacles.values():
        return free, ""
    if closest.rule is not has_free_slices:
        return free, f"Node {closest.node} has a place for it, but {closest.why}"
    for name in pod.demand.profiles:
        profiles = [(layout, profile) for layout in layouts if (profile := offered(layout.model, name))]
        if profiles and not any(layout.options(name) for layout, _ in profiles):
            emptiest, profile = max(profiles, key=lambda pair: free_slots(pair[0]))
            starts = " or ".join(map(str, profile.starts))
            needs = f"{name} needs {profile.size} slot(s) in a row, starting at slot {starts}"
            return free, f"{needs}; the emptiest GPU has {free_slots(emptiest)} free"
    return free, "Each slice fits somewhere, but not all on one node" if len(pod.demand.slices) > 1 else ""


def most_free_gpus(pod: Pod, cluster: Inventory) -> int:
    """Counts the free whole GPUs of the node that has most, since a pod takes all of its own from one node."""
    search = Search(pod, cluster)
    usable = (node for node in cluster.nodes.values() if node.whole and _is_at_most_full(search.obstacle(node.name)))
    return max((len(node.free_whole) for node in usable), default=0)


def free_slots(layout: Layout) -> int:
    return layout.model.slots - layout.slots_used


def fragmentation(layouts: Counter[Layout]) -> float:
    """Returns the share of free slots that lie on GPUs in partial use, which the largest profile cannot have."""
    free = sum(free_slots(layout) * gpus for layout, gpus in layouts.items())
    return sum(free_slots(layout) * gpus for layout, gpus in layouts.items() if layout.slots_used) / free if free else 0


def _is_at_most_full(obstacle: Obstacle | None) -> bool:
    return obstacle is None or obstacle.cause is Cause.FULL


def _gpus_for(pod: Pod, node: NodeInfo) -> list[Layout]:
    barred = {*node.barred_gpus(pod), *node.reserved_against(pod)}
    return [layout for uuid, layout in node.gpus.items() if uuid not in barred]

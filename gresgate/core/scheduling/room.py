"""Tries out evictions on the inventory: would the pod start, and on which GPUs may room be made at all?"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from gresgate.core.mig.packing import pack
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.filter import Cause
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.plan import Reservations
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.victims import OVERDUE_SECONDS, Victims, VictimSearch, leaving

_EFFORT_OF_A_NODE = 45  # in checks of a node by the filter


def take_room(pod: Pod, victims: Victims, cluster: Inventory, now: float) -> bool:
    """Takes the victims off and assumes the pod in their place, until the trial ends. Says whether it would start."""
    gone: defaultdict[str, set[str]] = defaultdict(set)
    gone[victims.node] = leaving(cluster.nodes[victims.node], now) | {pod.key}
    for victim in victims.pods:
        if victim.node in cluster.nodes:
            gone[victim.node].add(victim.key)
    for name, pod_uids in gone.items():
        cluster.take_off(name, pod_uids)
    admitted = replace(pod, gates=(), shown=None)  # for others' reservations were left out when the victims were chosen
    gpus = cluster.nodes[victims.node].gpus
    packing = pack({uuid: gpus[uuid] for uuid in victims.gpus if uuid in gpus}, pod.demand.profiles)
    if packing is None or Search(admitted, cluster).obstacle(victims.node):
        return False
    cluster.assume(pod, Placement(victims.node, packing.places))
    return True


def would_start(pod: Pod, victims: Victims, cluster: Inventory, now: float) -> bool:
    with cluster.trial():
        return take_room(pod, victims, cluster, now)


def victims_on(names: Iterable[str], search: VictimSearch, draining: Reservations) -> list[Victims]:
    """Returns the sets of victims on those of the nodes that lack nothing but room, the cheapest first."""
    pod, cluster = search.pod, search.cluster
    filtered = Search(pod, cluster)

    def sets() -> Iterator[Victims]:
        for name in names:
            obstacle = filtered.obstacle(name)
            if obstacle is None or obstacle.cause is Cause.FULL:
                cluster.nodes_checked += _EFFORT_OF_A_NODE
                node = cluster.nodes[name]
                found, contested = search.on(node, _draining_against(pod, name, draining)), _contested(pod, node)
                yield from (victims for victims in found if not victims.pods or contested.isdisjoint(victims.gpus))

    return sorted(sets(), key=lambda victims: (victims.cost, victims.node))


def deadline(node: NodeInfo, victims: Collection[Pod], now: float) -> float:
    """Returns by when the room should be free, if the victims are evicted now."""
    ends = [*(now + victim.grace for victim in victims), *(pod.kill_time or now for pod in node.pods.values())]
    return max([now, *ends]) + OVERDUE_SECONDS


def _draining_against(pod: Pod, name: str, draining: Reservations) -> tuple[str, ...]:
    progress = draining.by_node.get(name)
    is_against = progress and progress.reservation.pod != pod.ref and progress.reservation.priority >= pod.priority
    return progress.gpus if progress and is_against else ()


def _contested(pod: Pod, node: NodeInfo) -> set[str]:
    """Returns the GPUs on which a pod that goes first is yet to start, and could spoil the room that evictions make.

    That pod takes whichever slots come free first. Only places of one profile can stand in for each other.
    """
    ahead = (node.assumed.get(uid, ()) for uid, other in node.pods.items() if other.priority >= pod.priority)
    unlike = (places for places in ahead if len({*pod.demand.profiles, *(place.profile for place in places)}) > 1)
    return {place.gpu for places in unlike for place in places}

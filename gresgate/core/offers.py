"""Which of Slurm's nodes a job may run on.

A job lists the nodes to exclude, never the ones to use: Slurm fails a running job when a node that it listed and
did not use is deleted.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.inventory import Inventory
from gresgate.core.node import Node
from gresgate.core.pod import Pod
from gresgate.core.profiles import profile_of_gres_type
from gresgate.core.slurm_nodes import NodeMap, SlurmNode


class Offer(NamedTuple):
    possible: frozenset[str]  # could take the pods at some time
    preferred: frozenset[str]  # could take them now; all the possible ones if those are too few
    external: bool


def offer_for(pods: Sequence[Pod], seats: int, untyped_gpus: bool, nodes: NodeMap, inventory: Inventory) -> Offer:
    kinds = list({(pod.rules, pod.demand): pod for pod in pods}.values())
    possible = {
        name
        for name, node in nodes.nodes.items()
        if all(_could_take(pod, node, inventory) for pod in kinds)
        # An untyped gpu:1 would be given a static slice where there are any.
        and not (untyped_gpus and _has_static_slices(nodes.slurm_nodes[name]))
    }
    # A job is either a batch job or an external one, and a batch job is the safer kind.
    with_slurmd = {name for name in possible if not nodes.slurm_nodes[name].external}
    external = len(with_slurmd) < seats
    possible = possible - with_slurmd if external else with_slurmd
    avoided = {name for pod in pods for name in pod.setback.avoid}
    now = {name for name in possible - avoided if all(can_take_now(p, nodes.nodes[name], inventory) for p in kinds)}
    return Offer(frozenset(possible), frozenset(now if len(now) >= seats else possible), external)


def can_take_now(pod: Pod, node: Node, inventory: Inventory) -> bool:
    has_room = not pod.claim or inventory.fit(pod, node.name) is not None
    return node.ready and pod.rules.allow(node) and has_room


def _could_take(pod: Pod, node: Node, inventory: Inventory) -> bool:
    if not pod.rules.allow_once_healthy(node) or (pod.demand.gpus and not node.whole_gpus):
        return False
    if pod.claim:
        room = inventory.rooms.get(node.name)
        return room is not None and room.record.spec.carve and room.could_ever_fit(pod)
    return all(node.allocatable.get(names.MIG_PREFIX + profile) for profile in pod.demand.profiles)


def _has_static_slices(node: SlurmNode) -> bool:
    return any(gres.name == "gpu" and profile_of_gres_type(gres.type) for gres in node.gres)

"""Chooses movable pods to evict so that scattered free slots add up, and keeps room for their replacements.

A move must serve a pod that is no replacement itself, or end a loan. So moves cannot go round in a circle.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import Reservation, reserving
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.loans import started_soon
from gresgate.core.scheduling.occupants import gang_key
from gresgate.core.scheduling.plan import Move, Moves, Reservations
from gresgate.core.scheduling.queue import Queue
from gresgate.core.scheduling.room import victims_on, would_start
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.victims import Allowance, Cost, Victims, VictimSearch, is_running, work_lost

MOST_PODS = 4  # in one move
_NODES_COMPARED, _SETS_TRIED = 32, 32
_CLOCK_SKEW_SECONDS = 5
_NOBODY = PodRef("", "", "")


class Mover:
    """Finds one move. It leaves the inventory as it was."""

    def __init__(self, cluster: Inventory, moves: Moves, allowance: Allowance, now: float) -> None:
        self._cluster = cluster
        self._moved_at = moves.moved_at
        self._allowance = allowance
        self._now = now

    def for_pod(self, pod: Pod, avoided: Collection[str], draining: Reservations) -> Victims | None:
        """Returns the fewest pods that can go elsewhere and leave a place for the pod."""
        if self._is_replacement(pod):
            return None
        cluster = self._cluster
        with_movable = (n for n in cluster.layouts.emptiest_first() if n in cluster.occupants.nodes_with_movable)
        nodes = dict.fromkeys(islice((name for name in with_movable if name not in avoided), 8 * _NODES_COMPARED))
        search = VictimSearch(pod, cluster, self._allowance, self._may_move, self._cost_of, self._now)
        for victims in victims_on(islice(nodes, _NODES_COMPARED), search, draining)[:_SETS_TRIED]:
            if len(victims.pods) > MOST_PODS:
                break
            if self._have_places(victims) and would_start(pod, victims, cluster, self._now):
                return victims if victims.pods else None  # pods that are ending make the room
        return None

    def to_end_a_loan(self, avoided: Collection[str]) -> Victims | None:
        """Returns the pods of a borrowed GPU, if all of them fit on GPUs that stay borrowed anyway."""
        sets = sorted(self._on_loans(avoided), key=lambda victims: (victims.cost, victims.gpus))
        return next((victims for victims in sets[:_SETS_TRIED] if self._have_places(victims, among_others=True)), None)

    def _on_loans(self, avoided: Collection[str]) -> Iterator[Victims]:
        for name in self._cluster.with_loans.intersection(self._cluster.occupants.nodes_with_movable):
            node = self._cluster.nodes[name]
            awaited = {place.gpu for places in node.assumed.values() for place in places}
            stuck = {gpu.uuid for gpu in node.record.status.gpus if gpu.fixed}  # their loans would stay
            for gpu in () if name in avoided else node.record.open_loans().keys() - awaited - stuck:
                owners = dict.fromkeys(each.pod.uid for each in node.record.spec.allocations if each.gpu == gpu)
                pods = tuple(node.pods[uid] for uid in owners if uid in node.pods)
                are_free_to_go = all(map(self._may_move, pods)) and self._allowance.covers(pods)
                if 0 < len(pods) == len(owners) <= MOST_PODS and are_free_to_go:
                    yield Victims(self._cost_of(pods), name, (gpu,), pods)

    def _have_places(self, victims: Victims, among_others: bool = False) -> bool:
        cluster = self._cluster
        placements = _places_for(victims.pods, victims.node, victims.gpus, cluster, self._now)
        if len(placements) < len(victims.pods):
            return False
        in_use = {each.gpu for to in placements for each in cluster.nodes[to.node].record.spec.allocations}
        return not among_others or all(place.gpu in in_use for to in placements for place in to.places)

    def _may_move(self, pod: Pod) -> bool:
        is_running_alone = pod.node and pod.kill_time is None and not gang_key(pod)
        is_understood = pod.needs_slices and not pod.constraints.others
        return bool(pod.movable and is_running_alone and is_understood) and not self._is_replacement(pod)

    def _is_replacement(self, pod: Pod) -> bool:
        moved_at = self._moved_at.get(_controller(pod))
        return moved_at is not None and pod.created >= moved_at - _CLOCK_SKEW_SECONDS

    def _cost_of(self, pods: Collection[Pod]) -> Cost:
        return len(pods), work_lost(pods, self._cluster, self._now)


def keep_room(moves: Moves, cluster: Inventory, queue: Queue, now: float) -> Moves:
    """Assumes a place for each replacement that has not come yet, and notes those that have.

    A move is called off if its pod still runs and has lost its place.
    """
    if not moves.pending:
        return moves
    waiting = sorted([*queue, *(borrower.pod for borrower in queue.borrowers.values())], key=lambda pod: pod.rank)
    pending: dict[str, Move] = {}
    for key, move in moves.pending.items():
        if now >= move.until or move.replacement in queue.admitted or move.replacement in cluster.topology.placed:
            continue
        runs, taken = is_running(move.pod, cluster), {other.replacement for other in pending.values()}
        kin = (pod.key for pod in waiting if _controller(pod) == _controller(move.pod) and pod.key not in taken)
        if replacement := "" if runs else next(kin, ""):
            pending[key] = move._replace(replacement=replacement)
        elif placements := _places_for([move.pod], move.pod.node, move.gpus, cluster, now):
            cluster.assume(_stand_in(move.pod, now), placements[0])
            pending[key] = move._replace(kept=tuple(place.gpu for place in placements[0].places))
        elif not runs:
            pending[key] = move
    return moves._replace(pending=pending)


def _places_for(pods: Iterable[Pod], name: str, gpus: Sequence[str], cluster: Inventory, now: float) -> list[Placement]:
    """Places a replacement for each pod, away from these GPUs of the node. It stops at the first that fits nowhere."""
    placements = []
    with cluster.trial():
        if node := cluster.nodes.get(name):
            spec = node.record.spec
            spec = replace(spec, **reserving([Reservation(_NOBODY, sys.maxsize, tuple(gpus)), *spec.reservations]))
            cluster.suppose(replace(node.record, spec=spec))
        for pod in pods:
            stand_in = _stand_in(pod, now)
            meek = replace(stand_in, priority=-sys.maxsize)  # or its priority would open GPUs that drain for another
            placement = Search(meek, cluster).best(cluster.in_slurm if pod.needs_job else cluster.nodes)
            if placement is None:
                break
            cluster.assume(stand_in, placement)
            placements.append(placement)
    return placements


def _stand_in(pod: Pod, now: float) -> Pod:
    """Returns the pod as its controller will make it again."""
    ref, grant = replace(pod.ref, uid=f"replacement-of-{pod.key}"), pod.grant and started_soon(pod.grant, now)
    return replace(pod, ref=ref, node="", granted_node="", gates=(names.GATE,), grant=grant, kill_time=None)


def _controller(pod: Pod) -> str:
    return pod.controller.uid if pod.controller else ""

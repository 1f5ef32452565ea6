"""The room on every carved node, less what pods on their way are holding."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from gresgate.core.geometry import Layout
from gresgate.core.gpu_node import GpuNode, Place
from gresgate.core.node import Node
from gresgate.core.packing import Cost, cost_on, hardest_first
from gresgate.core.pod import Pod
from gresgate.core.room import Room

# Nodes come in the order of their best GPU, which is exact for one slice and a good guide for several.
_NODES_COMPARED = 8

_Ranking = list[list[list[str]]]  # cheapest first: for each cost, the nodes of each layout that has it


class Placement(NamedTuple):
    node: str
    places: tuple[Place, ...]
    cost: Cost = (0, 0)


class Inventory:
    """Indexes nodes by the layouts of their GPUs. Layouts are few, so a search costs the same at any cluster size."""

    def __init__(self) -> None:
        self.rooms: dict[str, Room] = {}
        self.holds: dict[str, Placement] = {}
        self._held_on: defaultdict[str, set[str]] = defaultdict(set)
        self._nodes_with: dict[Layout, list[str]] = {}  # sorted: filling in one order lets the last nodes drain
        self._rankings: dict[str, _Ranking] = {}  # by profile
        self._allotted_on: dict[str, str] = {}  # by pod

    def update(self, name: str, node: Node | None, record: GpuNode | None) -> None:
        if room := self.rooms.pop(name, None):
            self._unindex(name, set(room.gpus.values()))
            for pod_uid in room.owners:
                if self._allotted_on.get(pod_uid) == name:
                    del self._allotted_on[pod_uid]
        if node and record:
            room = self.rooms[name] = Room(node, record)
            self._allotted_on |= dict.fromkeys(room.owners, name)
            self._index(name, set(room.gpus.values()))
            if self._held_on.get(name):
                self._refresh(name)

    def hold(self, pod: Pod, placement: Placement) -> None:
        self.let_go(pod.key)
        self.holds[pod.key] = placement
        self._held_on[placement.node].add(pod.key)
        self._refresh(placement.node)

    def let_go(self, pod_uid: str) -> None:
        if placement := self.holds.pop(pod_uid, None):
            self._held_on[placement.node].discard(pod_uid)
            self._refresh(placement.node)

    def displaced_on(self, name: str) -> list[str]:
        """The holders of places there that have since gone to another pod, or out of service."""
        room = self.rooms.get(name)
        taken = (*room.record.spec.allocations, *room.record.status.slices) if room else ()

        def is_lost(place: Place) -> bool:
            return room is None or place.gpu not in room.gpus or any(map(place.overlaps, taken))

        return [uid for uid in self._held_on.get(name, ()) if any(map(is_lost, self.holds[uid].places))]

    def fit(self, pod: Pod, name: str) -> Placement | None:
        room = self.rooms.get(name)
        if room is None or not room.open_to(pod):
            return None
        if pod.key in room.owners:
            # A bind that failed never rolls back, and the next one uses what it allotted.
            leftover = room.record.allocations_of(pod.key)
            usable = all(allocation.gpu in room.gpus for allocation in leftover)
            return Placement(name, tuple(a.place for a in leftover), (float("-inf"), 0)) if usable else None
        packing = room.fit(pod)
        return packing and Placement(name, packing.places, packing.cost)

    def best(self, pod: Pod, among: Collection[str]) -> Placement | None:
        """The pod's preferred affinity first, then packing."""
        if len(among) <= _NODES_COMPARED or pod.rules.preferred:
            return self._best_of(pod, among)
        offered = set(among)
        leftover = offered & {self._allotted_on.get(pod.key, "")}
        return self._best_of(pod, chain(leftover, self._promising(pod, offered)), _to_compare(pod))

    def best_anywhere(self, pod: Pod) -> Placement | None:
        return self._best_of(pod, self.nodes_that_fit(pod), None if pod.rules.preferred else _to_compare(pod))

    def nodes_that_fit(self, pod: Pod) -> Iterator[str]:
        for name in [pod.granted_node] if pod.needs_job else self._promising(pod, self.rooms):
            if name in self.rooms and pod.rules.allow(self.rooms[name].node) and self.fit(pod, name):
                yield name

    def emptiest_first(self) -> Iterator[Room]:
        """By their emptiest GPU. A node comes once for each layout that it has."""
        layouts = sorted(self._nodes_with, key=attrgetter("slots_used"))
        return (self.rooms[name] for layout in layouts for name in self._nodes_with[layout])

    def _best_of(self, pod: Pod, names: Iterable[str], compared: int | None = None) -> Placement | None:
        fits = islice((placement for name in names if (placement := self.fit(pod, name))), compared)
        return min(fits, key=lambda p: (-pod.rules.liking(self.rooms[p.node].node), p.cost, p.node), default=None)

    def _promising(self, pod: Pod, among: Container[str]) -> Iterator[str]:
        profiles = pod.demand.profiles
        seen: set[str] = set()
        for equals in filter(any, self._ranking(profiles[hardest_first(profiles)[0]])):
            for names in sorted(equals):
                for name in filter(among.__contains__, names):
                    if name not in seen:
                        seen.add(name)
                        yield name

    def _ranking(self, profile: str) -> _Ranking:
        if profile in self._rankings:
            return self._rankings[profile]
        by_cost = defaultdict(list)
        for layout, names in self._nodes_with.items():
            if options := layout.options(profile):
                by_cost[cost_on(layout, options[0])].append(names)
        ranking = [by_cost[cost] for cost in sorted(by_cost)]
        if ranking:  # users can make up any number of profiles that no GPU offers
            self._rankings[profile] = ranking
        return ranking

    def _refresh(self, name: str) -> None:
        if (room := self.rooms.get(name)) is None:
            return
        before = set(room.gpus.values())
        holders = self._held_on.get(name, set()) - room.owners
        room.set_held(place for uid in holders for place in self.holds[uid].places)
        after = set(room.gpus.values())
        self._unindex(name, before - after)
        self._index(name, after - before)

    def _index(self, name: str, layouts: Iterable[Layout]) -> None:
        for layout in layouts:
            if layout not in self._nodes_with:
                self._nodes_with[layout], self._rankings = [], {}
            insort(self._nodes_with[layout], name)

    def _unindex(self, name: str, layouts: Iterable[Layout]) -> None:
        """A layout keeps its list when no node has it, so that the rankings stay true."""
        for layout in layouts:
            names = self._nodes_with[layout]
            del names[bisect_left(names, name)]


def _to_compare(pod: Pod) -> int:
    return 1 if len(pod.demand.slices) == 1 else _NODES_COMPARED

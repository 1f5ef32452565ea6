"""The room on every carved node, less what pods on their way are holding."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from gresgate.core.geometry import Layout
from gresgate.core.gpu_node import GpuNode, Place
from gresgate.core.node import Node
from gresgate.core.packing import Cost, cost_on, hardest_first
from gresgate.core.pod import Pod
from gresgate.core.room import Room

# Nodes come in the order of their best GPU, which is exact for one slice and a good guide for several.
_NODES_COMPARED = 8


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

    def update(self, name: str, node: Node | None, record: GpuNode | None) -> None:
        if room := self.rooms.pop(name, None):
            self._unindex(name, set(room.gpus.values()))
        if node and record:
            self.rooms[name] = Room(node, record)
            self._index(name, set(self.rooms[name].gpus.values()))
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
        if leftover := room.record.allocations_of(pod.key):
            # A bind that failed never rolls back, and the next one uses what it allotted.
            usable = all(allocation.gpu in room.gpus for allocation in leftover)
            return Placement(name, tuple(a.place for a in leftover), (float("-inf"), 0)) if usable else None
        packing = room.fit(pod)
        return packing and Placement(name, packing.places, packing.cost)

    def best(self, pod: Pod, among: Iterable[str]) -> Placement | None:
        """The pod's preferred affinity first, then packing."""
        fits = (placement for name in among if (placement := self.fit(pod, name)))
        return min(fits, key=lambda p: (-pod.rules.liking(self.rooms[p.node].node), p.cost, p.node), default=None)

    def best_anywhere(self, pod: Pod) -> Placement | None:
        nodes = self.nodes_that_fit(pod)
        compared = None if pod.rules.preferred else 1 if len(pod.demand.slices) == 1 else _NODES_COMPARED
        return self.best(pod, islice(nodes, compared))

    def nodes_that_fit(self, pod: Pod) -> Iterator[str]:
        for name in [pod.granted_node] if pod.needs_job else self._promising(pod):
            if name in self.rooms and pod.rules.allow(self.rooms[name].node) and self.fit(pod, name):
                yield name

    def _promising(self, pod: Pod) -> Iterator[str]:
        profiles = pod.demand.profiles
        hardest = profiles[hardest_first(profiles)[0]]
        seen: set[str] = set()
        roomy = (
            (cost_on(layout, options[0]), names)
            for layout, names in self._nodes_with.items()
            if (options := layout.options(hardest))
        )
        for _, names in sorted(roomy):
            for name in names:
                if name not in seen:
                    seen.add(name)
                    yield name

    def _refresh(self, name: str) -> None:
        if (room := self.rooms.get(name)) is None:
            return
        before = set(room.gpus.values())
        if holders := self._held_on.get(name, set()):
            holders = holders - {allocation.pod.uid for allocation in room.record.spec.allocations}
        room.set_held(place for uid in holders for place in self.holds[uid].places)
        after = set(room.gpus.values())
        self._unindex(name, before - after)
        self._index(name, after - before)

    def _index(self, name: str, layouts: Iterable[Layout]) -> None:
        for layout in layouts:
            insort(self._nodes_with.setdefault(layout, []), name)

    def _unindex(self, name: str, layouts: Iterable[Layout]) -> None:
        for layout in layouts:
            names = self._nodes_with[layout]
            del names[bisect_left(names, name)]
            if not names:
                del self._nodes_with[layout]

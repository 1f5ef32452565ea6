"""Finds the best node for a pod, or else the node that came closest."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from gresgate.core.mig.packing import hardest_first
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Verdict
from gresgate.core.scheduling import filter as rules
from gresgate.core.scheduling.filter import Obstacle, why_not
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.prefilter import Context, context_of

# Nodes come in the order of their best GPU, which is exact for one slice and a good guide for several.
_NODES_COMPARED = 8
_CHECKS_NOT_COUNTED = 16  # so that pods far back in a long queue are reached however busy the cluster is


class NoFit(NamedTuple):
    """A search that failed. The next one for a like pod looks only at the nodes that have changed since."""

    pod_uid: str
    version: int
    context: Context
    closest: Obstacle | None

    def verdict(self, pod: Pod) -> Verdict:
        if self.closest is None:
            first = rules.hands_out_whole_gpus if pod.needs_whole_gpus else rules.is_carved
            return Verdict(first.reason, first.message)
        return self.closest.verdict(pod)


class Search:
    """Runs the filter for one pod. It holds only as long as the inventory does not change."""

    def __init__(self, pod: Pod, cluster: Inventory) -> None:
        self._pod = pod
        self._cluster = cluster
        self._obstacles: dict[str, Obstacle | None] = {}
        self.context = context_of(pod, cluster)

    @property
    def closest(self) -> Obstacle | None:
        """The obstacle of the node that came closest, of those that were looked at."""
        return min(filter(None, self._obstacles.values()), key=attrgetter("distance"), default=None)

    def obstacle(self, name: str) -> Obstacle | None:
        if name not in self._obstacles:
            node = self._cluster.nodes.get(name)
            unknown = None if node else Obstacle(rules.is_available, name, "it is not known")
            self._obstacles[name] = why_not(self._pod, node, self.context) if node else unknown
            self._cluster.nodes_checked += len(self._obstacles) > _CHECKS_NOT_COUNTED
        return self._obstacles[name]

    def fit(self, name: str) -> Placement | None:
        if self.obstacle(name):
            return None
        pod, node = self._pod, self._cluster.nodes[name]
        packing = (node.pack(pod) or node.pack_despite_reservation(pod)) if pod.claim else None
        return Placement(name, packing.places, packing.cost) if packing else Placement(name)

    def best(self, among: Collection[str]) -> Placement | None:
        """Returns the tightest packing."""
        if len(self._pod.demand.slices) <= 1:
            return next(self.fits(among), None)
        return min(islice(self.fits(among), _NODES_COMPARED), key=attrgetter("cost", "node"), default=None)

    def best_preferred(self, among: Collection[str]) -> Placement | None:
        """Puts the pod's preferred affinity before packing, which takes a look at every node."""
        if len(among) > _NODES_COMPARED and not self._pod.rules.preferred:
            return self.best(frozenset(among))
        liking, nodes = self._pod.rules.liking, self._cluster.nodes
        fits = filter(None, map(self.fit, among))
        return min(fits, key=lambda fit: (-liking(nodes[fit.node].node), fit.cost, fit.node), default=None)

    def fits(self, among: Collection[str]) -> Iterator[Placement]:
        """Yields a placement for each node that passes the filter, the most promising first."""
        return filter(None, map(self.fit, self._promising(among)))

    def anywhere(self, earlier: NoFit | None = None) -> Placement | NoFit:
        """Searches all nodes, or the one that Slurm has granted. `earlier` is the last failure for a like pod."""
        nodes = self._cluster.nodes
        if problem := self.context.volume_problem:
            return self._no_fit(Obstacle(rules.volumes_are_ready, "", problem))
        if granted := self._pod.granted_node:
            return self.fit(granted) or self._no_fit(self.closest)
        if earlier and earlier.context == self.context and (outcome := self._resume(earlier)):
            return outcome
        if placement := self.best(nodes):
            return placement
        # Every node with a free place has been looked at. Of the others, none can come closer than a full one.
        for obstacle in chain([self.closest], map(self.obstacle, nodes)):
            if obstacle and obstacle.cause is rules.Cause.FULL:
                break
        return self._no_fit(self.closest)

    def _resume(self, earlier: NoFit) -> Placement | NoFit | None:
        """Returns None if the node that was closest has fallen back, for then any other may be closest."""
        cluster, before = self._cluster, earlier.closest
        changed = set(cluster.changed_since(earlier.version))
        if earlier.pod_uid != self._pod.key:  # like pods differ in what is reserved or allotted for them
            changed |= cluster.reserved | set(self._allotted_on())
        if before and before.cause is rules.Cause.FULL and before.node not in changed and self._pod.claim:
            # A node without room cannot come closer than that one.
            changed = {name for name in changed & cluster.nodes.keys() if cluster.nodes[name].may_have_room(self._pod)}
        if any(map(self.fit, changed)):
            return self.best(changed)
        closest = self.closest
        if before is None or (closest and closest.distance <= before.distance):
            return self._no_fit(closest)
        return self._no_fit(before) if before.node in cluster.nodes and before.node not in changed else None

    def _promising(self, among: Collection[str]) -> Iterable[str]:
        profiles, nodes = self._pod.demand.profiles, self._cluster.nodes
        if not self._pod.claim:
            return sorted(among)
        leftover = [name for name in self._allotted_on() if name in among]
        if not profiles:
            fullest_first = sorted((len(n.free_whole), name) for name in among if (n := nodes.get(name)) and n.whole)
            return chain(leftover, (name for free, name in fullest_first if free >= len(self._pod.devices)))
        return chain(leftover, self._cluster.layouts.tightest_first(profiles[hardest_first(profiles)[0]], among))

    def _allotted_on(self) -> list[str]:
        return [name] if (name := self._cluster.allotted_on.get(self._pod.key)) else []

    def _no_fit(self, closest: Obstacle | None) -> NoFit:
        return NoFit(self._pod.key, self._cluster.version, self.context, closest)

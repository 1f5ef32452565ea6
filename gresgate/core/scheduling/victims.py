"""Finds the sets of pods whose eviction would make a legal place for a pod's slices on one node."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from gresgate.core.mig.geometry import Layout
from gresgate.core.mig.gpu_node import Place
from gresgate.core.mig.packing import hardest_first
from gresgate.core.objects.budgets import Budget
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.occupants import gang_key

OVERDUE_SECONDS = 60  # past its grace period, after which a pod is stuck and no longer about to leave
_SETS_KEPT = 32  # from one slice to the next, shared among a pod's slices. One slice is placed exactly.

Cost = tuple[float, ...]
# By GPU: the slots that are taken, and the pods that must go to free them, or None if they cannot be freed.
_Holders = Mapping[str, list[tuple[int, Mapping[str, Pod] | None]]]


class Victims(NamedTuple):
    cost: Cost
    node: str
    gpus: tuple[str, ...]
    pods: tuple[Pod, ...]


def leaving(node: NodeInfo, now: float) -> set[str]:
    """Returns the pods whose slices are about to be free: they are terminating, or have ended."""
    holders = {*node.owners, *(piece.pod_uid for piece in node.record.status.slices if piece.pod_uid)}
    ends = {uid: node.pods[uid].kill_time if uid in node.pods else now for uid in holders}
    return {uid for uid, end in ends.items() if end is not None and now < end + OVERDUE_SECONDS}


def is_running(pod: Pod, cluster: Inventory) -> bool:
    """Says whether a victim is still there, and has not been evicted yet."""
    placed = cluster.topology.placed.get(pod.key)
    return placed is not None and placed.pod.kill_time is None


def work_lost(pods: Iterable[Pod], cluster: Inventory, now: float) -> float:
    """Returns the GPU-seconds for which the pods have run."""

    def of(pod: Pod) -> float:
        node = cluster.nodes[pod.node]
        return (now - (pod.started or now)) * sum(map(node.share_of, node.record.allocations_of(pod.key)))

    return sum(map(of, pods))


class Allowance:
    """What the disruption budgets leave of evictions within one cycle."""

    def __init__(self, budgets: Iterable[Budget], spared: Container[str]) -> None:
        self._spared = spared
        self._in_namespace: defaultdict[str, list[Budget]] = defaultdict(list)
        self._left: Counter[str] = Counter()
        for budget in budgets:
            self._left[budget.key] = budget.allowed
            for namespace in budget.pods.namespaces or ():
                self._in_namespace[namespace].append(budget)

    def covers(self, pods: Collection[Pod]) -> bool:
        """Says whether all of the pods may be evicted. The API server evicts none that two budgets select."""
        budgets = [self._budgets_of(pod) for pod in pods]
        if any(pod.key in self._spared for pod in pods) or any(len(keys) > 1 for keys in budgets):
            return False
        return all(count <= self._left[key] for key, count in Counter(keys[0] for keys in budgets if keys).items())

    def spend(self, pods: Iterable[Pod]) -> None:
        self._left.subtract(key for pod in pods for key in self._budgets_of(pod))

    def refund(self, pods: Iterable[Pod]) -> None:
        self._left.update(key for pod in pods for key in self._budgets_of(pod))

    def guarded_first(self, pods: Iterable[Pod]) -> tuple[Pod, ...]:
        """Puts first the pods that a budget selects, so that a refusal comes before the others are evicted."""
        return tuple(sorted(pods, key=lambda pod: not self._budgets_of(pod)))

    def _budgets_of(self, pod: Pod) -> list[str]:
        namespace = pod.ref.namespace
        return [b.key for b in self._in_namespace.get(namespace, ()) if b.pods.selects(namespace, pod.labels)]


class _Choice(NamedTuple):
    """The places of some of a pod's slices, and who must go for them."""

    cost: Cost
    victims: Mapping[str, Pod]
    layouts: Mapping[str, Layout]  # with nothing but those slices
    gpus: frozenset[str]


class VictimSearch:
    """Lists the victims for one pod. `may_evict` and `cost_of` make it a search for preemption or for moves."""

    def __init__(
        self,
        pod: Pod,
        cluster: Inventory,
        allowance: Allowance,
        may_evict: Callable[[Pod], bool],
        cost_of: Callable[[Collection[Pod]], Cost],
        now: float,
    ) -> None:
        self.pod, self.cluster = pod, cluster
        self._profiles = [pod.demand.profiles[i] for i in hardest_first(pod.demand.profiles)]
        self._allowance = allowance
        self._may_evict = may_evict
        self._cost_of = cost_of
        self._now = now

    def on(self, node: NodeInfo, barred: Container[str]) -> list[Victims]:
        """Returns the cheapest sets on the node's GPUs, but for the barred ones."""
        layouts = {uuid: gpu for uuid, gpu in node.emptied_gpus().items() if uuid in node.gpus and uuid not in barred}
        holders, choices = self._holders(node), [_Choice((), {}, layouts, frozenset())]
        for profile in self._profiles:
            further = (each for choice in choices for each in self._extensions(choice, profile, holders))
            choices = heapq.nsmallest(max(1, _SETS_KEPT // len(self._profiles)), further, key=lambda each: each.cost)
        distinct = {(choice.gpus, frozenset(choice.victims)): choice for choice in choices}
        return [Victims(c.cost, node.name, tuple(sorted(c.gpus)), tuple(c.victims.values())) for c in distinct.values()]

    def _holders(self, node: NodeInfo) -> _Holders:
        """Leaves out the slots of pods that are leaving, which cost nothing."""
        taken: set[tuple[str, Place]] = {(each.pod.uid, each.place) for each in node.record.spec.allocations}
        taken.update((piece.pod_uid, piece.place) for piece in node.record.status.slices)
        taken.update((pod_uid, place) for pod_uid, places in node.assumed.items() for place in places)
        ending, holders = leaving(node, self._now), defaultdict(list)
        for pod_uid, place in sorted(taken, key=lambda pair: (pair[1].start, pair[0])):
            if pod_uid not in ending:
                pod = node.pods.get(pod_uid) if pod_uid in node.owners else None
                holders[place.gpu].append((place.mask, self._with_its_gang(pod)))
        return holders

    def _with_its_gang(self, pod: Pod | None) -> Mapping[str, Pod] | None:
        if pod is None or not pod.node or pod.kill_time is not None:
            return None
        gang = self.cluster.occupants.gangs.get(gang_key(pod), {pod.key: pod})
        running = {key: gang[key] for key in sorted(gang) if gang[key].kill_time is None}
        is_known = all(self.cluster.allotted_on.get(key) == member.node for key, member in running.items())
        return running if is_known and all(map(self._may_evict, running.values())) else None

    def _extensions(self, choice: _Choice, profile: str, holders: _Holders) -> Iterator[_Choice]:
        for uuid, layout in choice.layouts.items():
            for option in layout.options(profile):
                mask = Place(uuid, profile, option.start, option.profile.size).mask
                in_the_way = [pods for slots, pods in holders[uuid] if slots & mask]
                if None in in_the_way:
                    continue
                victims = {key: pod for pods in (choice.victims, *in_the_way) for key, pod in (pods or {}).items()}
                if self._allowance.covers(victims.values()):
                    cost = *self._cost_of(victims.values()), option.loss
                    yield _Choice(cost, victims, {**choice.layouts, uuid: option.after}, choice.gpus | {uuid})

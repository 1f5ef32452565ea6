"""The pods that wait for a node, sorted by what they wait for."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from gresgate.core.objects.pod import Grant, Pod
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Verdict
from gresgate.core.scheduling.search import NoFit

_RANK = attrgetter("rank")


@dataclass(eq=False)
class LikePods:
    """Pods that fit on the same nodes, in order. While the first fits nowhere, nobody looks at the rest."""

    key: Hashable
    pods: list[Pod] = field(default_factory=list)
    no_fit: NoFit | None = None
    verdict: Verdict | None = None
    newcomers: set[str] = field(default_factory=set)  # have not been given the verdict yet
    version: int = 0  # changes with the set of pods


@dataclass(eq=False)
class PoolPods:
    """The pods, bound or not, that share one dedicated pool."""

    pods: dict[str, Pod] = field(default_factory=dict)
    described_by: str = ""  # the pod whose owners gave `workload`
    workload: PoolWorkload | Verdict | None = None


class Borrower(NamedTuple):
    """A slice pod that waits for a loan. Slurm has started a job for it, so no limit of Slurm's holds it."""

    pod: Pod
    grant: Grant  # of that job
    node: str = ""  # where the job runs; empty once it has been given back
    may_move: bool = True  # to another node, under a new job


class Queue:
    def __init__(self) -> None:
        self.checked: dict[str, tuple[Pod, Verdict]] = {}  # held by an admission check that has news
        self.dedicated: dict[str, PoolPods] = {}  # by the name of the pool
        self.due_pools: set[str] = set()  # those of them for which something has changed
        self.admitted: set[str] = set()  # until they are bound, or lose their place
        self.backing_off: set[str] = set()  # their admission was refused, and is tried again later
        self.unschedulable_since: dict[str, float] = {}  # of the assumed pods that kube-scheduler has refused
        self.borrowers: dict[str, Borrower] = {}
        self.loan_news: dict[frozenset[str], Verdict] = {}  # how the loan that was asked for on these nodes fares
        self._like: dict[Hashable, LikePods] = {}
        self._pods: dict[str, Pod] = {}
        self._like_of: dict[str, LikePods] = {}

    def __iter__(self) -> Iterator[Pod]:
        """Yields the pods that wait for nothing but room."""
        return iter(self._pods.values())

    def add(self, pod: Pod, key: Hashable) -> None:
        """Adds or updates a pod. Pods with equal keys must fit on the same nodes."""
        like = self._like_of.get(pod.key)
        if like and (like.key, self._pods[pod.key].rank) == (key, pod.rank):
            like.pods[bisect_left(like.pods, pod.rank, key=_RANK)] = pod
        else:
            self.remove(pod.key)
            like = self._like_of[pod.key] = self._like.setdefault(key, LikePods(key))
            insort(like.pods, pod, key=_RANK)
            like.newcomers.add(pod.key)
            like.version += 1
        self._pods[pod.key] = pod

    def remove(self, pod_uid: str) -> None:
        if like := self._like_of.pop(pod_uid, None):
            del like.pods[bisect_left(like.pods, self._pods.pop(pod_uid).rank, key=_RANK)]
            like.newcomers.discard(pod_uid)
            like.version += 1
            if not like.pods:
                del self._like[like.key]

    def like(self, pod_uid: str) -> LikePods | None:
        return self._like_of.get(pod_uid)

    def turns(self) -> "Turns":
        return Turns([(like, like.pods) for like in self._like.values()])


class Turns:
    """Takes pods by rank from several sets of like pods. A set drops out unless `served` is called in its turn."""

    def __init__(self, sets: Sequence[tuple[LikePods, Sequence[Pod]]]) -> None:
        self._fronts = [(pods[0].rank, 0, like, pods) for like, pods in sets]
        heapq.heapify(self._fronts)

    def __iter__(self) -> Iterator[tuple[LikePods, Pod]]:
        while self._fronts:
            _, self._position, self._like, self._pods = heapq.heappop(self._fronts)
            yield self._like, self._pods[self._position]

    def served(self) -> None:
        """Gives the pod behind the current one a turn too."""
        if (position := self._position + 1) < len(self._pods):
            heapq.heappush(self._fronts, (self._pods[position].rank, position, self._like, self._pods))

    def unserved(self) -> Sequence[Pod]:
        """Returns the current pod and the like pods behind it."""
        return self._pods[self._position :]

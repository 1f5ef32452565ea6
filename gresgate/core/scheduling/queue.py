"""The pods that wait for a node, sorted by what they wait for."""

from bisect import bisect_left, insort
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from gresgate.core.objects.pod import Grant, Pod
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Verdict
from gresgate.core.scheduling.search import NoFit

_RANK = attrgetter("rank")
_NAMESPACES_REMEMBERED = 4096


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
        self.last_served: dict[str, int] = {}  # by namespace: the number of its last turn
        self.spared_until: dict[str, float] = {}  # by pod: the API server has refused to evict it
        self._turns_given = 0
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

    def note_served(self, namespace: str) -> None:
        self._turns_given += 1
        self.last_served.pop(namespace, None)
        self.last_served[namespace] = self._turns_given
        if len(self.last_served) > _NAMESPACES_REMEMBERED:
            del self.last_served[next(iter(self.last_served))]

    def sets(self, but: Collection[str] = ()) -> list[tuple[LikePods, Sequence[Pod]]]:
        """Returns each set of like pods, less the pods with these UIDs."""
        sets = {like: like.pods for like in self._like.values()}
        for like in filter(None, map(self.like, but)):
            sets[like] = [pod for pod in like.pods if pod.key not in but]
        return [(like, pods) for like, pods in sets.items() if pods]

    def alone(self, pod_uid: str) -> list[tuple[LikePods, Sequence[Pod]]]:
        """Returns the pod as a set of its own, if it waits."""
        return [(like, [self._pods[pod_uid]])] if (like := self.like(pod_uid)) else []

    def get(self, pod_uid: str) -> Pod | None:
        return self._pods.get(pod_uid)

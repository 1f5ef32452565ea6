"""The order in which waiting pods are looked at.

Priority comes first. At equal priority the namespace that holds least for its weight goes first, and of equals the one
whose last turn is longest ago: with one GPU, both hold nothing whenever it is free. Within one, the oldest pod goes.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.queue import LikePods

_Front = tuple[tuple[int, float, str, str], int, LikePods, Sequence[Pod]]  # a pod's rank, and its place in its set


def weighted_share(cluster: Inventory, weights: Mapping[str, int]) -> Callable[[str], float]:
    return lambda namespace: cluster.shares.of(namespace) / weights.get(namespace, 1)


class Turns:
    """Takes pods in turn from several sets of like pods. A set drops out unless `served` is called in its turn."""

    def __init__(
        self,
        sets: Iterable[tuple[LikePods, Sequence[Pod]]],
        share_of: Callable[[str], float],
        last_served: Mapping[str, int],
    ) -> None:
        self._fronts: dict[str, list[_Front]] = {}
        for like, pods in sets:
            heapq.heappush(self._fronts.setdefault(_namespace_in_turn(pods[0]), []), (pods[0].rank, 0, like, pods))
        self._share_of = share_of if len(self._fronts) > 1 else lambda _: 0
        self._last_served = {namespace: last_served.get(namespace, 0) for namespace in self._fronts}
        self._turn = max(self._last_served.values(), default=0)

    def __iter__(self) -> Iterator[tuple[LikePods, Pod]]:
        heap = sorted(map(self._standing, self._fronts))
        while heap:
            self._namespace = heapq.heappop(heap)[-1]
            _, self._position, self._like, self._pods = heapq.heappop(self._fronts[self._namespace])
            yield self._like, self._pods[self._position]
            if self._fronts[self._namespace]:
                heapq.heappush(heap, self._standing(self._namespace))

    def served(self) -> None:
        """Ends the namespace's turn, and gives the pod behind the current one a turn too."""
        self._turn += 1
        self._last_served[self._namespace] = self._turn
        if (position := self._position + 1) < len(self._pods):
            front = self._pods[position].rank, position, self._like, self._pods
            heapq.heappush(self._fronts[self._namespace], front)

    def unserved(self) -> Sequence[Pod]:
        """Returns the current pod and the like pods behind it."""
        return (
            self._pods[self._position :] if self._position else self._pods
        )  # a long queue is not copied in each cycle

    def _standing(self, namespace: str) -> tuple[int, float, int, object, str]:
        rank = self._fronts[namespace][0][0]
        return rank[0], self._share_of(namespace) if namespace else 0, self._last_served[namespace], rank, namespace


def _namespace_in_turn(pod: Pod) -> str:
    """Returns the namespace whose turn the pod takes. Pods with a job take none, for Slurm has ordered them."""
    return "" if pod.needs_job else pod.ref.namespace


def place_in_queue(pod: Pod, rivals: Iterable[Pod], cluster: Inventory, weights: Mapping[str, int]) -> int:
    """Counts the pods that go first as the namespaces' shares stand now, and the pod itself."""
    share_of = weighted_share(cluster, weights)

    def standing(one: Pod) -> tuple[int, float, object]:
        return -one.priority, share_of(one.ref.namespace), one.rank

    own = standing(pod)
    return 1 + sum(standing(other) < own for other in rivals)

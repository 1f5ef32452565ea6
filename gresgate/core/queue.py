"""The pods at the gate, in order."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from gresgate.core.pod import Pod
from gresgate.core.reasons import Verdict

_RANK = attrgetter("rank")


@dataclass(eq=False)
class Line:
    """Pods that ask for the same thing. While the first is blocked so are the rest, and nobody looks at them."""

    pods: list[Pod] = field(default_factory=list)
    verdict: Verdict | None = None
    outlook: Verdict | None = None  # what provisioning has to say, which users would rather know
    newcomers: set[str] = field(default_factory=set)

    def block(self, verdict: Verdict) -> set[str]:
        """Returns the pods that have not heard this verdict yet."""
        untold = self.newcomers if verdict == self.verdict else {pod.key for pod in self.pods}
        self.verdict, self.newcomers = verdict, set()
        return untold


class Queue:
    def __init__(self) -> None:
        self._lines: dict[Hashable, Line] = {}
        self._pods: dict[str, Pod] = {}

    def add(self, pod: Pod) -> None:
        line = self._lines.get(_kind(pod)) or Line()  # a line of one keeps its outlook when that pod changes
        self.remove(pod.key)
        self._pods[pod.key], self._lines[_kind(pod)] = pod, line
        insort(line.pods, pod, key=_RANK)
        line.newcomers.add(pod.key)

    def remove(self, pod_uid: str) -> None:
        if pod := self._pods.pop(pod_uid, None):
            line = self._lines[_kind(pod)]
            del line.pods[bisect_left(line.pods, pod.rank, key=_RANK)]
            line.newcomers.discard(pod_uid)
            if not line.pods:
                del self._lines[_kind(pod)]

    def verdict_for(self, pod_uid: str) -> Verdict | None:
        pod = self._pods.get(pod_uid)
        return self._lines[_kind(pod)].verdict if pod else None

    def in_order(self) -> Iterator[tuple[Pod, Line]]:
        """Yields the first pod of each line by rank. If the caller removes it, the one behind it gets a turn too."""
        fronts = [(line.pods[0].rank, line) for line in self._lines.values()]
        heapq.heapify(fronts)
        while fronts:
            _, line = heapq.heappop(fronts)
            pod = line.pods[0]
            yield pod, line
            if line.pods and line.pods[0] is not pod:
                heapq.heappush(fronts, (line.pods[0].rank, line))


def _kind(pod: Pod) -> Hashable:
    return pod.ref.namespace, pod.demand.profiles, pod.rules, pod.other_gates, pod.granted_node

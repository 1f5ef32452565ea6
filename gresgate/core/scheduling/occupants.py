"""Indexes the bound pods that hold slices or whole GPUs, for the steps that look for pods to evict."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Set

from gresgate.core import names
from gresgate.core.objects.pod import Pod

_JOBSET = "jobset.sigs.k8s.io/jobset-name"
_GROUPS = (names.SCHEDULING_GROUP, names.WORKLOAD_REF, names.POD_GROUP, names.LWS_GROUP)


def gang_key(pod: Pod) -> Hashable:
    """Returns what the pods of one gang have in common, or None for a pod that is in no gang."""
    gang = pod.notes.get(names.GANG, "")
    if gang.lower() == "false":
        return None
    if gang.lower() == "true":
        name = dict(pod.labels).get(_JOBSET) or (pod.controller and pod.controller.uid)
    else:
        name = gang or next(filter(None, map(pod.notes.get, _GROUPS)), None)
    return (pod.ref.namespace, name) if name else None


class Occupants:
    def __init__(self) -> None:
        self.gangs: dict[Hashable, dict[str, Pod]] = {}
        self.nodes_with_movable: Counter[str] = Counter()
        self._nodes_by_priority: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add(self, pod: Pod) -> None:
        self._nodes_by_priority[pod.priority][pod.node] += 1
        if pod.movable:
            self.nodes_with_movable[pod.node] += 1
        if pod.notes and (gang := gang_key(pod)):
            self.gangs.setdefault(gang, {})[pod.key] = pod

    def remove(self, pod: Pod) -> None:
        _count_down(self._nodes_by_priority[pod.priority], pod.node)
        if not self._nodes_by_priority[pod.priority]:
            del self._nodes_by_priority[pod.priority]
        if pod.movable:
            _count_down(self.nodes_with_movable, pod.node)
        if pod.notes and (gang := gang_key(pod)):
            del self.gangs[gang][pod.key]
            if not self.gangs[gang]:
                del self.gangs[gang]

    def nodes_with_lower_than(self, priority: int, among: Set[str]) -> Iterator[str]:
        """Yields each node once, by its lowest priority, and then by how few pods of that priority it has."""
        for lower in sorted(other for other in self._nodes_by_priority if other < priority):
            counts = self._nodes_by_priority[lower]
            yield from sorted(sorted(counts.keys() & among), key=counts.__getitem__)
            among = among - counts.keys()


def _count_down(counts: Counter[str], name: str) -> None:
    counts[name] -= 1
    if not counts[name]:
        del counts[name]

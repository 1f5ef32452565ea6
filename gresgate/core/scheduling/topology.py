"""Where the pods are that anti-affinity and spread constraints refer to."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from gresgate.core.objects.constraints import AntiAffinity, PodSelector, Spread
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record
from gresgate.core.objects.selectors import NodeRules

_Query = TypeVar("_Query", bound=Hashable)
_Item = TypeVar("_Item")
_QUERIES_KEPT = 512


class Placed(Record, frozen=True):
    pod: Pod
    node: str


class Selections(Generic[_Query, _Item]):
    """Keeps the answers to recent queries current as items change, so that only the first asking is a scan."""

    def __init__(self, items: Mapping[str, _Item], matches: Callable[[_Query, _Item], bool]) -> None:
        self._items = items
        self._matches = matches
        self._answers: dict[_Query, dict[str, _Item]] = {}
        self.scanned = 0

    def __getitem__(self, query: _Query) -> Mapping[str, _Item]:
        answer = self._answers.pop(query, None)
        if answer is None:
            answer = {key: item for key, item in self._items.items() if self._matches(query, item)}
            self.scanned += len(self._items)
            if len(self._answers) == _QUERIES_KEPT:
                del self._answers[next(iter(self._answers))]
        self._answers[query] = answer
        return answer

    def refresh(self, key: str) -> None:
        item = self._items.get(key)
        for query, answer in self._answers.items():
            if item is not None and self._matches(query, item):
                answer[key] = item
            else:
                answer.pop(key, None)


class SpreadQuery(NamedTuple):
    """Asks for the nodes that count towards one of a pod's spread constraints."""

    spread: Spread
    topology_keys: tuple[str, ...]  # of all its constraints, for a node must have each
    rules: NodeRules


class Topology:
    def __init__(self) -> None:
        self.placed: dict[str, Placed] = {}
        self._nodes: dict[str, Node] = {}
        self.pods_selected = Selections(self.placed, _selects)
        self.nodes_counted = Selections(self._nodes, _counts)
        self.anti_affinity: dict[AntiAffinity, dict[str, Placed]] = {}  # the placed pods that have each term
        self._domain_counts: dict[SpreadQuery, int] = {}

    def update_node(self, name: str, node: Node | None) -> None:
        old = self._nodes.pop(name, None)
        if node:
            self._nodes[name] = node
        if not (old and node and (old.labels, old.taints) == (node.labels, node.taints)):
            self._domain_counts.clear()
        self.nodes_counted.refresh(name)

    def update_pod(self, pod_uid: str, placed: Placed | None) -> None:
        if old := self.placed.pop(pod_uid, None):
            for term in set(old.pod.constraints.anti_affinity):
                del self.anti_affinity[term][pod_uid]
                if not self.anti_affinity[term]:
                    del self.anti_affinity[term]
        if placed:
            self.placed[pod_uid] = placed
            for term in placed.pod.constraints.anti_affinity:
                self.anti_affinity.setdefault(term, {})[pod_uid] = placed
        self.pods_selected.refresh(pod_uid)

    def terms_against(self, pod: Pod) -> list[AntiAffinity]:
        """Returns the anti-affinity terms by which placed pods keep this one away."""
        return [term for term in self.anti_affinity if term.pods.selects(pod.ref.namespace, pod.labels)]

    def count_domains(self, query: SpreadQuery) -> int:
        if query not in self._domain_counts:
            if len(self._domain_counts) == _QUERIES_KEPT:
                self._domain_counts.clear()
            nodes = self.nodes_counted[query].values()
            self._domain_counts[query] = len({node.labels[query.spread.topology_key] for node in nodes})
        return self._domain_counts[query]

    def domain_of(self, name: str, topology_key: str) -> str | None:
        return node.labels.get(topology_key) if (node := self._nodes.get(name)) else None


def _selects(selector: PodSelector, placed: Placed) -> bool:
    return selector.selects(placed.pod.ref.namespace, placed.pod.labels)


def _counts(query: SpreadQuery, node: Node) -> bool:
    return (
        all(key in node.labels for key in query.topology_keys)
        and (not query.spread.honours_affinity or query.rules.select(node))
        and not (query.spread.honours_taints and query.rules.untolerated(node))
    )

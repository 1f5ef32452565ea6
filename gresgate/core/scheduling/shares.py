"""How much each namespace holds outside Slurm, in GPUs. A slice counts as its share of the GPU's memory slots."""

from collections import defaultdict
from collections.abc import Mapping

from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.topology import Placed


class Shares:
    """Adds up a node only when somebody asks, so a cluster with no caps and one busy namespace pays nothing."""

    def __init__(self, nodes: Mapping[str, NodeInfo], placed: Mapping[str, Placed]) -> None:
        self._nodes = nodes
        self._placed = placed
        self.changed: set[str] = set()  # the nodes that are to be added up again
        self._on_node: dict[str, list[tuple[tuple[str, str], float]]] = {}
        self._totals: defaultdict[tuple[str, str], float] = defaultdict(float)  # by namespace and pool, or by ""

    def of(self, namespace: str, pool: str = "") -> float:
        """Returns what the namespace holds in one pool, or in all."""
        while self.changed:
            self._add_up(self.changed.pop())
        return round(self._totals.get((namespace, pool), 0), 6)

    def forget(self, name: str) -> None:
        self.changed.discard(name)
        for key, share in self._on_node.pop(name, ()):
            self._totals[key] -= share

    def _add_up(self, name: str) -> None:
        self.forget(name)
        node = self._nodes[name]
        if node.record.spec.in_slurm:
            return
        held: defaultdict[str, float] = defaultdict(float)
        for allocation in node.record.spec.allocations:
            held[allocation.pod.namespace] += node.share_of(allocation)
        for pod_uid, places in node.assumed.items():
            held[self._placed[pod_uid].pod.ref.namespace] += sum(map(node.share_of, places))
        pools = {"", node.record.spec.pool}
        self._on_node[name] = [((namespace, pool), share) for namespace, share in held.items() for pool in pools]
        for key, share in self._on_node[name]:
            self._totals[key] += share

"""How much each namespace holds outside Slurm, in GPUs. A slice counts as its share of the GPU's memory slots."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gresgate.core.objects.records import interned
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.topology import Placed

_DIGITS = 6
_Holding = tuple[str, str, float]  # a namespace, a pool, and what the one holds of a node of the other


class Shares:
    """Keeps the totals current as nodes change, for adding up a large cluster would stall a cycle."""

    def __init__(self, placed: Mapping[str, Placed]) -> None:
        self._placed = placed
        self._on_node: dict[str, tuple[_Holding, ...]] = {}
        self._totals: dict[tuple[str, str], float] = {}  # by namespace and pool, or by "" for all pools

    def of(self, namespace: str, pool: str = "") -> float:
        """Returns what the namespace holds in one pool, or in all."""
        return round(self._totals.get((namespace, pool), 0), _DIGITS)

    def update(self, name: str, node: NodeInfo | None) -> None:
        """Takes in a change of what is allotted or assumed on a node, or its deletion."""
        before, after = self._on_node.pop(name, ()), tuple(self._holdings(node)) if node else ()
        if after:
            self._on_node[name] = after
        for holding in set(before).difference(after):
            self._add(holding, -1)
        for holding in set(after).difference(before):
            self._add(holding, 1)

    def _holdings(self, node: NodeInfo) -> Iterator[_Holding]:
        if node.record.spec.in_slurm:
            return
        held: defaultdict[str, float] = defaultdict(float)
        for allocation in node.record.spec.allocations:
            held[allocation.pod.namespace] += node.share_of(allocation)
        for pod_uid, places in node.assumed.items():
            held[self._placed[pod_uid].pod.ref.namespace] += sum(map(node.share_of, places))
        for namespace, share in held.items():
            yield interned((namespace, node.record.spec.pool, share))

    def _add(self, holding: _Holding, sign: int) -> None:
        namespace, pool, share = holding
        for key in {(namespace, ""), (namespace, pool)}:
            if round(total := self._totals.pop(key, 0) + sign * share, _DIGITS):
                self._totals[key] = total

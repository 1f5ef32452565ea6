"""The GpuPool resource, and which pool a node belongs to. Its CRD is generated from here."""

from collections.abc import Iterable
from typing import Literal

from gresgate.core.node import Node
from gresgate.core.records import Record, Resource
from gresgate.core.selectors import LabelSelector


class GpuPoolSpec(Record, frozen=True):
    """With `mig: Dynamic`, gresgate turns MIG on for the GPUs of the selected nodes and carves them."""

    node_selector: LabelSelector | None = None
    mig: Literal["Dynamic", "None"] = "None"


class GpuPool(Resource, frozen=True):
    """A set of GPU nodes that gresgate looks after."""

    spec: GpuPoolSpec = GpuPoolSpec()

    def selects(self, node: Node) -> bool:
        return self.spec.node_selector is not None and self.spec.node_selector.selects(node.labels)


def pool_of(node: Node, pools: Iterable[GpuPool]) -> GpuPool | None:
    """The oldest pool wins, so that a new pool never takes nodes from one that is in use."""
    selecting = (pool for pool in pools if pool.selects(node))
    return min(selecting, key=lambda pool: (str(pool.metadata.creation_timestamp), pool.key), default=None)

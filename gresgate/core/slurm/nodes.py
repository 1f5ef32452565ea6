"""Slurm's nodes, and which Kubernetes node each one is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuOrder, SlurmGpus
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node import Node
from gresgate.core.objects.records import Record


class SlurmNode(Record, frozen=True):
    name: str
    states: frozenset[str] = frozenset()
    gres: tuple[Gres, ...] = ()
    reason: str = ""
    features: tuple[str, ...] = ()
    slurmd_start_time: int = 0  # by the node's clock. A reconfigure starts slurmd again.

    @property
    def external(self) -> bool:
        return "EXTERNAL" in self.states

    @property
    def drained(self) -> bool:
        return "DRAIN" in self.states

    @property
    def busy(self) -> bool:
        return not self.states.isdisjoint(("ALLOCATED", "MIXED", "COMPLETING"))

    def gpus(self, order: GpuOrder | None, before: SlurmGpus | None) -> SlurmGpus:
        """Says how it numbers its GPUs. No job runs on an external node, so any order will do there."""
        types = [item.units for item in self.gres if item.name == "gpu"]
        if self.external:
            return SlurmGpus(sum(types), order or "PCI")
        # After a restart of slurmctld the time is missing until slurmd has registered again.
        start_time = self.slurmd_start_time or (before.slurmd_start_time if before else 0)
        return SlurmGpus(sum(types), order, start_time, is_mixed=len(types) > 1)


def ownership_markers(installation: str) -> tuple[str, str]:
    """Returns how the reason of our drains starts, and the feature of the nodes that we register."""
    return f"gresgate/{installation}:", f"gresgate-{installation}"


def labelled_name(node: Node) -> str | None:
    return next((node.labels[label] for label in names.SLURM_NAME_LABELS if node.labels.get(label)), None)


def goes_by(node: Node, slurm_name: str) -> bool:
    """Says whether the node has this name in Slurm.

    A label decides. Without one the names must be equal, though one side may leave out the domain.
    """
    if label := labelled_name(node):
        return label == slurm_name
    theirs = slurm_name.lower()
    return theirs in (node.name, _short(node.name)) or _short(theirs) == node.name


class NodeMap:
    def __init__(self, slurm_nodes: Mapping[str, SlurmNode], nodes: Iterable[Node]) -> None:
        self.slurm_nodes = slurm_nodes
        by_short_name = defaultdict(list)
        for name in slurm_nodes:
            by_short_name[_short(name)].append(name)
        matching = defaultdict(list)
        for node in nodes:
            for name in by_short_name.get(_short(labelled_name(node) or node.name), ()):
                if goes_by(node, name):
                    matching[name].append(node)
        # A name that two nodes answer to maps to neither, yet both may be Slurm's and are kept free of other pods.
        self.in_slurm = {node.name for found in matching.values() for node in found}
        self.nodes = {name: found[0] for name, found in matching.items() if len(found) == 1}
        self.slurm_names = {node.name: name for name, node in self.nodes.items()}


def _short(name: str) -> str:
    return name.partition(".")[0].lower()

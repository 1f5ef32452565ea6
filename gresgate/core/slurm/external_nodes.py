"""A Kubernetes node as a Slurm node that runs no slurmd."""

from typing import NamedTuple

from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.node import Node
from gresgate.core.objects.profiles import is_profile, parse_profile
from gresgate.core.slurm.nodes import SlurmNode, labelled_name


class ExternalNode(NamedTuple):
    name: str
    address: str  # without one, slurmctld stalls for seconds on a name that does not resolve
    cpus: int
    mebibytes: int
    gres: tuple[Gres, ...]
    features: tuple[str, ...]

    def matches(self, registered: SlurmNode) -> bool:
        """Says whether the registered node has at least this one's GRES.

        Counts that fall are taken for a passing fault, such as a device plugin's restart.
        """
        held = {(item.name, item.type): item.units for item in registered.gres}
        return all(held.get((item.name, item.type), 0) >= item.units for item in self.gres)


def external_node(node: Node, record: GpuNode | None, mig_gres: str, feature: str) -> ExternalNode | None:
    if node.labels.get(names.EXTERNAL_NODE) != "true" or not node.address or node.provisioned:
        return None
    static = [Gres("gpu", name.removeprefix(names.MIG_PREFIX), n) for name, n in node.advertised_slices.items()]
    gpus = len(record.status.gpus) if record and record.spec.whole_gpus else node.whole_gpus
    gres = (Gres("gpu", "", gpus), *static, Gres(mig_gres, "", _compute_slices(record) if record else 0))
    cpus, memory = node.allocatable.get("cpu", 1), node.allocatable.get("memory", 0)
    name = labelled_name(node) or node.name
    return ExternalNode(
        name, node.address, max(cpus, 1), max(memory // 2**20, 1), tuple(g for g in gres if g.units), (feature,)
    )


def _compute_slices(record: GpuNode) -> int:
    widest = {
        model.name: max((parse_profile(p.name).compute for p in model.profiles if is_profile(p.name)), default=0)
        for model in record.status.models
    }
    return sum(widest.get(gpu.model, 0) for gpu in record.status.gpus) if record.spec.carve else 0

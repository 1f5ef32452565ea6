"""Mirrors Kubernetes' nodes into Slurm: a cordon becomes a drain, and a labelled node an external node.

Watches: nodes, GpuNodes, Slurm's nodes, and the uninstall switch.
Decides: the next `Step` for a Slurm node, with `core.slurm.external_nodes`.
Writes: to Slurm, drains and their ends, and the registration and removal of external nodes.
"""

import logging
from enum import Enum, auto

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.slurm.external_nodes import ExternalNode, external_node
from gresgate.core.slurm.nodes import SlurmNode, ownership_markers
from gresgate.runtime.work import Work, run_all

log = logging.getLogger(__name__)


class Step(Enum):
    DRAIN = auto()
    UNDRAIN = auto()
    REGISTER = auto()
    UNREGISTER = auto()


class NodeStates:
    """Changes only our own drains, known by their reason, and our own nodes, known by a feature."""

    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._snapshot = cluster.snapshot
        self._slurm = slurm
        self._reason, self._feature = ownership_markers(slurm.installation)
        self._to_register: dict[str, ExternalNode] = {}
        self._surveys: Work[None] = Work("slurm-node-list", self._survey, workers=1)
        self._work = Work("slurm-nodes", self._reconcile, workers=2)

    async def run(self) -> None:
        async with (
            self._slurm.map.listeners.adding(lambda: self._surveys.add(None)),
            self._snapshot.nodes.watching(self._on_node),
            self._snapshot.gpu_nodes.watching(self._on_record),
            self._snapshot.switch_config.watching(self._on_node),
        ):
            await run_all(self._surveys, self._work)

    def _on_node(self, *_: object) -> None:
        self._surveys.add(None)

    def _on_record(self, record: GpuNode, old: GpuNode | None, _new: GpuNode | None) -> None:
        if old is None or (old.status.gpus, old.spec.whole_gpus) != (record.status.gpus, record.spec.whole_gpus):
            self._surveys.add(None)

    async def _survey(self, _: None) -> None:
        if (nodes := self._slurm.map.current) is None or self._slurm.map.trouble:
            return
        if self._snapshot.switches.uninstall:
            self._to_register = {}
        elif self._slurm.settings.register_nodes:
            gres, records = self._slurm.settings.mig_gres, self._snapshot.gpu_nodes
            wanted = (external_node(node, records.get(node.name), gres, self._feature) for node in self._snapshot.nodes)
            self._to_register = {node.name: node for node in wanted if node}
        self._work.add_all(self._to_register.keys() - nodes.slurm_nodes.keys())
        self._work.add_all(name for name, node in nodes.slurm_nodes.items() if self._step_for(node))

    async def _reconcile(self, name: str) -> None:
        api, nodes = self._slurm.api, self._slurm.map.current
        if nodes is None:
            return
        if name in nodes.slurm_nodes:
            # Read again, since an admin may have drained it after the last list.
            step = self._step_for(await api.node(name))
        else:
            step = Step.REGISTER if name in self._to_register else None
        if step is None:
            return
        match step:
            case Step.REGISTER:
                await api.register(self._to_register[name])
            case Step.UNREGISTER:
                await api.unregister(name)
            case Step.UNDRAIN:
                await api.undrain(name)
            case Step.DRAIN:
                await api.drain(name, f"{self._reason} out of service in Kubernetes")
        log.info("Slurm node %s: %s", name, step.name.lower())
        self._slurm.map.refresh_soon()

    def _step_for(self, node: SlurmNode) -> Step | None:
        nodes, wanted = self._slurm.map.current, self._to_register.get(node.name)
        if nodes is None or (node.reason and not node.reason.startswith(self._reason)):
            return None
        if self._feature in node.features and not (wanted and wanted.matches(node)):
            # An external node's GRES cannot be changed in place, so a changed one is removed and made again.
            if not node.drained:
                return Step.DRAIN
            return None if node.busy else Step.UNREGISTER
        peer = nodes.nodes.get(node.name)
        if self._slurm.settings.drain_cordoned and not self._snapshot.switches.uninstall:
            if peer is None:
                return None  # a Node that was deleted while cordoned is likely under repair
            if peer.cordoned:
                return None if node.drained else Step.DRAIN
        return Step.UNDRAIN if node.drained and node.reason else None

"""Labels Slurm's nodes, so that GPU pods without a job stay off them, and taints them if the admin wants that too.

Watches: nodes, Slurm's nodes, and the uninstall switch.
Decides: whether a node is one of Slurm's (`core.slurm.nodes`), or is about to be registered there.
Writes: the node's label and taint `gresgate.io/slurm`.
"""

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core import names
from gresgate.core.objects.node import Node
from gresgate.core.slurm.jobless import is_slurms
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.runtime.work import Work


class NodeLabels:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._work = Work("taints", self._reconcile, workers=4)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with (
            self._slurm.map.listeners.adding(self._on_all),
            snapshot.nodes.watching(self._on_node),
            snapshot.switch_config.watching(self._on_all),
        ):
            await self._work.run()

    def _on_node(self, node: Node, *_: object) -> None:
        self._work.add(node.name)

    def _on_all(self, *_: object) -> None:
        self._work.add_all(node.name for node in self._cluster.snapshot.nodes)

    async def _reconcile(self, name: str) -> None:
        snapshot, settings = self._cluster.snapshot, self._slurm.settings
        node, nodes = snapshot.nodes.get(name), self._slurm.map.current
        if node is None or nodes is None:
            return
        joining = settings.register_nodes and node.labels.get(names.EXTERNAL_NODE) == "true"
        label = (name in nodes.in_slurm or joining) and not snapshot.switches.uninstall
        taint = label and settings.taint_nodes
        if (label, taint) != (is_slurms(node), any(other.key == names.SLURM_TAINT for other in node.taints)):
            await self._write(name, label, taint)

    async def _write(self, name: str, label: bool, taint: bool) -> None:
        path = paths.named(paths.NODES, name)
        live = await self._cluster.kube.get(path, Json)  # the cache drops fields of other taints that must survive
        taints = [other for other in live["spec"].get("taints", ()) if other["key"] != names.SLURM_TAINT]
        if taint:
            taints.append({"key": names.SLURM_TAINT, "effect": "NoSchedule"})
        labels = {names.SLURM_LABEL: "true" if label else None}
        metadata = {"resourceVersion": live["metadata"]["resourceVersion"], "labels": labels}
        await self._cluster.kube.patch(path, {"metadata": metadata, "spec": {"taints": taints}}, Json)

"""Keeps a taint on Slurm's nodes, if the admin wants one, so that pods without a job stay off them."""

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.cluster.work import Work
from gresgate.core import names
from gresgate.core.node import Node
from gresgate.kube import paths
from gresgate.kube.client import Json


class Taints:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._work = Work("taints", self._reconcile, workers=2)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with (
            self._slurm.map.listeners.adding(self._on_map),
            snapshot.nodes.watching(self._on_node),
            snapshot.boards.watching(self._on_map),
        ):
            await self._work.run()

    def _on_node(self, node: Node, *_: object) -> None:
        self._work.add(node.name)

    def _on_map(self, *_: object) -> None:
        self._work.add_all(node.name for node in self._cluster.snapshot.nodes)

    async def _reconcile(self, name: str) -> None:
        node, nodes = self._cluster.snapshot.nodes.get(name), self._slurm.map.current
        if node is None or nodes is None:
            return
        wanted = self._slurm.settings.taint_nodes and name in nodes.in_slurm
        wanted &= not self._cluster.snapshot.switches.uninstall
        if wanted == any(taint.key == names.SLURM_TAINT for taint in node.taints):
            return
        path = paths.named(paths.NODES, name)
        live = await self._cluster.kube.get(path, Json)  # the cache drops fields of other taints that must survive
        taints = [taint for taint in live["spec"].get("taints", ()) if taint["key"] != names.SLURM_TAINT]
        if wanted:
            taints.append({"key": names.SLURM_TAINT, "effect": "NoSchedule"})
        patch = {"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}, "spec": {"taints": taints}}
        await self._cluster.kube.patch(path, patch, Json)

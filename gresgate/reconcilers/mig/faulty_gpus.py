"""Cordons a GPU that reports a fatal error, until it reports none.

Watches: the agents' reports.
Decides: `core.mig.cordons.with_faults`.
Writes: the cordons in a GpuNode, and an event on its Node.
"""

from gresgate.cluster import events
from gresgate.cluster.handles import Cluster
from gresgate.core.mig.cordons import with_faults
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.reasons import Reason, Verdict
from gresgate.runtime.work import Work


class FaultyGpus:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._last_sound: dict[str, GpuNode] = {}  # a GPU that is lost no longer says which one it is
        self._work = Work("faulty-gpus", self._reconcile, workers=2)

    async def run(self) -> None:
        async with self._cluster.snapshot.gpu_nodes.watching(self._on_record):
            await self._work.run()

    def _on_record(self, record: GpuNode, old: GpuNode | None, new: GpuNode | None) -> None:
        if new is None or not any(gpu.why_faulty for gpu in record.status.gpus):
            self._last_sound.pop(record.key, None)
            if not record.spec.cordons:
                return
        elif old:
            self._last_sound.setdefault(record.key, old)
        self._work.add(record.key)

    async def _reconcile(self, name: str) -> None:
        snapshot = self._cluster.snapshot
        if (record := snapshot.gpu_nodes.get(name)) is None:
            return
        before, cordons = record.spec.cordons, with_faults(record, self._last_sound.get(name, record))
        if cordons != before:
            await self._cluster.ledger.swap(record, cordons=cordons)
        for cordon in set(cordons) - set(before):
            node = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}
            verdict = Verdict(Reason.GPU_CORDONED, f"GPU {cordon.index} is cordoned: {cordon.why}")
            await events.record(self._cluster.kube, node, verdict, snapshot.now(), record.version)

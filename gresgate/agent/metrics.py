"""Exports which pod holds which slice, for a join with DCGM's metrics, which do not attribute carved slices."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gresgate.core.mig.gpu_node import GpuNode


class SliceOwners(Collector):
    def __init__(self, record: Callable[[], GpuNode | None]) -> None:
        self._record = record

    def collect(self) -> Iterator[GaugeMetricFamily]:
        # The last two are spelt as dcgm-exporter spells them, so that a join needs no renaming.
        labels = ["node", "gpu", "profile", "start", "pod_namespace", "pod_name", "UUID", "GPU_I_ID"]
        family = GaugeMetricFamily("gresgate_slice_owner", "1 for each slice that exists and is a pod's", labels=labels)
        if record := self._record():
            carved = {(piece.place, piece.pod_uid): piece for piece in record.status.slices}
            for a in record.spec.allocations:
                if piece := carved.get((a.place, a.pod.uid)):
                    owner = record.key, a.gpu, a.profile, str(a.start), a.pod.namespace, a.pod.name
                    family.add_metric([*owner, a.gpu, "" if piece.instance_id is None else str(piece.instance_id)], 1)
        yield family

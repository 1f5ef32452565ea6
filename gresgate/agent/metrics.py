"""Which pod holds which slice, for joining with DCGM's metrics, which do not attribute slices carved on demand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gresgate.core.errors import Invalid
from gresgate.core.gpu_node import GpuNode


class SliceOwners(Collector):
    def __init__(self, record: Callable[[], GpuNode | None]) -> None:
        self._record = record

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["node", "gpu", "profile", "start", "pod_namespace", "pod_name"]
        family = GaugeMetricFamily("gresgate_slice_owner", "1 for each slice that exists and is a pod's", labels=labels)
        if record := self._record():
            carved = {(piece.place, piece.pod_uid) for piece in record.status.slices}
            for a in record.spec.allocations:
                if (a.place, a.pod.uid) in carved:
                    family.add_metric([record.key, a.gpu, a.profile, str(a.start), a.pod.namespace, a.pod.name], 1)
        yield family


@contextmanager
def exporting(owners: SliceOwners, host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(owners)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise Invalid(f"cannot listen on {host}:{port}: {error.strerror}") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()

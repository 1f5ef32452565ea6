"""Says why a GPU pod of another scheduler waits, when Slurm has nodes that it is kept off.

Watches: the pods of other schedulers.
Decides: `core.slurm.jobless`.
Writes: nothing. It reports to the gate.
"""

import asyncio

from gresgate.cluster.handles import Cluster
from gresgate.config import SlurmSettings
from gresgate.core.objects.pod import Pod
from gresgate.core.slurm.jobless import is_jobless, is_kept_off, why_no_job
from gresgate.reconcilers.gate import Gate


class JoblessPods:
    def __init__(self, cluster: Cluster, settings: SlurmSettings, gate: Gate) -> None:
        self._cluster = cluster
        self._settings = settings
        self._gate = gate

    async def run(self) -> None:
        async with self._cluster.snapshot.other_pods.watching(self._on_pod):
            await asyncio.Future()

    def _on_pod(self, pod: Pod, *_: object) -> None:
        if pod.unschedulable and is_jobless(pod) and is_kept_off(pod):
            self._gate.report(pod, why_no_job(pod, pod.ref.namespace in self._settings.tenants))

"""Tells a GPU pod of another scheduler why it waits, when Slurm has nodes that it is kept off."""

from gresgate.cluster.handles import Cluster
from gresgate.cluster.work import Work
from gresgate.config import SlurmSettings
from gresgate.core.jobless import is_jobless, is_kept_off, why_no_job
from gresgate.core.pod import Pod
from gresgate.core.reasons import Reason, Verdict


class JoblessPods:
    def __init__(self, cluster: Cluster, settings: SlurmSettings) -> None:
        self._cluster = cluster
        self._settings = settings
        self._work = Work("jobless-pods", self._reconcile, workers=2)

    async def run(self) -> None:
        async with self._cluster.snapshot.other_pods.watching(self._on_pod):
            await self._work.run()

    def _on_pod(self, pod: Pod, *_: object) -> None:
        if is_jobless(pod) and is_kept_off(pod):
            self._work.add(pod.key)

    async def _reconcile(self, pod_uid: str) -> None:
        pod = self._cluster.snapshot.other_pods.get(pod_uid)
        if pod and pod.node:
            await self._cluster.pods.show(pod, Verdict(Reason.ADMITTED, f"Node {pod.node} is not one of Slurm's"))
        elif pod and pod.unschedulable:
            await self._cluster.pods.show(pod, why_no_job(pod, pod.ref.namespace in self._settings.tenants))

"""Reports to `gresgate uninstall` what is left of this installation.

Watches: the switches' ConfigMap, in which the command asks.
Decides: what is still ours in Kubernetes, in Slurm and in the clouds. Only the service can ask the last two.
Writes: the answer, into the same ConfigMap.
"""

from collections.abc import Iterable

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects import switches
from gresgate.core.report.loans import name_gpu
from gresgate.core.slurm.jobless import is_slurms
from gresgate.core.slurm.nodes import ownership_markers
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.providers.api import CloudError, Provider
from gresgate.runtime.work import Work
from gresgate.slurm.api import SlurmError

_NAMED = 20


class UninstallReport:
    def __init__(
        self, cluster: Cluster, slurm: SlurmCluster | None, providers: Iterable[Provider], installation: str
    ) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._providers = providers
        self._installation = installation
        self._work: Work[None] = Work("farewell", self._reconcile, workers=1)

    async def run(self) -> None:
        async with self._cluster.snapshot.switch_config.watching(lambda *_: self._work.add(None)):
            await self._work.run()

    async def _reconcile(self, _: None) -> None:
        cache = self._cluster.snapshot.switch_config
        config_map = cache.get(switches.NAME)
        if config_map is None or config_map.data.uninstall in ("", config_map.data.answered):
            return
        try:
            left = [*self._in_kubernetes(), *await self._in_slurm(), *await self._in_clouds()]
        except (SlurmError, CloudError) as error:
            left = [f"whatever cannot be seen now: {error}"]
        remaining = ", ".join(left[:_NAMED]) + (f" and {len(left) - _NAMED} more" if len(left) > _NAMED else "")
        answer = {"answered": config_map.data.uninstall, "remaining": remaining}
        patch = {"metadata": {"resourceVersion": str(config_map.version)}, "data": answer}
        await self._cluster.kube.patch(paths.named(cache.path, config_map.key), patch, Json)

    def _in_kubernetes(self) -> list[str]:
        snapshot = self._cluster.snapshot
        tainted = (node for node in snapshot.nodes if any(taint.key == names.SLURM_TAINT for taint in node.taints))
        return [
            *(what for record in snapshot.gpu_nodes for what in _left_on(record)),
            *(f"NodePoolClaim {claim.key}" for claim in snapshot.pool_claims),
            *(f"the taint on node {node.name}" for node in tainted),
            *(f"the label on node {node.name}" for node in snapshot.nodes if self._slurm and is_slurms(node)),
        ]

    async def _in_slurm(self) -> list[str]:
        if self._slurm is None:
            return []
        reason, feature = ownership_markers(self._installation)
        nodes, jobs = (await self._slurm.api.nodes()).values(), self._slurm.jobs.unended()
        return [
            *(["Slurm jobs that have not been read yet"] if jobs is None else (f"Slurm job {job.id}" for job in jobs)),
            *(f"the drain of Slurm node {node.name}" for node in nodes if node.reason.startswith(reason)),
            *(f"Slurm node {node.name}" for node in nodes if feature in node.features),
        ]

    async def _in_clouds(self) -> list[str]:
        pools = [pool for provider in self._providers for pool in await provider.pools()]
        return [f"cloud pool {pool.name}" for pool in pools if pool.tags.installation == self._installation]


def _left_on(record: GpuNode) -> list[str]:
    loans = [f"the loan of {name_gpu(record, loan.gpu)} of node {record.key}" for loan in record.spec.loans]
    are_whole = any(piece.is_whole for piece in (*record.spec.allocations, *record.status.slices))
    return loans or [f"the {'whole GPUs' if are_whole else 'slices'} of GpuNode {record.key}"]

"""Takes a GPU or a node out of service, for pods and for Slurm. No Slurm job is ever ended: it is waited for."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from gresgate.cluster.pods import eviction_of
from gresgate.commands.status import NoAnswer, ask_status
from gresgate.commands.terminal import some
from gresgate.commands.uninstall import Unfinished
from gresgate.core.errors import Invalid
from gresgate.core.mig.cordons import cordon_for, find_gpu
from gresgate.core.mig.gpu_node import Cordon, GpuNode
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.report.overview import NodeRow
from gresgate.core.report.status import Query
from gresgate.core.slurm.jobless import is_slurms
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Conflict, NotFound, Throttled

_POLL_SECONDS = 0.5
_MIRROR = "kubernetes.io/config.mirror"


async def cordon_gpu(kube: Kube, node: str, gpu: str, why: str) -> Cordon:
    def with_it(record: GpuNode) -> tuple[Cordon, ...]:
        found = find_gpu(record, gpu)
        old = record.spec.cordon_of(found.uuid)
        new = replace(old, why=why or old.why, by_fault=False) if old else cordon_for(record, found, why)
        return *(other for other in record.spec.cordons if other is not old), new

    if not (cordons := await _change_cordons(kube, node, with_it)):
        raise Invalid("the cluster's CRD of GpuNode knows no cordons; apply the chart's crds folder")
    return cordons[-1]


async def uncordon_gpu(kube: Kube, node: str, gpu: str) -> None:
    def without_it(record: GpuNode) -> tuple[Cordon, ...]:
        reported = {each.uuid for each in record.status.gpus}
        missing = [c for c in record.spec.cordons if c.gpu not in reported and gpu in (c.gpu, str(c.index))]
        if not missing and (fault := find_gpu(record, gpu).why_faulty):
            raise Invalid(f"GPU {gpu} of node {node} is still faulty: {fault}")
        uuid = missing[0].gpu if missing else find_gpu(record, gpu).uuid
        return tuple(cordon for cordon in record.spec.cordons if cordon.gpu != uuid)

    await _change_cordons(kube, node, without_it)


async def _change_cordons(kube: Kube, node: str, change: Callable[[GpuNode], tuple[Cordon, ...]]) -> tuple[Cordon, ...]:
    path = paths.named(paths.GPU_NODES, node)
    while True:
        if (record := await kube.find(path, GpuNode)) is None:
            raise Invalid(f"no GpuPool has a node {node!r}, so no agent hands out its GPUs; use `gresgate drain`")
        patch = {"metadata": {"resourceVersion": str(record.version)}, "spec": {"cordons": change(record)}}
        with suppress(Conflict):
            return (await kube.patch(path, patch, GpuNode)).spec.cordons


class Drain:
    def __init__(self, kube: Kube, node: str, force: bool, seconds: float | None, say: Callable[[str], object]) -> None:
        """With `force`, it also evicts the pods that no controller would make again."""
        self._kube = kube
        self._node = node
        self._force = force
        self._seconds = seconds
        self._say = say

    async def of_node(self) -> None:
        """Cordons the Node, which gresgate mirrors as a drain in Slurm, and waits until both have emptied it."""
        path = paths.named(paths.NODES, self._node)
        await self._kube.patch(path, {"spec": {"unschedulable": True}}, Json)

        async def remaining() -> list[str]:
            left = await self._evict(manifest for manifest in await self._pods() if not _stays_on_its_node(manifest))
            node, row = Node.of(await self._kube.get(path, NodeManifest)), await self._row()
            if not node.cordoned:
                raise Unfinished(f"somebody has uncordoned node {self._node}")
            if is_slurms(node) and not (row and row.drained_in_slurm):
                return [*left, "Slurm to show the node as drained"]
            if is_slurms(node) and row and row.runs_slurm_jobs is not False:
                left += {gpu.holder for gpu in row.gpus if gpu.holder} or ["Slurm's jobs"]
            return left

        await self._until_nothing(remaining)

    async def of_gpu(self, uuid: str) -> None:
        """Waits until nothing has the cordoned GPU, and Slurm can give it to no job."""

        async def remaining() -> list[str]:
            record = await self._kube.get(paths.named(paths.GPU_NODES, self._node), GpuNode)
            if (cordon := record.spec.cordon_of(uuid)) is None:
                raise Unfinished("somebody has uncordoned the GPU")
            users = {a.pod.uid for a in record.spec.allocations if a.gpu == uuid}
            users |= {piece.pod_uid for piece in record.status.slices if piece.gpu == uuid and piece.pod_uid}
            left = await self._evict(manifest for manifest in await self._pods() if manifest.metadata.uid in users)
            if left or users:
                return left or ["the agent to let go of it"]
            if not record.spec.slurm or cordon.job:
                return []
            row = await self._row()
            gpu = next((gpu for gpu in row.gpus if gpu.uuid == uuid), None) if row else None
            if row and row.drained_in_slurm and row.runs_slurm_jobs is False:
                return []
            return [
                gpu.holder if gpu and gpu.holder else f"a job to hold it in Slurm{cordon.note and ': '}{cordon.note}"
            ]

        await self._until_nothing(remaining)

    async def _until_nothing(self, remaining: Callable[[], Awaitable[list[str]]]) -> None:
        awaited = ""
        try:
            async with asyncio.timeout(self._seconds):
                while left := some(await remaining()):
                    if left != awaited:
                        self._say(f"Waiting for {(awaited := left)}")
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise Unfinished(f"it is cordoned, and not drained: still waiting for {awaited}") from None

    async def _evict(self, manifests: Iterable[PodManifest]) -> list[str]:
        """Asks for each pod's eviction, and returns what is still to go."""
        left = []
        for manifest in manifests:
            pod, why = Pod.of(manifest), ""
            if pod.kill_time is None and not (manifest.metadata.controller or self._force):
                why = " to end, for without --force a pod that has no controller is not evicted"
            elif pod.kill_time is None:
                try:
                    await self._kube.send("POST", paths.pod(pod.ref) + "/eviction", eviction_of(pod))
                except Throttled:
                    why = ", whose disruption budget forbids an eviction now"
                except (NotFound, Conflict):
                    continue
            left.append(f"pod {pod.ref}{why}")
        return left

    async def _pods(self) -> list[PodManifest]:
        selector = f"spec.nodeName={self._node},status.phase!=Succeeded,status.phase!=Failed"
        return await self._kube.all(paths.PODS, PodManifest, fieldSelector=selector)

    async def _row(self) -> NodeRow | None:
        with suppress(NoAnswer):
            return next(iter((await ask_status(self._kube, Query(node=self._node))).nodes), None)
        return None


def _stays_on_its_node(manifest: PodManifest) -> bool:
    controller = manifest.metadata.controller
    return _MIRROR in manifest.metadata.annotations or (controller is not None and controller.kind == "DaemonSet")

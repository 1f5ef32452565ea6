"""Takes gresgate out of a cluster, in an order that strands nothing. Each step can be repeated, so it can be resumed.

The service does the cleaning, so the chart is removed only afterwards. If it has been removed already, the command
runs the service's reconcilers itself.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gresgate.cluster.snapshot import OUR_PODS
from gresgate.commands.switches import SwitchClient
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.objects.pod import Pod
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Conflict, NotFound

_POLL_SECONDS = 0.25
_KILL_SECONDS = 5  # for a kubelet to kill what is left at the end of the grace period
STEPS = (
    "Remove the webhook, so that no new pod is gated",
    "End the pods that depend on gresgate",
    "Have the service give back its jobs, loans, drains, taints, slices and cloud pools",
    "Lift the policy that keeps GPU pods without a job off Slurm's nodes",
)


class Unfinished(Exception):
    pass


async def dependants(kube: Kube) -> list[Pod]:
    """Lists the pods that hold a job, a device or a pool, or wait for a scheduler that will be gone."""
    pods = [Pod.of(manifest) for query in OUR_PODS for manifest in await kube.all(paths.PODS, PodManifest, **query)]
    return [pod for pod in pods if not pod.finished and (pod.needs_job or pod.claim or pod.steered or not pod.node)]


class Uninstall:
    def __init__(self, kube: Kube, namespace: str, say: Callable[[str], object]) -> None:
        self._kube = kube
        self._switches = SwitchClient(kube, namespace)
        self._say = say
        self._awaited = ""

    async def plan(self) -> list[Pod]:
        if (await self._switches.read()).is_paused(time.time()):
            raise Unfinished("deletions are paused; run `gresgate resume` first")
        return await dependants(self._kube)

    async def run(self, end_pods: bool, seconds: float) -> None:
        await self._check_pods_may_end(end_pods)
        try:
            async with asyncio.timeout(seconds):
                self._say(STEPS[0])
                await self._remove(paths.named(paths.WEBHOOKS, "gresgate"))
                self._say(STEPS[1])
                await self._until_pods_have_gone(end_pods)
                self._say(STEPS[2])
                await self._until_nothing_remains()
                await self._until_pods_have_gone(end_pods)  # an API server may go on calling a webhook for a moment
                self._say(STEPS[3])
                await self._remove(paths.KEEP_OFF_SLURM)
        except TimeoutError:
            raise Unfinished(f"still waiting for {self._awaited}; run this again to go on") from None

    async def _check_pods_may_end(self, end_pods: bool) -> None:
        if await self.plan() and not end_pods:
            raise Unfinished("nothing was changed, for these pods must end first; end them, or add --end-pods")

    async def _remove(self, path: str) -> None:
        with suppress(NotFound):
            await self._kube.send("DELETE", path)

    async def _end(self, pod: Pod) -> None:
        if pod.kill_time is None:
            await self._kube.delete(paths.pod(pod.ref), uid=pod.key)

    async def _until_pods_have_gone(self, end_pods: bool) -> None:
        while pods := await dependants(self._kube):
            if not end_pods:
                raise Unfinished(f"pod {pods[0].ref} was admitted meanwhile; end it, or add --end-pods")
            for pod in pods:
                with suppress(NotFound, Conflict):
                    await self._end(pod)
            self._awaited = f"{len(pods)} pod(s) to stop, such as {pods[0].ref}"
            await asyncio.sleep(_POLL_SECONDS)

    async def _until_nothing_remains(self) -> None:
        self._awaited = "the service, which must be running, to answer"
        while True:
            await self._switches.set(uninstall=(question := secrets.token_hex(4)))
            while (seen := await self._switches.read()).answered != question:
                await asyncio.sleep(_POLL_SECONDS)
            if not seen.remaining:
                return
            if seen.remaining != self._awaited:
                self._say(f"  Left: {seen.remaining}")
            self._awaited = seen.remaining
            await asyncio.sleep(1)


class LateUninstall(Uninstall):
    """Cleans up after the chart was removed first. The service is gone, and so are the agents."""

    def __init__(
        self, kube: Kube, namespace: str, say: Callable[[str], object], reconcile: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(kube, namespace, say)
        self._reconcile = reconcile
        self.still_carved: list[str] = []
        self.still_fenced: list[str] = []

    async def plan(self) -> list[Pod]:
        return await dependants(self._kube)

    async def run(self, end_pods: bool, seconds: float) -> None:
        await self._check_pods_may_end(end_pods)
        async with self._switches.standing_in():
            steps = asyncio.ensure_future(super().run(end_pods, seconds))
            reconcilers = asyncio.ensure_future(self._reconcile())
            try:
                done, _ = await asyncio.wait((steps, reconcilers), return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                steps.cancel()
                reconcilers.cancel()
                await asyncio.wait((steps, reconcilers))

    async def _end(self, pod: Pod) -> None:
        """Deletes the pod, by force once its grace is over.

        A kubelet stops a pod's containers in time, but keeps the pod until an agent has unprepared its ResourceClaim.
        """
        await super()._end(pod)
        if pod.claim and pod.kill_time is not None and time.time() > pod.kill_time + _KILL_SECONDS:
            node = await self._kube.find(paths.named(paths.NODES, pod.node), NodeManifest)
            if node and Node.of(node).ready:
                await self._kube.delete(paths.pod(pod.ref), uid=pod.key, grace=0)

    async def _until_nothing_remains(self) -> None:
        """Removes the GpuNodes on which an agent has something to undo, and then waits for the rest to go.

        No agent will report that done, so these GpuNodes would stay for good. A fence that stays makes Slurm drain its
        node, and so keeps a carved GPU from the next job.
        """
        for record in await self._kube.all(paths.GPU_NODES, GpuNode):
            status = record.status
            ours = [piece for piece in status.slices if piece.pod_uid]
            is_switched = any((gpu.bus_id or gpu.turned_on) and not gpu.whole for gpu in status.gpus)
            if status.fenced:
                self.still_fenced.append(record.key)
            elif is_switched or not all(piece.is_whole for piece in ours):
                self.still_carved.append(record.key)
            if ours or is_switched or status.fenced:
                await self._remove(paths.named(paths.GPU_NODES, record.key))
        await super()._until_nothing_remains()

"""Takes gresgate out of a cluster, in an order that strands nothing. Each step can be repeated, so it can be resumed.

The service does the cleaning, so the chart is removed only afterwards.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from gresgate.console.switches import Panel
from gresgate.core import names
from gresgate.core.manifest import PodManifest
from gresgate.core.pod import Pod
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Conflict, NotFound

_POLL_SECONDS = 0.25
STEPS = (
    "Remove the webhook, so that no new pod is gated",
    "End the pods that depend on gresgate",
    "Have the service give back its jobs, drains, taints, slices and cloud pools",
)


class Unfinished(Exception):
    pass


async def dependants(kube: Kube) -> list[Pod]:
    """They hold a job, a slice or a pool, or wait for a scheduler that will be gone."""
    ours = await kube.all(paths.PODS, PodManifest, fieldSelector=f"spec.schedulerName={names.SCHEDULER}")
    pods = (Pod.of(manifest) for manifest in ours)
    return [pod for pod in pods if not pod.finished and (pod.needs_job or pod.claim or pod.steered or not pod.node)]


class Uninstall:
    def __init__(self, kube: Kube, namespace: str, say: Callable[[str], object]) -> None:
        self._kube = kube
        self._panel = Panel(kube, namespace)
        self._say = say
        self._awaited = ""

    async def plan(self) -> list[Pod]:
        if (await self._panel.read()).is_paused(time.time()):
            raise Unfinished("deletions are paused; run `gresgate resume` first")
        return await dependants(self._kube)

    async def run(self, end_pods: bool, seconds: float) -> None:
        if await self.plan() and not end_pods:
            raise Unfinished("nothing was changed, for these pods must end first; end them, or add --end-pods")
        try:
            async with asyncio.timeout(seconds):
                self._say(STEPS[0])
                with suppress(NotFound):
                    await self._kube.send("DELETE", paths.named(paths.WEBHOOKS, "gresgate"))
                self._say(STEPS[1])
                await self._until_pods_have_gone(end_pods)
                self._say(STEPS[2])
                await self._until_nothing_remains()
                await self._until_pods_have_gone(end_pods)  # an API server may go on calling a webhook for a moment
        except TimeoutError:
            raise Unfinished(f"still waiting for {self._awaited}; run this again to go on") from None

    async def _until_pods_have_gone(self, end_pods: bool) -> None:
        while pods := await dependants(self._kube):
            if not end_pods:
                raise Unfinished(f"pod {pods[0].ref} was admitted meanwhile; end it, or add --end-pods")
            for pod in pods:
                if pod.kill_time is None:
                    with suppress(NotFound, Conflict):
                        await self._kube.delete(paths.pod(pod.ref), uid=pod.key)
            self._awaited = f"{len(pods)} pod(s) to stop, such as {pods[0].ref}"
            await asyncio.sleep(_POLL_SECONDS)

    async def _until_nothing_remains(self) -> None:
        self._awaited = "the service, which must be running, to answer"
        while True:
            await self._panel.set(uninstall=(question := secrets.token_hex(4)))
            while (seen := await self._panel.read()).answered != question:
                await asyncio.sleep(_POLL_SECONDS)
            if not seen.remaining:
                return
            if seen.remaining != self._awaited:
                self._say(f"  Left: {seen.remaining}")
            self._awaited = seen.remaining
            await asyncio.sleep(1)

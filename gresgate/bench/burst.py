"""One burst of pods, timed from the first create until the last is bound, and what it costs."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gresgate.bench.fabric import for_each
from gresgate.cluster.cache import Cache
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.records import Resource
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.lab.api import pods_path
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.runtime.work import run_all

BOUND, RUNNING = "spec.nodeName!=", "status.phase=Running"
_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
_ON_A_PODS_WAY = ("pods", "resourceclaims", "gpunodes", "events")
PARTS = {
    "service": ("limit", "gresgate-0"),
    "api_server": ("apiserver",),
    "etcd": ("etcd",),
    "schedulers": ("default-scheduler", "scheduler-0"),
    "controllers": ("controller-manager",),
    "agents_and_kubelets": ("player",),
}


class Burst(NamedTuple):
    bound: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.bound / self.seconds


async def burst(kube: Kube, namespace: str, pods: Sequence[Json], longest: float, done: str = BOUND) -> Burst:
    """Creates the pods, in `namespace` or else each in its own, and times them until they match the selector `done`.

    A contender that is not through after `longest` seconds is rated by what it has done.
    """
    return (await timed_until_each(kube, namespace, pods, longest, [done]))[0]


async def timed_until_each(
    kube: Kube, namespace: str, pods: Sequence[Json], longest: float, stages: Sequence[str]
) -> list[Burst]:
    wanted = {pod["metadata"]["name"] for pod in pods}
    caches = [
        Cache.of_all(kube, pods_path(namespace) if namespace else paths.PODS, Resource, {"fieldSelector": stage})
        for stage in stages
    ]

    async def arrivals(cache: Cache[Resource]) -> Burst:
        missing, over = set(wanted), asyncio.Event()

        def on_pod(pod: Resource, *_: object) -> None:
            missing.discard(pod.key)
            if not missing:
                over.set()

        async with cache.watching(on_pod):
            with suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), longest)
        return Burst(len(wanted) - len(missing), time.monotonic() - began)

    watching = asyncio.create_task(run_all(*caches))
    try:
        for cache in caches:
            await cache.synced.wait()
        began = time.monotonic()
        timing = asyncio.gather(*map(arrivals, caches))
        await for_each(pods, lambda pod: kube.send("POST", pods_path(namespace or pod["metadata"]["namespace"]), pod))
        return await timing
    finally:
        watching.cancel()


async def clear(kube: Kube, namespace: str) -> None:
    """Deletes the pods, and waits until the control plane has cleaned up, so that the next burst is not slowed."""
    claims = paths.namespaced("resource.k8s.io/v1", namespace, "resourceclaims")
    pods = await kube.all(pods_path(namespace), Resource)
    await for_each(
        pods, lambda pod: kube.delete(paths.named(pods_path(namespace), pod.key), uid=pod.metadata.uid, grace=0)
    )

    async def no_claims() -> bool:
        return not (await kube.get(claims, Json, limit="1"))["items"]

    await until(no_claims, "the claims to go")


async def empty_ledgers(kube: Kube) -> None:
    used = [record.key for record in await kube.all(paths.GPU_NODES, GpuNode) if record.spec.allocations]
    await for_each(
        used, lambda name: kube.patch(paths.named(paths.GPU_NODES, name), {"spec": {"allocations": []}}, Resource)
    )


async def until(condition: Callable[[], Awaitable[bool]], what: str, seconds: float = 600, pause: float = 0.25) -> None:
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            raise LabError(f"waited {seconds:g} s for {what}")
        await asyncio.sleep(pause)


async def until_idle(lab: Lab, name: str = "gresgate-0") -> None:
    """Waits for a second in which the process uses less than a tenth of a core."""

    async def is_idle() -> bool:
        before = cpu_seconds(lab, name)
        await asyncio.sleep(1)
        return cpu_seconds(lab, name) - before < 0.1

    await until(is_idle, f"{name} to come to rest")


def api_writes(lab: Lab) -> Counter[str]:
    """Returns the API server's counts of writes, by resource.

    The scheduler's own events are in another group than ours.
    """
    lines = (
        line for line in lab.api.http.get("/metrics").text.splitlines() if line.startswith("apiserver_request_total")
    )
    writes: Counter[str] = Counter()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.labels["verb"] in _WRITES and sample.labels["resource"] != "leases":
                kind = "scheduler_events" if sample.labels["group"] == "events.k8s.io" else sample.labels["resource"]
                writes[kind] += int(sample.value)
    return writes


class Costs:
    """Counts the API writes and each component's CPU from now on."""

    def __init__(self, lab: Lab, parts: Mapping[str, Sequence[str]] = PARTS) -> None:
        self._lab, self._parts = lab, parts
        self._writes, self._cpu = api_writes(lab), self._cpu_by_part()

    def of_each(self, pods: int) -> dict[str, float]:
        """Returns the milliseconds of each part that runs, and the `writes`, for one pod."""
        cpu = {part: 1000 * (seconds - self._cpu[part]) / pods for part, seconds in self._cpu_by_part().items()}
        writes = api_writes(self._lab) - self._writes
        return cpu | {"writes": sum(writes[kind] for kind in _ON_A_PODS_WAY) / pods}

    def _cpu_by_part(self) -> dict[str, float]:
        return {
            part: sum(cpu_seconds(self._lab, name) for name in group if self._lab.processes.find(name))
            for part, group in self._parts.items()
        }


def cpu_seconds(lab: Lab, name: str = "gresgate-0") -> float:
    if (process := lab.processes.find(name)) is None:
        raise LabError(f"{name} has died; see {lab.processes.logs}")
    return float(sum(process.cpu_times()[:2]))

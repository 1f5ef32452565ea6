"""Nodes, ledgers and pods that exist only as objects, so that thousands fit on one machine."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from gresgate.core import names
from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNodeSpec, GpuNodeStatus, GpuState, Slice
from gresgate.core.objects.pod import PodRef
from gresgate.core.objects.records import Resource
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.lab.api import pods_path
from gresgate.lab.plan import POOL_LABEL
from gresgate.lab.played.host import RUNTIME
from gresgate.lab.played.models import MODELS
from gresgate.lab.user import container
from gresgate.webhook.mutation import mutated
from gresgate.webhook.needs import Needs

_T = TypeVar("_T")

MODEL, GPUS, WHOLE = MODELS["h100-80gb"].model, 8, "7g.80gb"
MIX = ("1g.10gb", "2g.20gb", "1g.10gb", "3g.40gb", "1g.10gb", "2g.20gb", "1g.10gb", WHOLE)
PODS_A_NODE = 21  # of the mix, whose eight pods take three GPUs
AT_ONCE = 32
NODE_GRACE_SECONDS = 86400  # for these nodes send no heartbeats


async def for_each(items: Iterable[_T], work: Callable[[_T], Awaitable[object]]) -> None:
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))


def node_names(count: int) -> list[str]:
    return [f"node-{number:04}" for number in range(count)]


def slice_pod(name: str, profile: str) -> Json:
    return {"metadata": {"name": name}, "spec": {"containers": [container({profile: 1})]}}


def as_admitted(pod: Json) -> Json:
    return mutated(pod, Needs(slices_in=("main",)), names.CLAIM_PREFIX + pod["metadata"]["name"])


async def create_pod(kube: Kube, pod: Json) -> Resource:
    return await kube.create(pods_path(pod["metadata"]["namespace"]), pod, Resource)


async def add_finished_pod(kube: Kube, pod: Json, node: str) -> None:
    """Creates a pod that has succeeded on the node. The webhook must be out of the way."""
    pod = as_admitted(pod)
    pod["spec"] |= {"nodeName": node, "schedulingGates": []}
    made = await create_pod(kube, pod)
    path = paths.named(pods_path(made.metadata.namespace), made.key)
    await kube.send("PATCH", f"{path}/status", {"status": {"phase": "Succeeded"}}, None, Patch.MERGE)


async def add_node(kube: Kube, name: str, more_labels: Mapping[str, str] = {}) -> None:
    """Creates a node and its GpuNode. gresgate must not be running, or it would make the GpuNode first."""
    resources = {"cpu": "192", "memory": "2Ti", "pods": "250"}
    status = {
        **dict.fromkeys(("capacity", "allocatable"), resources),
        "conditions": [{"type": "Ready", "status": "True"}],
        "nodeInfo": {"bootID": "boot", "containerRuntimeVersion": RUNTIME},
    }
    labels = {"kubernetes.io/hostname": name, POOL_LABEL: "dynamic", **more_labels}
    await kube.send("POST", paths.NODES, {"metadata": {"name": name, "labels": labels}, "status": status})
    kind = {"apiVersion": f"{names.GROUP}/{names.VERSION}", "kind": "GpuNode", "metadata": {"name": name}}
    await kube.send("POST", paths.GPU_NODES, {**kind, "spec": GpuNodeSpec("mig", carve=True, in_slurm=False)})
    await report_slices(kube, name, ())


async def fill_node(kube: Kube, name: str, make: Callable[[str, str, str], Json]) -> None:
    """Gives each GPU of the node one running pod. The webhook must be out of the way."""
    allocations = []
    for gpu in _gpus(name):
        pod = as_admitted(make(f"{name}-{gpu.index}", WHOLE, name))
        pod["spec"] |= {"nodeName": name, "schedulingGates": []}
        made = await create_pod(kube, pod)
        ref, claim = PodRef(made.metadata.namespace, made.key, made.metadata.uid), names.CLAIM_PREFIX + made.key
        allocations.append(Allocation(gpu.uuid, WHOLE, 0, MODEL.slots, ref, ("main",), claim, ref.uid[:12]))
    await kube.patch(paths.named(paths.GPU_NODES, name), {"spec": {"allocations": allocations}}, Resource)
    await report_slices(kube, name, allocations)


async def report_slices(kube: Kube, name: str, allocations: Iterable[Allocation]) -> None:
    slices = tuple(Slice(a.gpu, a.profile, a.start, a.size, a.pod.uid, prepared=True) for a in allocations)
    status = GpuNodeStatus("boot", surveyed=True, models=(MODEL,), gpus=_gpus(name), slices=slices)
    await kube.patch(paths.named(paths.GPU_NODES, name) + "/status", {"status": status}, Resource)


def _gpus(node: str) -> tuple[Gpu, ...]:
    uuids = (f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}.{index}')}" for index in range(GPUS))
    return tuple(Gpu(name, index, MODEL.name, GpuState.READY) for index, name in enumerate(uuids))

"""Checks of the GPU nodes."""

from collections.abc import AsyncIterator, Sequence

from gresgate.console.doctor.findings import Finding, Result, some
from gresgate.core.gpu_node import GpuNode
from gresgate.core.gpu_pool import GpuPool
from gresgate.core.manifest import PodManifest
from gresgate.core.node import Node
from gresgate.core.runtimes import cdi_support
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import NotServed

_RIVALS = {"nvidia-device-plugin-daemonset": "device-plugin", "nvidia-mig-manager": "mig-manager"}


async def gpu_nodes(kube: Kube, nodes: Sequence[Node]) -> AsyncIterator[Finding]:
    """Until a GpuPool says which nodes are carved, every GPU node might be, and a fault is only a warning."""
    try:
        pools, records = await kube.all(paths.GPU_POOLS, GpuPool), await kube.all(paths.GPU_NODES, GpuNode)
    except NotServed:
        pools, records = [], []
    carved = {record.key for record in records if record.spec.carve}
    might_be = [
        node for node in nodes if node.whole_gpus or node.advertised_slices or "nvidia.com/gpu.present" in node.labels
    ]
    chosen = [node for node in nodes if node.name in carved] if carved else might_be
    fault: Result = "failure" if carved else "warning"

    if lacking := [node.name for node in chosen if cdi_support(node.runtime) == "none"]:
        fix = "To carve them, use containerd 2, containerd 1.7 with enable_cdi = true, or CRI-O 1.24 or later."
        yield Finding("runtimes", fault, f"The runtime cannot do CDI on {some(lacking)}", fix)
    elif not carved and (optional := [node.name for node in chosen if cdi_support(node.runtime) == "optional"]):
        fix = "Set enable_cdi = true for containerd's CRI plugin."
        yield Finding("runtimes", "warning", f"containerd 1.7 has CDI off by default on {some(optional)}", fix)
    else:
        yield Finding("runtimes", "ok", f"{len(chosen)} GPU node(s) can do CDI")

    rivals = await kube.all(paths.PODS, PodManifest, labelSelector=f"app in ({','.join(_RIVALS)})")
    clashes = [pod for pod in rivals if pod.spec.node_name in {node.name for node in chosen}]
    for app in sorted({pod.metadata.labels["app"] for pod in clashes}):
        where = {pod.spec.node_name for pod in clashes if pod.metadata.labels["app"] == app}
        fix = (
            f"On each node to be carved: kubectl label node NODE nvidia.com/gpu.deploy.{_RIVALS[app]}=false --overwrite"
        )
        yield Finding("gpu-operator", fault, f"NVIDIA's {_RIVALS[app]} runs on {some(where)}", fix)
    if not clashes:
        yield Finding("gpu-operator", "ok", "No device plugin or mig-manager is in the way")

    if silent := [record.key for record in records if record.spec.carve and not record.status.boot_id]:
        fix = "See that the DaemonSet gresgate-agent runs there: check the chart value agent.nodeSelector."
        yield Finding("agents", "failure", f"No agent has reported on {some(silent)}", fix)
    if troubled := [record for record in records if record.spec.carve and record.status.problem]:
        message = f"{some([record.key for record in troubled])} cannot carve"
        yield Finding("agents", "failure", message, troubled[0].status.problem)
    for pool in pools:
        if pool.status and pool.status.problem:
            yield Finding(
                "pools", "warning", f"GpuPool {pool.key}: {pool.status.problem}", f"kubectl edit gpupool {pool.key}"
            )

"""Checks of the GPU nodes. Until a GpuPool says which the agent serves, any might be, and a fault is only a warning."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence

from gresgate.commands.doctor.findings import Finding, Result
from gresgate.commands.terminal import some
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeStatus, GpuState
from gresgate.core.mig.rivals import RIVALS, Rival
from gresgate.core.mig.runtimes import cdi_support
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.profiles import usual_spelling
from gresgate.core.objects.quantities import amount
from gresgate.core.objects.records import Record, Resource
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import NotServed

_VALIDATOR = "nvidia.com/gpu.deploy.operator-validator"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class _QuotaSpec(Record, frozen=True):
    hard: dict[str, str] = {}


class Quota(Resource, frozen=True):
    spec: _QuotaSpec = _QuotaSpec()


async def gpu_nodes(kube: Kube, nodes: Sequence[Node]) -> AsyncIterator[Finding]:
    try:
        pools, records = await kube.all(paths.GPU_POOLS, GpuPool), await kube.all(paths.GPU_NODES, GpuNode)
    except NotServed:
        pools, records = [], []
    for pool in pools:
        if pool.status and pool.status.problem:
            message = f"GpuPool {pool.key}: {pool.status.problem}"
            yield Finding("pools", "warning", message, f"kubectl edit gpupool {pool.key}")

    served = {record.key: record for record in records if record.spec.carve or record.spec.whole_gpus}
    chosen = [node for node in nodes if (node.name in served if served else _has_gpus(node))]
    if not chosen:
        fix = "To have a node checked: kubectl label node NODE nvidia.com/gpu.present=true"
        yield Finding("runtimes", "skipped", "No GPU node was found", fix)
        return
    for finding in (runtimes(chosen, served), *agents(chosen, served), *validators(chosen)):
        yield finding
    pods = await kube.all(paths.PODS, PodManifest, fieldSelector=_UNFINISHED)
    for finding in rivals(chosen, pods, "failure" if served else "warning"):
        yield finding
    if served:
        quotas = await kube.all("/api/v1/resourcequotas", Quota)
        for finding in (*whole_gpu_pods(chosen, pods), *quota_spellings(quotas)):
            yield finding


def runtimes(nodes: Sequence[Node], served: dict[str, GpuNode]) -> Finding:
    if lacking := [node.name for node in nodes if cdi_support(node.runtime) == "none"]:
        fix = "To carve them, use containerd 2, containerd 1.7 with enable_cdi = true, or CRI-O 1.24 or later."
        return Finding(
            "runtimes", "failure" if served else "warning", f"The runtime cannot do CDI on {some(lacking)}", fix
        )
    # Only an agent can read containerd's configuration, and what it finds wrong is its node's problem.
    unread = [n for n in nodes if not _has_reported(n, served.get(n.name)) or served[n.name].status.problem]
    if optional := [node.name for node in unread if cdi_support(node.runtime) == "optional"]:
        fix = "Set enable_cdi = true for containerd's CRI plugin."
        return Finding("runtimes", "warning", f"containerd 1.7 has CDI off by default on {some(optional)}", fix)
    return Finding("runtimes", "ok", f"{len(nodes)} GPU node(s) have a runtime version that can do CDI")


def agents(nodes: Sequence[Node], served: dict[str, GpuNode]) -> Iterator[Finding]:
    silent = []
    where_it_is: defaultdict[tuple[bool, str], list[str]] = defaultdict(list)
    for node in (node for node in nodes if node.name in served):
        if not _has_reported(node, served[node.name]):
            silent.append(node.name)
        elif problem := _problem(status := served[node.name].status):
            still_carves = not status.problem and any(gpu.state is GpuState.READY for gpu in status.gpus)
            where_it_is[still_carves, problem].append(node.name)
    if silent:
        fix = (
            "See that the DaemonSet gresgate-agent runs there: check the chart values agent.nodeSelector and "
            "agent.runtimeClassName."
        )
        yield Finding("agents", "failure", f"No agent has reported on {some(silent)} since the node booted", fix)
    for (still_carves, problem), where in where_it_is.items():
        if still_carves:
            yield Finding("gpus", "warning", f"A GPU is out of service on {some(where)}", problem)
        else:
            yield Finding("agents", "failure", f"{some(where)} cannot carve or hand out GPUs", problem)


def validators(nodes: Sequence[Node]) -> Iterator[Finding]:
    if where := [node.name for node in nodes if node.labels.get(_VALIDATOR) == "false"]:
        message = f"The GPU Operator's validator is off on {some(where)}, and DCGM and driver upgrades wait for it"
        fix = f"Set it up as in docs/nvidia.md, and: kubectl label node {_one_of(where)} {_VALIDATOR}=true --overwrite"
        yield Finding("gpu-validator", "warning", message, fix)


def rivals(nodes: Sequence[Node], pods: Sequence[PodManifest], fault: Result) -> list[Finding]:
    findings, unexplained = [], {node.name for node in nodes}
    pods = _on(nodes, pods)
    for rival in RIVALS:
        if where := {pod.spec.node_name for pod in pods if _is_pod_of(rival, pod)}:
            fix = f"On each node to be carved or shared: {rival.fix(_one_of(sorted(where)))}"
            findings.append(Finding("gpu-operator", fault, f"{rival.name} runs on {some(where)}", fix))
            unexplained -= where
    offering = [n.name for n in nodes if n.name in unexplained and (n.whole_gpus or any(n.advertised_slices.values()))]
    if offering:
        fix = "On each node to be carved or shared, find it with `kubectl describe node`, and keep its DaemonSet off."
        findings.append(Finding("gpu-operator", fault, f"A device plugin advertises GPUs on {some(offering)}", fix))
    return findings or [Finding("gpu-operator", "ok", "No device plugin, DRA driver or mig-manager is in the way")]


def whole_gpu_pods(served: Sequence[Node], pods: Sequence[PodManifest]) -> Iterator[Finding]:
    """Names the pods that a former device plugin has left on the agent's nodes."""
    others = (pod for pod in _on(served, pods) if pod.spec.scheduler_name != names.WHOLE_GPU_SCHEDULER)
    for pod in filter(_asks_for_a_whole_gpu, others):
        namespace, name = pod.metadata.namespace, pod.metadata.name
        message = f"Pod {namespace}/{name} has a device plugin's GPU on {pod.spec.node_name}, which is the agent's node"
        yield Finding("whole-gpus", "failure", message, f"Let it end, or: kubectl -n {namespace} delete pod {name}")


def quota_spellings(quotas: Sequence[Quota]) -> Iterator[Finding]:
    for quota in quotas:
        for key in quota.spec.hard:
            head, prefix, profile = key.partition(names.MIG_PREFIX)
            if (usual := head + prefix + usual_spelling(profile)) not in quota.spec.hard:
                namespace, name = quota.metadata.namespace, quota.metadata.name
                message = f"ResourceQuota {namespace}/{name} limits {key}, which no carved slice is counted as"
                yield Finding("quotas", "warning", message, f"Add {usual}: kubectl -n {namespace} edit quota {name}")


def _has_gpus(node: Node) -> bool:
    return bool(node.whole_gpus or node.advertised_slices) or "nvidia.com/gpu.present" in node.labels


def _has_reported(node: Node, record: GpuNode | None) -> bool:
    return record is not None and record.status.boot_id != "" and record.status.boot_id == node.boot_id


def _problem(status: GpuNodeStatus) -> str:
    if not status.gpus:
        return status.problem or "NVML lists no GPU; see that nvidia-smi does on the node"
    return status.problem or next((gpu.problem for gpu in status.gpus if gpu.problem), "")


def _on(nodes: Sequence[Node], pods: Sequence[PodManifest]) -> list[PodManifest]:
    node_names = {node.name for node in nodes}
    return [pod for pod in pods if pod.spec.node_name in node_names]


def _is_pod_of(rival: Rival, pod: PodManifest) -> bool:
    labelled = any(pod.metadata.labels.get(key) == value for key, value in rival.pod_labels)
    return labelled and (not rival.container or any(c.name == rival.container for c in pod.spec.containers))


def _asks_for_a_whole_gpu(pod: PodManifest) -> bool:
    containers = (*pod.spec.init_containers, *pod.spec.containers)
    return any(amount(c.resources.asked.get(name, 0)) for c in containers for name in names.WHOLE_GPUS)


def _one_of(node_names: Sequence[str]) -> str:
    return node_names[0] if len(node_names) == 1 else "NODE"

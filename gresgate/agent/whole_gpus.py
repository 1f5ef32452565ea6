"""Asks the kubelet which pods were given a whole GPU. NVML cannot tell, for such a pod may be idle."""

from pathlib import Path

import grpc

from gresgate.agent import protocol
from gresgate.core import names

_DRA_DRIVER = "gpu.nvidia.com"
_SECONDS = 5


def why_mig_must_wait(kubelet_dir: Path) -> str:
    """Says why MIG may not be turned on now, which would take the GPU from under such a pod. It blocks."""
    socket = kubelet_dir / "pod-resources/kubelet.sock"
    if not socket.exists():  # a kubelet makes it before it starts any pod, and leaves it behind
        return ""
    try:
        with grpc.insecure_channel(f"unix:{socket}", [protocol.NO_RETRIES]) as channel:
            ask = channel.unary_unary(
                protocol.LIST_POD_RESOURCES, protocol.Empty.serialize, protocol.PodResourcesList.deserialize
            )
            pods = ask(protocol.Empty(), timeout=_SECONDS).pod_resources
    except grpc.RpcError as error:
        return f"the kubelet does not say whether a pod has a whole GPU: {socket}: {error.code().name}"
    holders = sorted((pod.namespace, pod.name) for pod in pods if any(map(_has_gpu, pod.containers)))
    if not holders:
        return ""
    namespace, name = holders[0]
    return f"pod {namespace}/{name} has a whole GPU; let it end, or: kubectl -n {namespace} delete pod {name}"


def _has_gpu(container: protocol.ContainerResources) -> bool:
    resources = {devices.resource_name for devices in container.devices}
    drivers = {device.driver_name for claim in container.dynamic_resources for device in claim.claim_resources}
    return _DRA_DRIVER in drivers or not resources.isdisjoint(names.WHOLE_GPUS)

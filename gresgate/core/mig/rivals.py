"""Software that must not run on a carved node. Each hands out GPUs or slices that it finds, or destroys slices."""

from typing import NamedTuple


class Rival(NamedTuple):
    name: str
    program: str  # as the agent finds it among the node's processes
    pod_labels: tuple[tuple[str, str], ...]  # any one of them marks its pods
    node_label: str  # keeps it off a node
    otherwise: str = ""
    container: str = ""  # where its pods may also run without the part that matters

    def fix(self, node: str) -> str:
        label = f"kubectl label node {node} {self.node_label} --overwrite"
        return f"{label}; {self.otherwise}" if self.otherwise else label


_WITHOUT_OPERATOR = "without the GPU Operator, exclude the node in its DaemonSet's affinity"

RIVALS = (
    Rival(
        "NVIDIA's device plugin",
        "nvidia-device-plugin",
        (
            ("app", "nvidia-device-plugin-daemonset"),
            ("name", "nvidia-device-plugin-ds"),
            ("app.kubernetes.io/name", "nvidia-device-plugin"),
        ),
        "nvidia.com/gpu.deploy.device-plugin=false",
        _WITHOUT_OPERATOR,
    ),
    Rival(
        "NVIDIA's mig-manager",
        "nvidia-mig-manager",
        (("app", "nvidia-mig-manager"),),
        "nvidia.com/gpu.deploy.mig-manager=false",
    ),
    Rival(
        "NVIDIA's DRA driver",
        "gpu-kubelet-plugin",
        (("app", "nvidia-dra-driver-kubelet-plugin"), ("nvidia-dra-driver-gpu-component", "kubelet-plugin")),
        "nvidia.com/gpu.deploy.dra-driver=false",
        _WITHOUT_OPERATOR,
        container="gpus",
    ),
    Rival(
        "GKE's device plugin",
        "nvidia-gpu-device-plugin",
        (("k8s-app", "nvidia-gpu-device-plugin"),),
        "gke-no-default-nvidia-gpu-device-plugin=true",
        "give its node pool that label too",
    ),
)

"""The disk of the real node: how its kubelet, containerd and network plugin are set up."""

import json
from pathlib import Path

from gresgate.kube.client import Json
from gresgate.lab.plan import Plan
from gresgate.lab.processes import output_of
from gresgate.lab.site.images import BUSYBOX
from gresgate.lab.site.network import NODE_ADDRESS, POD_RANGE
from gresgate.lab.tools import container_runtime, tool

RUNTIME_CLASS = "nvidia"

_NVML = "/usr/local/nvidia/lib64"
# The kubelet would set these for the whole machine.
_SYSCTLS = {
    "vm/overcommit_memory": "1",
    "vm/panic_on_oom": "0",
    "kernel/panic": "10",
    "kernel/panic_on_oops": "1",
    "kernel/keys/root_maxkeys": "1000000",
    "kernel/keys/root_maxbytes": "25000000",
}
_CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.monitor.v1.cgroups"]
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
sandbox_image = "{image}"
disable_cgroup = {no_cgroups}
disable_apparmor = true
restrict_oom_score_adj = true  # lowering it takes CAP_SYS_RESOURCE, which root may lack in a container
cni = {{bin_dir = "{programs}", conf_dir = "{root}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {{runtime_type = "io.containerd.runc.v2"}}
{runtime_class} = {{runtime_type = "io.containerd.runc.v2", base_runtime_spec = "{root}/with-driver.json"}}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "address": NODE_ADDRESS,
    "healthzPort": 0,
    # Only the API server and the node's own pods can reach it.
    "authentication": {"anonymous": {"enabled": True}},
    "authorization": {"mode": "AlwaysAllow"},
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "failCgroupV1": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
}
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "ipam": {"type": "host-local", "subnet": POD_RANGE, "dataDir": "/run/cni"},
        }
    ],
}


def write_files(plan: Plan, images: list[Path], with_cgroups: bool) -> None:
    root, programs = plan.real_node_root, container_runtime() / "programs"
    containerd = {"root": root, "programs": programs, "image": BUSYBOX, "runtime_class": RUNTIME_CLASS}
    files = {
        "kubelet.json": json.dumps(_KUBELET | {"cgroupsPerQOS": with_cgroups}),
        "etc/containerd/config.toml": _CONTAINERD.format(**containerd, no_cgroups=json.dumps(not with_cgroups)),
        "etc/resolv.conf": "",
        "with-driver.json": json.dumps(_with_driver(root, json.loads(output_of(programs / "ctr", "oci", "spec")))),
        "cni/pods.conflist": json.dumps(_NETWORK),
        # Rootless, runc goes on without cgroups.
        "bin/runc": f'#!/bin/sh\nexec {programs}/runc --rootless={json.dumps(not with_cgroups)} "$@"\n',
        **{f"proc/sys/{name}": value for name, value in _SYSCTLS.items()},
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for folder in ("var/lib", "etc.work", "images"):
        (root / folder).mkdir(parents=True)
    (logs := plan.home / "logs" / plan.shape.real_node).mkdir(parents=True)
    (root / "var/log").symlink_to(logs)
    (root / "bin/runc").chmod(0o755)
    (root / "bin/kubelet").symlink_to(tool("kubelet"))
    for number, archive in enumerate(images):
        (root / f"images/{number}.tar").symlink_to(archive)


def _with_driver(root: Path, spec: Json) -> Json:
    """Adds to a container's base spec what NVIDIA's runtime would: the driver's library, and its files in /proc."""
    del spec["process"]["rlimits"]
    spec["process"]["env"] = [f"LD_LIBRARY_PATH={_NVML}"]
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    spec["mounts"].append({"source": str(root / "nvml"), "destination": _NVML, "type": "bind", "options": ["rbind"]})
    hook = {"path": "/bin/sh", "args": ["sh", str(Path(__file__).with_name("driver.sh")), str(root)]}
    return spec | {"hooks": {"createContainer": [hook]}}

"""A node with a real kubelet, containerd and runc, and `gresgate agent` on the stand-in NVML."""

import ctypes
import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

from gresgate.kube import paths
from gresgate.lab import debian
from gresgate.lab.cache import cached
from gresgate.lab.plan import NAMESPACE, POOL_LABEL
from gresgate.lab.played import host
from gresgate.lab.processes import output_of, wait_for
from gresgate.lab.tools import KUBERNETES, conda_packages
from tests.support.fake_nvml import fake_nvml

NAME, IMAGE = "real", "busybox:lab"
_ADDRESS = "192.0.2.1"  # on the private loopback device, for the kubelet refuses 127.0.0.1
_CLONE_NEWNET = 0x40000000
_SYSCTLS = {"vm/overcommit_memory": "1", "kernel/panic": "10", "kernel/panic_on_oops": "1"}
_CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.monitor.v1.cgroups"]
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
cdi_spec_dirs = ["{root}/run/cdi"]
sandbox_image = "{image}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni = {{conf_dir = "{root}/cni"}}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "address": "127.0.0.1",
    "healthzPort": 0,
    "cgroupsPerQOS": False,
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


def why_no_real_kubelet():
    if os.geteuid() != 0:
        return "it needs root"
    missing = [name for name in ("ip", "unshare", "findmnt") if not shutil.which(name)]
    return f"it needs {', '.join(missing)}" if missing else debian.why_no_packages()


def programs():
    def fill(root):
        debian.unpack("trixie", ("containerd", "runc", "busybox-static"), root)
        for name in ("bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr", "sbin/runc"):
            debian.relocate(root / "usr" / name, root, root / "programs" / Path(name).name)

    return cached("containerd", fill), conda_packages("kubelet", f"kubernetes-node={KUBERNETES}")


@contextmanager
def private_network():
    """For this thread and the programs that it starts. Nothing outside can be reached, and nothing is exposed."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as original:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            output_of("ip", "link", "set", "lo", "up")
            output_of("ip", "address", "add", _ADDRESS, "dev", "lo")
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0


class RealNode:
    def __init__(self, lab):
        self.lab, self.root = lab, lab.plan.runtime / "private/node"
        self.nvml = fake_nvml(self.root / "proc")
        self._runtime, self._kubelet = programs()
        self._write_files()

    def boot(self):
        boot_id, library = host.boot(self.root).boot_id(), self.root / "libcuda.so.1"
        mount = {"hostPath": str(library), "containerPath": "/usr/lib/libcuda.so.1", "options": ["ro", "bind"]}
        edits = {"deviceNodes": [{"path": "/dev/nvidiactl", "hostPath": "/dev/null"}], "mounts": [mount]}
        toolkit = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "containerEdits": edits}
        (self.root / "etc/cdi/nvidia.json").write_text(json.dumps(toolkit))
        (self.root / "run/cdi").mkdir(parents=True)
        path = f"{self.root}/bin:{self._runtime}/programs:{os.environ['PATH']}"
        namespaces = ("--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc")
        script = ("sh", Path(__file__).with_name("node.sh"), self.root, NAME, _ADDRESS, f"{POOL_LABEL}=dynamic")
        self.lab.processes.launch("node", ["unshare", *namespaces, *script], {"PATH": path})
        self.lab.processes.wait_for("node", lambda: self._is_ready(boot_id))

    def start_agent(self):
        api = self.lab.api
        kubeconfig = api.write_kubeconfig(
            self.root / "agent.kubeconfig", api.token_for(NAMESPACE, "gresgate-agent", NAME)
        )
        options = {"node": NAME, "kubeconfig": kubeconfig, "root": self.root, "kubelet-dir": self.root / "kubelet"}
        command = [sys.executable, "-m", "gresgate", "agent", *(f"--{key}={value}" for key, value in options.items())]
        self.lab.processes.launch("agent", command, self.nvml.environment)

    def crash(self):
        self.lab.processes.stop("agent")
        if node := self.lab.processes.find("node"):
            for first in node.children():
                first.kill()  # and the kernel ends all the others before `unshare` hears of it
            wait_for(lambda: not self.lab.processes.find("node"), "the node to end")
        self.nvml.reboot()

    def _is_ready(self, boot_id):
        status = (self.lab.api.find(paths.named(paths.NODES, NAME)) or {}).get("status", {})
        ready = any((c["type"], c["status"]) == ("Ready", "True") for c in status.get("conditions", ()))
        return ready and status["nodeInfo"]["bootID"] == boot_id

    def _write_files(self):
        # As itself, so that the node authorizer decides when it may read a claim.
        kubeconfig = json.loads(self.lab.plan.kubeconfig.read_text())
        kubeconfig["users"][0]["user"] |= {"as": f"system:node:{NAME}", "as-groups": ["system:nodes"]}
        files = {
            "kubelet.kubeconfig": json.dumps(kubeconfig),
            "kubelet.json": json.dumps(_KUBELET),
            "etc/containerd/config.toml": _CONTAINERD.format(root=self.root, image=IMAGE),
            "cni/none.conflist": json.dumps({"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}),
            "bin/runc": f'#!/bin/sh\nexec {self._runtime}/programs/runc --rootless=true "$@"\n',  # makes no cgroups
            "libcuda.so.1": "",
            **{f"{folder}/.keep": "" for folder in ("var/lib", "var/log", "starts")},
            **{f"proc/sys/{name}": value for name, value in _SYSCTLS.items()},
        }
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        (self.root / "bin/runc").chmod(0o755)
        (self.root / "bin/kubelet").symlink_to(self._kubelet / "bin/kubelet")
        (self.root / "image.tar").write_bytes(_image((self._runtime / "usr/bin/busybox").read_bytes()))


def _image(busybox):
    layer = _archive({"busybox": busybox})
    config = {
        "architecture": output_of("dpkg", "--print-architecture").strip(),
        "os": "linux",
        "config": {"Cmd": ["/busybox", "sh", "-c", "trap exit TERM; sleep 86400 & wait"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    index = [{"Config": "config", "RepoTags": [IMAGE], "Layers": ["layer"]}]
    return _archive(
        {"layer": layer, "config": json.dumps(config).encode(), "manifest.json": json.dumps(index).encode()}
    )


def _archive(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()

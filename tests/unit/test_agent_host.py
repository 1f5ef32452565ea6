"""When the agent refuses to carve, and the CDI specs that it writes."""

import json
import re

import pytest
import yaml

from gresgate.agent.carver import Carver
from gresgate.agent.holdings import claim_of
from gresgate.core.mig.gpu_node import GpuNodeSpec, Place
from gresgate.lab.played import host as played
from gresgate.nvml.driver import Nvml
from tests.support.fake_nvml import fake_nvml
from tests.support.records import allocations_for, ready_node, slice_pod

POD = slice_pod({"1g.10gb": 2}, "0a1b")
WANTED = GpuNodeSpec("pool", True, False, allocations_for(POD, [Place("GPU-1", "1g.10gb", n, 1) for n in (0, 1)]))
CDI_ON = '[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true\n'
HOOK = {
    "hookName": "createContainer",
    "path": "/usr/bin/nvidia-cdi-hook",
    "args": ["nvidia-cdi-hook", "update-ldcache"],
}


@pytest.fixture
def host(tmp_path):
    return played.boot(tmp_path)


@pytest.fixture
def nvml(host):
    return fake_nvml(host.proc)


def write(host, files):
    for name, text in files.items():
        (host.root / name).parent.mkdir(parents=True, exist_ok=True)
        (host.root / name).write_text(text)


def reconcile(host, **node):
    return Carver(Nvml(host.proc), host).reconcile(WANTED, ready_node(**node), [claim_of(WANTED.allocations[0])])


@pytest.mark.parametrize(
    ("files", "runtime", "fix"),
    [
        ({"proc/7/cmdline": "/usr/bin/nvidia-device-plugin\0"}, played.RUNTIME, "deploy.device-plugin=false"),
        ({"proc/7/cmdline": "nvidia-mig-manager\0-v"}, played.RUNTIME, "deploy.mig-manager=false"),
        ({"proc/7/cmdline": "gpu-kubelet-plugin\0-v"}, played.RUNTIME, "deploy.dra-driver=false"),
        ({"proc/7/cmdline": "/usr/bin/nvidia-gpu-device-plugin\0"}, played.RUNTIME, "gke-no-default-nvidia"),
        ({}, "containerd://1.6.20", "use containerd 1.7"),
        ({}, "docker://24.0.1", "cannot do CDI"),
        ({}, "containerd://1.7.24", "set enable_cdi = true"),
        ({"etc/containerd/config.toml": CDI_ON.replace("true", "false")}, played.RUNTIME, "set enable_cdi = true"),
        ({"etc/containerd/config.toml": "["}, played.RUNTIME, "cannot tell"),
        ({"etc/cdi/nvidia.json": "{"}, played.RUNTIME, "nvidia-ctk cdi generate --mode=management"),
    ],
)
def test_nothing_is_carved_where_that_is_unsafe_and_the_fix_is_reported(host, nvml, files, runtime, fix):
    write(host, files)
    status, prepared = reconcile(host, runtime=runtime)
    assert (fix in status.problem, status.slices, prepared) == (True, (), {})
    assert status.gpus[0].problem == "GPU 0: MIG is off"


@pytest.mark.parametrize(
    ("files", "runtime"),
    [
        ({"proc/7/cmdline": "less\0nvidia-device-plugin"}, played.RUNTIME),
        ({"proc/7/cmdline": "compute-domain-kubelet-plugin\0"}, played.RUNTIME),
        ({}, "cri-o://1.30.1"),
        (
            {"etc/containerd/config.toml": 'imports = ["d/*.toml"]', "etc/containerd/d/a.toml": CDI_ON},
            "containerd://1.7.2",
        ),
    ],
)
def test_a_node_that_only_looks_unsafe_is_carved(host, nvml, files, runtime):
    write(host, files)
    status, prepared = reconcile(host, runtime=runtime)
    assert (status.problem, len(status.slices), len(prepared)) == ("", 2, 1)


def test_nvml_is_not_even_opened_during_a_driver_upgrade_and_the_slots_stay_taken(host, nvml):
    reconcile(host)
    nvml.fail("mismatch")
    status, _ = reconcile(host, labels={"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade"})
    assert (status.problem, len(status.slices), nvml.library.fakeOpened()) == (
        "paused while the driver is upgraded",
        2,
        0,
    )


def assert_valid_cdi(spec):
    """The rules of the CDI specification, 0.5.0."""
    assert spec.keys() == {"cdiVersion", "kind", "devices", "containerEdits"}
    assert re.fullmatch(r"[a-z][a-z0-9.-]*[a-z0-9]/[a-z][\w-]*[a-z0-9]", spec["kind"])
    assert tuple(map(int, spec["cdiVersion"].split("."))) >= (0, 5, 0)
    assert len({device["name"] for device in spec["devices"]}) == len(spec["devices"]) > 0
    assert all(re.fullmatch(r"[a-z0-9]([\w.:-]*[a-z0-9])?", device["name"]) for device in spec["devices"])
    for edits in (spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])):
        assert edits
        assert edits.keys() <= {"env", "deviceNodes", "hooks", "mounts"}
        assert all(line.index("=") > 0 for line in edits.get("env", ()))
        assert all(mount["hostPath"] and mount["containerPath"] for mount in edits.get("mounts", ()))
        for node in edits.get("deviceNodes", ()):
            assert node.keys() <= {
                "path",
                "hostPath",
                "type",
                "major",
                "minor",
                "fileMode",
                "permissions",
                "uid",
                "gid",
            }
            assert (node["path"][0], node.get("type", "c") in set("bcup")) == ("/", True)


def test_a_spec_is_valid_and_has_the_slices_devices_the_control_devices_and_the_drivers_libraries(host, nvml):
    toolkit = json.loads((host.root / "etc/cdi/nvidia.json").read_text()) | {"cdiVersion": "0.3.0"}
    toolkit["containerEdits"] |= {"hooks": [HOOK], "env": ["NVIDIA_VISIBLE_DEVICES=all"]}
    toolkit["containerEdits"]["deviceNodes"].append({"path": "/dev/nvidia-caps/nvidia-cap1"})
    write(host, {"run/cdi/nvidia.yaml": yaml.safe_dump(toolkit)})
    (devices,) = reconcile(host).prepared.values()
    spec = json.loads(next(host.cdi.glob("*.json")).read_text())
    assert_valid_cdi(spec)
    common = spec["containerEdits"]
    assert (common["hooks"], common["mounts"]) == ([HOOK], toolkit["containerEdits"]["mounts"])
    assert [node["path"] for node in common["deviceNodes"]] == ["/dev/nvidiactl", "/dev/nvidia-uvm"]
    assert common["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]
    kinds = sorted(path.rstrip("0123456789") for path in played.device_paths(host, devices["main"]))
    assert kinds == ["/dev/nvidia"] + ["/dev/nvidia-caps/nvidia-cap"] * 4


def toolkit_spec(kind, driver):
    """Shaped like a management spec, which has the control devices in its one device."""
    library = f"/usr/lib/libcuda.so.{driver}"
    nodes = [{"path": f"/dev/{name}"} for name in ("nvidia0", "nvidiactl", "nvidia-modeset")]
    devices = [{"name": "all", "containerEdits": {"deviceNodes": nodes}}]
    edits = {"mounts": [{"hostPath": library, "containerPath": library}]}
    return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": devices, "containerEdits": edits})


@pytest.mark.parametrize(
    "banner",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 07:14:19 UTC 2025\nGCC version: 12.2.0 ",
        "NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  580.65.06  Release Build  (builder@host)\n",
    ],
)
def test_only_the_toolkits_spec_for_the_running_driver_is_used(host, nvml, banner):
    stale = toolkit_spec("nvidia.com/gpu", "570.86.15")
    write(host, {"proc/driver/nvidia/version": banner, "etc/cdi/nvidia.json": stale})
    status, prepared = reconcile(host)
    assert ("nvidia.json is for driver 570.86.15, but 580.65.06 runs" in status.problem, prepared) == (True, {})

    write(host, {"run/cdi/nvidia.yaml": toolkit_spec("management.nvidia.com/gpu", "580.65.06")})
    assert reconcile(host).prepared
    common = json.loads(next(host.cdi.glob("*.json")).read_text())["containerEdits"]
    assert [mount["hostPath"] for mount in common["mounts"]] == ["/usr/lib/libcuda.so.580.65.06"]
    assert common["deviceNodes"] == [{"path": "/dev/nvidiactl"}]


@pytest.mark.parametrize(("profile", "has_it"), [("1g.24gb.gfx", True), ("1g.24gb", False)])
def test_only_a_graphics_slice_gets_the_modeset_device(host, profile, has_it):
    fake_nvml(host.proc, "rtx-pro-6000")
    write(host, {"etc/cdi/nvidia.json": toolkit_spec("management.nvidia.com/gpu", "580.65.06")})
    allocations = allocations_for(slice_pod({profile: 1}, "0a1b"), [Place("GPU-1", profile, 0, 3)])
    wanted, claim = GpuNodeSpec("pool", True, False, allocations), claim_of(allocations[0])
    _, prepared = Carver(Nvml(host.proc), host).reconcile(wanted, ready_node(), [claim])
    assert ("/dev/nvidia-modeset" in played.device_paths(host, prepared[claim]["main"])) == has_it

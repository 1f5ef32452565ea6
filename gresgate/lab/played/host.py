"""The files that an agent expects on its node, and the runtime's side of CDI."""

import json
import shutil
import uuid
from pathlib import Path

from gresgate.agent.host import Host

RUNTIME = "containerd://2.1.4"
_TOOLKIT_SPEC = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0"}]}}],
    "containerEdits": {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [{"path": "/dev/nvidiactl"}, {"path": "/dev/nvidia-uvm"}],
        "mounts": [
            {"hostPath": "/usr/lib/libcuda.so.1", "containerPath": "/usr/lib/libcuda.so.1", "options": ["ro", "bind"]}
        ],
    },
}


def boot(root: Path) -> Host:
    """Empties /run and draws a new boot id."""
    shutil.rmtree(root / "run", ignore_errors=True)
    files = {"proc/sys/kernel/random/boot_id": f"{uuid.uuid4()}\n", "etc/cdi/nvidia.json": json.dumps(_TOOLKIT_SPEC)}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Host(root)


def device_paths(host: Host, device_id: str) -> set[str] | None:
    """Returns the device nodes that a runtime would inject for this CDI device, or None if it would not find it."""
    kind, _, name = device_id.partition("=")
    for path in host.cdi.glob("*.json"):
        try:
            spec = json.loads(path.read_bytes())
        except FileNotFoundError:
            continue
        for device in spec["devices"]:
            if (spec["kind"], device["name"]) == (kind, name):
                return {node["path"] for node in device["containerEdits"]["deviceNodes"]}
    return None

"""What every container needs of the driver: its libraries, hooks and control devices.

They are taken from a CDI spec that NVIDIA's container toolkit wrote for this node, since only the toolkit knows where
this driver keeps them.
"""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gresgate.agent.host import Host

Json = dict[str, Any]

_FIX = (
    "on the node, run: nvidia-ctk cdi generate --mode=management --vendor=management.nvidia.com "
    "--output=/var/run/cdi/nvidia.yaml (docs/nvidia.md has it done at every boot)"
)
_KINDS = ("nvidia.com/gpu", "management.nvidia.com/gpu")  # the first has the graphics drivers' files too
_CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_GRAPHICS_DEVICES = ("/dev/nvidia-modeset",)
_LIBRARY = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.(\d+(?:\.\d+)+)$")
_LEAST_VERSION = (0, 5, 0)  # for device names that start with a digit
# Stops NVIDIA's runtime from adding the GPUs that the pod or its image names in this variable.
_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


class NoToolkitSpec(Exception):
    """No usable spec was found. The message has the fix."""


class ToolkitSpec(NamedTuple):
    path: Path
    kind: str
    driver: str  # the version of its libraries; empty if their names do not tell
    common: Json  # what each of our specs starts from
    graphics_nodes: list[Json]
    gpus: dict[str, Json]  # by UUID, the edits for each whole GPU, if it was written since the boot


def toolkit_spec(host: Host) -> ToolkitSpec:
    """Finds the spec for the running driver. One that an earlier driver left behind names libraries that are gone."""
    specs, running = _specs_on(host), host.driver_version()
    if not specs:
        raise NoToolkitSpec(f"NVIDIA's container toolkit has written no CDI spec; {_FIX}")
    usable = [spec for spec in specs if not running or spec.driver in ("", running)]
    if not usable:
        raise NoToolkitSpec(f"the CDI spec {specs[0].path} is for driver {specs[0].driver}, but {running} runs; {_FIX}")
    return min(usable, key=lambda spec: (not spec.driver, _KINDS.index(spec.kind)))


def _specs_on(host: Host) -> list[ToolkitSpec]:
    paths = (path for folder in host.toolkit_cdi for path in sorted(folder.glob("*nvidia*")))
    specs = []
    for path in paths:
        if path.suffix in (".json", ".yaml"):
            with suppress(OSError, ValueError, yaml.YAMLError, KeyError, TypeError, AttributeError):
                specs.append(_read(path, path.stat().st_mtime_ns, path.parent == host.cdi))
    return [spec for spec in specs if spec.kind in _KINDS]


@lru_cache(maxsize=8)
def _read(path: Path, _modified: int, of_this_boot: bool) -> ToolkitSpec:
    spec = yaml.safe_load(path.read_bytes())
    edits = spec["containerEdits"]
    devices = {str(device["name"]): device["containerEdits"] for device in spec.get("devices") or ()}
    nodes = {node["path"]: node for part in (edits, *devices.values()) for node in part.get("deviceNodes") or ()}
    environment = [line for line in edits.get("env") or () if not line.startswith(f"{_VISIBLE_DEVICES}=")]
    version = max(_LEAST_VERSION, tuple(map(int, spec["cdiVersion"].split("."))))
    ours = {
        "env": [*environment, f"{_VISIBLE_DEVICES}=void"],
        "deviceNodes": [nodes[p] for p in _CONTROL_DEVICES if p in nodes],
    }
    libraries = filter(None, (_LIBRARY.search(mount["hostPath"]) for mount in edits.get("mounts") or ()))
    return ToolkitSpec(
        path,
        spec["kind"],
        driver=next((library[1] for library in libraries), ""),
        common={"cdiVersion": ".".join(map(str, version)), "containerEdits": edits | ours},
        graphics_nodes=[nodes[p] for p in _GRAPHICS_DEVICES if p in nodes],
        gpus={name: own for name, own in devices.items() if of_this_boot and name.startswith("GPU-")},
    )

"""CDI specs: one a pod, with one device a container.

The driver's libraries, hooks and control devices are taken from the spec that NVIDIA's container toolkit wrote for
this node, since only the toolkit knows where this driver keeps them.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gresgate.agent.files import write_atomically
from gresgate.agent.holdings import Holding
from gresgate.agent.host import Host
from gresgate.core import names

Json = dict[str, Any]

KIND = f"{names.DRIVER}/slice"
NO_TOOLKIT_SPEC = (
    "NVIDIA's container toolkit has written no CDI spec; "
    "on the node, run: nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
)
_TOOLKIT_KINDS = ("nvidia.com/gpu", "management.nvidia.com/gpu")
_CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_LEAST_VERSION = (0, 5, 0)  # for device names that start with a digit
# Stops NVIDIA's runtime from adding the GPUs that the pod or its image names in this variable.
_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


def device_id(pod_uid: str, container: str) -> str:
    return f"{KIND}={pod_uid}-{container}"


class Specs:
    def __init__(self, host: Host) -> None:
        self._host = host

    def common(self) -> Json | None:
        """What every spec starts from, or None if the toolkit has written nothing."""
        paths = [
            p
            for folder in self._host.toolkit_cdi
            for p in sorted(folder.glob("*nvidia*"))
            if p.suffix in (".json", ".yaml")
        ]
        found = {}
        for path in reversed(paths):
            with suppress(OSError, ValueError, yaml.YAMLError, KeyError, TypeError, AttributeError):
                kind, common = _read_toolkit_spec(path, path.stat().st_mtime_ns)
                found[kind] = common
        return next((found[kind] for kind in _TOOLKIT_KINDS if kind in found), None)

    def write(self, slices: Sequence[Holding], common: Json) -> None:
        pod_uid = slices[0].pod.uid
        containers = dict.fromkeys(name for piece in slices for name in piece.containers)
        devices = [{"name": f"{pod_uid}-{name}", "containerEdits": _edits(slices, name)} for name in containers]
        write_atomically(self._path(pod_uid), msgspec.json.encode({**common, "kind": KIND, "devices": devices}))

    def keep_only(self, pod_uids: Collection[str]) -> None:
        for path in set(self._host.cdi.glob(self._path("*").name)) - set(map(self._path, pod_uids)):
            path.unlink(missing_ok=True)

    def _path(self, pod_uid: str) -> Path:
        return self._host.cdi / f"{names.DRIVER}-{pod_uid}.json"


def _edits(slices: Sequence[Holding], container: str) -> Json:
    devices = dict.fromkeys(device for piece in slices if container in piece.containers for device in piece.devices)
    return {
        "deviceNodes": [
            {"path": d.path, "type": "c", "major": d.major, "minor": d.minor, "fileMode": 0o666} for d in devices
        ]
    }


@lru_cache(maxsize=8)
def _read_toolkit_spec(path: Path, _modified: int) -> tuple[str, Json]:
    spec = yaml.safe_load(path.read_bytes())
    edits = spec["containerEdits"]
    everywhere = [edits, *(device["containerEdits"] for device in spec.get("devices") or ())]
    nodes = {node["path"]: node for part in everywhere for node in part.get("deviceNodes") or ()}
    environment = [line for line in edits.get("env") or () if not line.startswith(f"{_VISIBLE_DEVICES}=")]
    version = max(_LEAST_VERSION, tuple(map(int, spec["cdiVersion"].split("."))))
    ours = {
        "env": [*environment, f"{_VISIBLE_DEVICES}=void"],
        "deviceNodes": [nodes[p] for p in _CONTROL_DEVICES if p in nodes],
    }
    return spec["kind"], {"cdiVersion": ".".join(map(str, version)), "containerEdits": edits | ours}

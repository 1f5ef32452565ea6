"""Writes CDI specs: one for each pod, with one device for each container."""

from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from gresgate.agent.files import write_atomically
from gresgate.agent.holdings import Holding
from gresgate.agent.host import Host
from gresgate.agent.toolkit import Json, ToolkitSpec
from gresgate.core import names
from gresgate.core.objects.profiles import has_graphics

KIND = f"{names.DRIVER}/slice"


def device_id(pod_uid: str, container: str) -> str:
    return f"{KIND}={pod_uid}-{container}"


class Specs:
    def __init__(self, host: Host) -> None:
        self._host = host

    def write(self, slices: Sequence[Holding], toolkit: ToolkitSpec) -> None:
        pod_uid = slices[0].pod.uid
        containers = dict.fromkeys(name for piece in slices for name in piece.containers)
        devices = [
            {"name": f"{pod_uid}-{name}", "containerEdits": _edits(slices, name, toolkit)} for name in containers
        ]
        write_atomically(self._path(pod_uid), msgspec.json.encode({**toolkit.common, "kind": KIND, "devices": devices}))

    def remove(self, pod_uid: str) -> None:
        self._path(pod_uid).unlink(missing_ok=True)

    def keep_only(self, pod_uids: Collection[str]) -> None:
        for path in set(self._host.cdi.glob(self._path("*").name)) - set(map(self._path, pod_uids)):
            path.unlink(missing_ok=True)

    def _path(self, pod_uid: str) -> Path:
        return self._host.cdi / f"{names.DRIVER}-{pod_uid}.json"


def _edits(slices: Sequence[Holding], container: str, toolkit: ToolkitSpec) -> Json:
    own = [piece for piece in slices if container in piece.containers]
    devices = dict.fromkeys(device for piece in own for device in piece.devices)
    nodes = [{"path": d.path, "type": "c", "major": d.major, "minor": d.minor, "fileMode": 0o666} for d in devices]
    extras = [_extras(piece, toolkit) for piece in own if piece.is_whole]
    nodes += [node for more in extras for node in more.get("deviceNodes", ())]
    if extras or any(has_graphics(piece.profile) for piece in own):
        nodes += toolkit.graphics_nodes
    hooks = [hook for more in extras for hook in more.get("hooks") or ()]
    return {"deviceNodes": nodes, "hooks": hooks} if hooks else {"deviceNodes": nodes}


def _extras(gpu: Holding, toolkit: ToolkitSpec) -> Json:
    """Returns the /dev/dri nodes that the toolkit gives this whole GPU, and their hooks.

    A spec that has the GPU under another device file is stale, and its nodes may be another GPU's by now.
    """
    edits = toolkit.gpus.get(gpu.gpu, {})
    nodes = edits.get("deviceNodes") or []
    if not {device.path for device in gpu.devices} <= {node["path"] for node in nodes}:
        return {}
    return edits | {"deviceNodes": [node for node in nodes if node["path"].startswith("/dev/dri/")]}

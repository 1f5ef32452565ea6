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

    def keep_only(self, pod_uids: Collection[str]) -> None:
        for path in set(self._host.cdi.glob(self._path("*").name)) - set(map(self._path, pod_uids)):
            path.unlink(missing_ok=True)

    def _path(self, pod_uid: str) -> Path:
        return self._host.cdi / f"{names.DRIVER}-{pod_uid}.json"


def _edits(slices: Sequence[Holding], container: str, toolkit: ToolkitSpec) -> Json:
    own = [piece for piece in slices if container in piece.containers]
    devices = dict.fromkeys(device for piece in own for device in piece.devices)
    nodes = [{"path": d.path, "type": "c", "major": d.major, "minor": d.minor, "fileMode": 0o666} for d in devices]
    graphics = toolkit.graphics_nodes if any(has_graphics(piece.profile) for piece in own) else []
    return {"deviceNodes": nodes + graphics}

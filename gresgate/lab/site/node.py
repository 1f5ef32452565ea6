"""The node with a real kubelet, containerd and runc, on the stand-in NVML."""

import asyncio
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.lab.api import Api
from gresgate.lab.errors import LabError
from gresgate.lab.nvml.stand_in import NvmlStandIn
from gresgate.lab.plan import Plan
from gresgate.lab.processes import Processes, output_of
from gresgate.lab.site import cgroups, images
from gresgate.lab.site.node_files import RUNTIME_CLASS, write_files
from gresgate.lab.tools import container_runtime
from gresgate.nvml.driver import Nvml

_PROCESS = "node"


def why_no_real_node() -> str:
    missing = [name for name in ("cc", "ip", "findmnt", "setpriv") if not shutil.which(name)]
    return images.why_no_images() or (f"it needs {', '.join(missing)}" if missing else "")


def set_up(plan: Plan, processes: Processes, api: Api, archives: list[Path]) -> None:
    """Sets the node up, and returns when it is Ready, with the images loaded."""

    def is_ready() -> bool:
        conditions = (
            (api.find(paths.named(paths.NODES, plan.shape.real_node)) or {}).get("status", {}).get("conditions", ())
        )
        return any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)

    write_files(plan, archives, with_cgroups=bool(cgroups.own_cgroups()))
    processes.launch(_PROCESS, [sys.executable, "-m", "gresgate.lab.site.boot", plan.home])
    api.create("/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": RUNTIME_CLASS}, "handler": RUNTIME_CLASS})
    processes.wait_for(_PROCESS, is_ready, seconds=180)


def power_off(plan: Plan, processes: Processes) -> None:
    processes.stop(_PROCESS, with_descendants=True)
    cgroups.remove(plan)


class RealMachine:
    """The controls that a played Machine has, for the real node."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._root = plan.real_node_root
        self._processes = Processes(plan.home)
        self._gpus = NvmlStandIn(self._root / "nvml")

    async def crash(self, noticed: bool = False) -> None:
        """Crashes the node. Whether that is noticed is up to Kubernetes."""
        await asyncio.to_thread(power_off, self._plan, self._processes)
        self._gpus.reboot()

    async def boot(self) -> None:
        self._processes.start(_PROCESS)

    async def kill_containers(self, pod_uid: str) -> None:
        labels = f'labels."io.kubernetes.pod.uid"=={pod_uid},labels."io.cri-containerd.kind"==container'
        for container in await self._running(labels):
            await self._ctr("tasks", "kill", "--signal=SIGKILL", container)

    async def break_gpu(self, gpu: int) -> None:
        self._gpus.break_gpu(gpu)

    async def mend_gpus(self) -> None:
        for gpu in range(self._plan.shape.gpus):
            self._gpus.mend_gpu(gpu)

    async def slices(self) -> list[Json]:
        return [{key: piece[key] for key in ("gpu", "profile", "start", "size")} for piece in await self.instances()]

    async def instances(self) -> list[Json]:
        """Returns the slices, each with its GPU's UUID and its device files."""
        with (nvml := Nvml(self._root / "proc")).opened():
            return [
                {"gpu": card.index, "uuid": card.uuid, "profile": i.profile, "start": i.start, "size": i.size}
                | {"devices": [device.path for device in i.devices]}
                for card in nvml.cards()
                for i in sorted(card.instances, key=lambda instance: instance.start)
            ]

    async def devices(self) -> list[Json]:
        """Says, by Slurm's index, which GPUs have MIG on and whose containers have them."""
        users = await self._device_files() if self._processes.find(_PROCESS) else {}
        modes = {self._gpus.minor(gpu): self._gpus.mode(gpu) for gpu in range(self._plan.shape.gpus)}
        return [
            {"index": index, "mig": modes[minor] == "ON"}
            | {"pods": sorted(pod for pod, files in users.items() if f"/dev/nvidia{minor}" in files)}
            for index, minor in enumerate(sorted(modes))
        ]

    async def _device_files(self) -> dict[str, set[str]]:
        """Returns the device files that containerd gave the running containers of each pod."""
        files: dict[str, set[str]] = {}
        for container in await self._running('labels."io.cri-containerd.kind"==container'):
            with suppress(LabError):  # it has gone
                info = json.loads(await self._ctr("containers", "info", container))
                pod = "/".join(info["Labels"][f"io.kubernetes.pod.{key}"] for key in ("namespace", "name"))
                files.setdefault(pod, set()).update(node["path"] for node in info["Spec"]["linux"].get("devices", ()))
        return files

    async def _running(self, labels: str) -> set[str]:
        tasks = (row.split() for row in (await self._ctr("tasks", "list")).splitlines())
        running = {container for container, *_, status in tasks if status == "RUNNING"}
        return running.intersection((await self._ctr("containers", "list", "--quiet", labels)).split())

    async def _ctr(self, *words: str) -> str:
        place = (f"--address={self._root}/run/containerd/containerd.sock", "--namespace=k8s.io")
        return await asyncio.to_thread(output_of, container_runtime() / "programs/ctr", *place, *words)

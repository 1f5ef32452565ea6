"""One played node: its GPUs, the real agent, and a stand-in kubelet. Its public methods are the lab's controls."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from gresgate.agent.main import run_agent
from gresgate.agent.plugin import socket_in
from gresgate.cluster.cache import Cache
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuOrder, Place
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.kube.errors import Conflict, NotFound
from gresgate.lab.api import Api
from gresgate.lab.plan import NAMESPACE, STATIC_PROFILE, STATIC_SLICES, Plan, PlannedNode
from gresgate.lab.played import heartbeat, host
from gresgate.lab.played.gpus import EmulatedGpus
from gresgate.lab.played.kubelet import Kubelet
from gresgate.lab.played.models import MODELS
from gresgate.lab.played.pods import PlayedPod
from gresgate.lab.slurm.inventory import CPUS, MEBIBYTES
from gresgate.nvml.api import Mode

log = logging.getLogger(__name__)

_LOOPBACK = {"type": "InternalIP", "address": "127.0.0.1"}


class Machine:
    def __init__(self, plan: Plan, node: PlannedNode, kube: Kube, pods: Cache[PlayedPod]) -> None:
        self._plan = plan
        self._node = node
        self._kube = kube
        self._pods = pods
        self._root = plan.root_of(node.name)
        self._host = host.boot(self._root)
        self._count = plan.shape.gpus if node.count is None else node.count
        self._hardware = EmulatedGpus(node.name, MODELS[plan.shape.gpu_model], self._count)
        self._slurm_counts_by: GpuOrder = "DeviceFile"  # as the lab's gres.conf lists them
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def join(self, api: Api) -> None:
        with suppress(Conflict):  # the player has been restarted
            await self._kube.create(paths.NODES, self._manifest(), Json)
        api.write_kubeconfig(self._root / "kubeconfig", api.token_for(NAMESPACE, "gresgate-agent", self._node.name))
        await self.boot()

    async def leave(self) -> None:
        await self._end("heartbeat", "kubelet", "agent")
        with suppress(NotFound):
            await self._kube.send("DELETE", paths.named(paths.NODES, self._node.name))

    async def crash(self, noticed: bool = True) -> None:
        """Crashes the node. Unless it is `noticed`, the outage passes without the node's ever being NotReady."""
        await self._end("heartbeat", "kubelet", "agent")
        self._hardware.reload_driver(renumber=True)
        self._host = host.boot(self._root)
        if noticed:
            await self.set_ready(False)

    async def boot(self, agent: bool = True) -> None:
        await self.set_ready(
            True, {"nodeInfo": {"bootID": self._host.boot_id(), "containerRuntimeVersion": host.RUNTIME}}
        )
        if "kubelet" not in self._tasks:
            self._kubelet = Kubelet(self._kube, self._pods, self._node.name, socket_in(self._root), self._slices_of)
            self._begin("kubelet", self._kubelet.run())
        if agent:
            await self.start_agent()

    async def set_ready(self, ready: bool, status: Json | None = None) -> None:
        if ready:
            grace = self._plan.shape.node_grace_seconds
            self._begin("heartbeat", heartbeat.beat(self._kube, self._node.name, grace, lambda: self.set_ready(True)))
        else:
            await self._end("heartbeat")
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        condition = {"type": "Ready", "status": "True" if ready else "Unknown", "lastTransitionTime": now}
        condition["lastHeartbeatTime"] = now
        patch = {"status": {"conditions": [condition], **(status or {})}}
        with suppress(NotFound):
            await self._kube.patch(paths.named(paths.NODES, self._node.name) + "/status", patch, Json, Patch.STRATEGIC)

    async def start_agent(self, metrics_port: int = 0) -> None:
        if self._node.has_agent:
            kubeconfig, metrics_at = self._root / "kubeconfig", ("127.0.0.1", metrics_port) if metrics_port else None
            self._begin(
                "agent", run_agent(self._node.name, kubeconfig, self._hardware, self._host, self._root, metrics_at)
            )

    async def stop_agent(self) -> None:
        await self._end("agent")

    async def kill_containers(self, pod_uid: str) -> None:
        self._kubelet.kill_containers(pod_uid)

    async def break_gpu(self, gpu: int) -> None:
        await self.set_gpu(gpu, Mode.LOST.name)

    async def ask_for_reset(self, gpu: int) -> None:
        self._hardware.gpus[gpu].wants_reset = True

    async def mend_gpus(self) -> None:
        for gpu in self._hardware.gpus:
            if gpu.mode is Mode.LOST:
                gpu.mode = Mode.OFF

    async def slices(self) -> list[Json]:
        return [
            {"gpu": index, "profile": instance.profile, "start": instance.start, "size": instance.size}
            for index, gpu in enumerate(self._hardware.gpus)
            for instance in sorted(gpu.instances, key=lambda instance: instance.start)
        ]

    async def devices(self) -> list[Json]:
        """Says, by Slurm's index, which GPUs have MIG on and whose containers have them."""
        gpus = list(enumerate(self._hardware.gpus))
        if self._slurm_counts_by == "DeviceFile":
            gpus.sort(key=lambda numbered: numbered[1].minor)
        users = [(name, ",".join(seen.values())) for name, seen in self._kubelet.in_use()]
        return [
            {
                "index": index,
                "mig": gpu.mode is Mode.ON,
                "pods": sorted(name for name, seen in users if f"gpu{on_bus}/" in seen),
            }
            for index, (on_bus, gpu) in enumerate(gpus)
        ]

    async def containers(self) -> dict[str, dict[str, str]]:
        """Names the devices of each container of each pod that runs, with the GPUs numbered as on the bus."""
        return dict(self._kubelet.in_use())

    async def renumber(self, minors: list[int], slurm_counts_by: GpuOrder = "DeviceFile") -> None:
        """Gives the GPUs, in the order of the bus, these device files, as a boot may."""
        self._slurm_counts_by = slurm_counts_by
        self._hardware.set_minors(minors)

    async def replace_gpus(self, count: int, model: str = "") -> None:
        """Puts other GPUs into a node that is off."""
        self._hardware = EmulatedGpus(self._node.name, MODELS[model or self._plan.shape.gpu_model], count)

    async def set_switches(self, how: Literal["works", "in use", "needs reset", "hangs"]) -> None:
        for gpu in self._hardware.gpus:
            gpu.switch = how

    async def creations(self) -> int:
        return self._hardware.created

    async def reload_driver(self, renumber: bool = False) -> None:
        self._hardware.reload_driver(renumber)

    async def fail(self, calls: list[str]) -> None:
        self._hardware.failing = set(calls)

    async def set_gpu(self, gpu: int, mode: str, busy: bool = False) -> None:
        self._hardware.gpus[gpu].mode, self._hardware.gpus[gpu].busy = Mode[mode], busy
        self._hardware.gpus[gpu].instances = []

    async def carve_by_hand(self, gpu: int, profile: str, start: int, size: int, destroy: bool = False) -> None:
        place = Place(self._hardware.gpus[gpu].uuid, profile, start, size)
        with self._hardware.opened():
            self._hardware.enable_mig(place.gpu)
            (self._hardware.destroy if destroy else self._hardware.create)(place)

    def _slices_of(self, device_id: str) -> str | None:
        injected = host.device_paths(self._host, device_id)
        seen = {
            f"gpu{index}/{instance.profile}/{instance.start}": {device.path for device in instance.devices}
            for index, gpu in enumerate(self._hardware.gpus)
            for instance in gpu.instances
            if injected and instance.devices and injected >= {device.path for device in instance.devices}
        }
        if injected and not seen:
            files = {f"gpu{index}/whole": gpu.device.path for index, gpu in enumerate(self._hardware.gpus)}
            seen = {name: {path} for name, path in files.items() if path in injected}
        return ",".join(sorted(seen)) if injected == set().union(*seen.values()) else None

    def _manifest(self) -> Json:
        labels = {"kubernetes.io/hostname": self._node.name, "kubernetes.io/os": "linux"}
        resources = {"cpu": str(CPUS), "memory": f"{MEBIBYTES}Mi", "pods": "250"}
        if self._node.gpus == "whole":
            resources[self._node.resource] = str(self._count)
        elif self._node.gpus == "static":
            resources[names.MIG_PREFIX + STATIC_PROFILE] = str(STATIC_SLICES)
        return {
            "metadata": {"name": self._node.name, "labels": labels | self._node.labels},
            "spec": {"taints": self._node.taints},
            "status": {"capacity": resources, "allocatable": resources, "addresses": [_LOOPBACK]},
        }

    def _begin(self, part: str, work: Coroutine[Any, Any, None]) -> None:
        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                log.error("the %s of %s has died", part, self._node.name, exc_info=task.exception())

        if part in self._tasks:
            work.close()
        else:
            self._tasks[part] = asyncio.create_task(work)
            self._tasks[part].add_done_callback(report)

    async def _end(self, *parts: str) -> None:
        for part in parts:
            if task := self._tasks.pop(part, None):
                task.cancel()
                await asyncio.wait([task])

"""A node: the production agent on emulated GPUs, and a kubelet that is slow in the ways that a real one is."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from gresgate.agent.carver import Carver
from gresgate.agent.holdings import Claim
from gresgate.agent.loop import Agent, NotPrepared
from gresgate.kube import paths
from gresgate.kube.errors import KubeError
from gresgate.lab.played import host
from gresgate.lab.played.gpus import EmulatedGpus
from gresgate.lab.played.models import MODELS
from tests.simulation.api import Client
from tests.simulation.scheduler import HOSTNAME


class Container(NamedTuple):
    """A running pod, and what its device files open."""

    pod: dict
    instances: list
    gpus: list


class Machine:
    def __init__(self, world, node, hardware=None):
        self._world, self.name, self.is_carved = world, node.name, node.gpus != "whole"
        self.gpu_count = node.count
        self.hardware = hardware or EmulatedGpus(node.name, MODELS["h100-80gb"], node.count)
        self.containers = {}  # by the pod's UID
        self.client = Client(world.api, "agent", world.weather)
        self._agent = self._agent_task = None
        self._pods, self.boots, self._up = {}, 0, False
        resources = {node.resource: node.count} if node.gpus == "whole" else {}
        metadata = {"name": node.name, "labels": node.labels | {HOSTNAME: node.name}}
        status = {"allocatable": resources, "conditions": [{"type": "Ready", "status": "False"}]}
        world.write("POST", paths.NODES, {"metadata": metadata, "spec": {"taints": node.taints}, "status": status})
        self.boot()

    def boot(self):
        self.boots += 1
        self.hardware.reload_driver(renumber=True)
        self._up, self._host = True, host.boot(self._world.folder / self.name) if self.is_carved else None
        if self._host:
            (self._host.proc / "sys/kernel/random/boot_id").write_text(str(self.boots))
        self._report("True", nodeInfo={"bootID": str(self.boots), "containerRuntimeVersion": host.RUNTIME})
        self.start_agent()
        for pod in self._world.api.all("pods"):
            self.notice(pod)

    def crash(self, noticed=True):
        self.stop_agent()
        for task in self._pods.values():
            task.cancel()
        self._pods, self.containers, self._up = {}, {}, False
        if noticed:
            self._report("Unknown")

    def start_agent(self):
        if self._up and self._host and not self._agent:
            self._agent = Agent(self.client, self.name, self._carver())
            self._agent_task = self._world.spawn(self._run_agent())

    def _carver(self):
        return Carver(self.hardware, self._host)

    async def _run_agent(self):
        await self._agent.run()

    def stop_agent(self):
        if self._agent:
            self._agent_task.cancel()
            self._agent = None

    def notice(self, pod):
        if self._up and pod["spec"].get("nodeName") == self.name and pod["metadata"]["uid"] not in self._pods:
            self._pods[pod["metadata"]["uid"]] = self._world.spawn(self._run(pod))

    async def _run(self, pod):
        world, uid = self._world, pod["metadata"]["uid"]
        claims = [
            Claim(pod["metadata"]["namespace"], c["resourceClaimName"]) for c in pod["spec"].get("resourceClaims", ())
        ]
        if pod["status"]["phase"] != "Succeeded":
            await self._start(pod, claims)
            await world.until(lambda: world.is_deleted(pod) or uid in world.told_to_finish, pod)
            await asyncio.sleep(world.rng.choice((0, 0, 1, 3)))
            self.containers.pop(uid, None)
            for claim in claims:
                while not self._agent:
                    await asyncio.sleep(1)
                await self._agent.unprepare(claim)
            if not world.is_deleted(pod):
                world.write("PATCH", world.path_of(pod) + "/status", {"status": {"phase": "Succeeded"}})
        await world.until(lambda: world.is_deleted(pod), pod)
        world.write("DELETE", world.path_of(pod), {"gracePeriodSeconds": 0})

    async def _start(self, pod, claims):
        world = self._world
        while not world.is_deleted(pod):
            with suppress(NotPrepared, KubeError):
                if not claims or self._agent:
                    prepared = [await self._agent.prepare(claim) for claim in claims]
                    devices = [host.device_paths(self._host, i) for by_name in prepared for i in by_name.values()]
                    if None not in devices:
                        self.containers[pod["metadata"]["uid"]] = self._container(pod, set().union(*devices))
                        world.promises.on_start(self, pod)
                        world.write("PATCH", world.path_of(pod) + "/status", {"status": {"phase": "Running"}})
                        return
            await asyncio.sleep(2)

    def _container(self, pod, device_paths):
        gpus = [gpu for gpu in self.hardware.gpus if f"/dev/nvidia{gpu.minor}" in device_paths]
        instances = (instance for gpu in gpus for instance in gpu.instances if instance.devices)
        return Container(pod, [i for i in instances if device_paths >= {device.path for device in i.devices}], gpus)

    def _report(self, ready, **more):
        status = {"conditions": [{"type": "Ready", "status": ready}], **more}
        self._world.write("PATCH", f"{paths.NODES}/{self.name}/status", {"status": status})

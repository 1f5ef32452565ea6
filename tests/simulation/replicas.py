"""Replicas of the production service, less its listeners and its lease, and the scheduler that calls them."""

import asyncio
from contextlib import suppress

import msgspec

from gresgate.cluster.handles import Cluster
from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.objects.pod import Pod
from gresgate.extender.binder import Binder
from gresgate.extender.choice import Unfit
from gresgate.extender.chooser import Chooser
from gresgate.kube.errors import KubeError
from gresgate.reconcilers.leader import lead
from gresgate.runtime.work import run_all
from tests.simulation.api import Client
from tests.simulation.clock import now
from tests.simulation.outside import CloudClient, SlurmClient


class Replica:
    """Any number may lead at once, which is worse than a lease ever allows."""

    def __init__(self, world):
        self._world, self._tasks, self.leads = world, [], False
        self.clients = (
            Client(world.api, "gresgate", world.weather, self._wrote),
            *(kind(world, self._wrote) for kind in (SlurmClient, CloudClient)),
        )
        self.start()

    def start(self):
        kube, slurm, _ = self.clients
        self._cluster = Cluster(kube, Snapshot(kube, now))
        self.chooser = Chooser(self._cluster.snapshot)
        self._binder = Binder(self._cluster, self.chooser, slurm, self._world.settings.installation)
        self._tasks = [self._world.spawn(run_all(self._cluster.snapshot, self.chooser))]
        if self.leads:
            self.lead()

    def lead(self):
        _, slurm, cloud = self.clients
        settings, self.leads = self._world.settings, True
        if self._tasks:
            self._term = self._world.spawn(lead(self._cluster, settings.slurm and slurm, {"GKE": cloud}, settings))
            self._tasks.append(self._term)

    def follow(self):
        if self.leads and self._tasks:
            self._term.cancel()
        self.leads = False

    def crash(self, seconds=1):
        if self._tasks:
            for task in self._tasks:
                task.cancel()
            self._tasks, self.chooser.ready = [], False
            asyncio.get_running_loop().call_later(seconds, self.start)

    def bind(self, pod, node):
        async def bind():
            with suppress(Unfit, KubeError):
                await self._binder.bind(pod.ref, node)

        self._world.promises.on_bind_request(pod)
        self._tasks.append(task := self._world.spawn(bind()))
        return task

    def _wrote(self):
        if self._world.is_fatal_write():
            self.crash()


class Scheduler:
    """As the real one, it gives up on a slow bind and tries again, and a refused pod waits for a change to it."""

    def __init__(self, world):
        self._world, self._pods = world, set()

    def notice(self, pod):
        if not pod["spec"].get("schedulingGates") and pod["metadata"]["uid"] not in self._pods:
            self._pods.add(pod["metadata"]["uid"])
            self._world.spawn(self._schedule(pod))

    async def _schedule(self, manifest):
        world = self._world
        while (manifest := world.latest(manifest)) and not manifest["spec"].get("nodeName"):
            pod, replica = Pod.of(msgspec.convert(manifest, PodManifest)), world.rng.choice(world.replicas)
            nodes = (Node.of(msgspec.convert(node, NodeManifest)) for node in world.api.all("nodes"))
            offered = [
                node.name for node in nodes if node.ready and pod.rules.allow(node) and self._has_chips(pod, node)
            ]
            try:
                if replica.chooser.ready and offered:
                    node = world.rng.choice(replica.chooser.choose(pod, offered)).node
                    _, slow = await asyncio.wait([replica.bind(pod, node)], timeout=10)
                    await asyncio.sleep(15 if slow else 0)  # as when its replica froze, and another must take over
                await asyncio.sleep(1.5)
            except Unfit as why:
                refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                patch = {"status": {"conditions": [refusal | {"message": f"{len(offered)} gresgate: {why}"}]}}
                refused = world.write("PATCH", world.path_of(manifest) + "/status", patch)
                with suppress(TimeoutError):
                    await asyncio.wait_for(world.until(lambda: world.latest(refused) is not refused, refused), 300)  # noqa: B023

    def _has_chips(self, pod, node):
        neighbours = (other for other in self._world.api.all("pods") if other["spec"].get("nodeName") == node.name)
        return not pod.demand.tpus or all(other["status"]["phase"] == "Succeeded" for other in neighbours)

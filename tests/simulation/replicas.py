"""Replicas of the production service, less its listeners and its lease."""

import asyncio
from contextlib import suppress

from gresgate.cluster.handles import Cluster
from gresgate.cluster.snapshot import Snapshot
from gresgate.extender.binder import Binder
from gresgate.extender.choice import Unfit
from gresgate.extender.chooser import Chooser
from gresgate.kube.errors import KubeError
from gresgate.reconcilers.leader import lead
from gresgate.runtime.work import run_all
from tests.simulation.api import Client
from tests.simulation.clock import now
from tests.simulation.outside import CloudClient


class Replica:
    """Any number may lead at once, which is worse than a lease ever allows."""

    def __init__(self, world):
        self._world, self._tasks, self.leads = world, [], False
        self.kube = Client(world.api, "gresgate", world.weather, self._wrote)
        self._slurm, self._cloud = world.slurm_client(world, self._wrote), CloudClient(world, self._wrote)
        self.start()

    def start(self):
        kube, slurm = self.kube, self._slurm
        self._cluster = Cluster(kube, Snapshot(kube, now))
        self.chooser = Chooser(self._cluster.snapshot)
        self._binder = Binder(self._cluster, self.chooser, slurm, self._world.settings.installation)
        self._tasks = [self._world.spawn(run_all(self._cluster.snapshot, self.chooser))]
        if self.leads:
            self.lead()

    def lead(self):
        slurm, cloud = self._slurm, self._cloud
        settings, self.leads = self._world.settings, True
        self._world.has_had_two_leaders |= any(other.leads for other in self._world.replicas if other is not self)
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

"""A small cluster in one event loop. All chance comes from one seed."""

import asyncio
import logging
import random
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import count
from unittest import mock

import msgspec

from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.kube import paths
from gresgate.kube.errors import NotFound
from gresgate.lab.api import pod_path, pods_path
from gresgate.lab.cloud.nodes import nodes_of
from gresgate.lab.cloud.state import GkeState
from gresgate.lab.slurm.sim_cluster import SimCluster
from gresgate.webhook.mutation import mutated
from gresgate.webhook.needs import needs_of
from tests.simulation.api import Api
from tests.simulation.clock import now
from tests.simulation.machines import Machine
from tests.simulation.network import Weather
from tests.simulation.outside import SlurmClient
from tests.simulation.promises import Promises
from tests.simulation.replicas import Replica
from tests.simulation.scheduler import Scheduler

SLURM = {
    "url": "http://slurm",
    "tokenFile": "-",
    "pollSeconds": 2,
    "bindSeconds": 30,
    "tenants": {"hpc": {"user": "alice"}},
}
POOLS = {
    "pollSeconds": 4,
    "deleteAfterSeconds": 10,
    "recheckSeconds": 5,
    "retrySeconds": 2,
    "sweepSeconds": 20,
}
PROFILES = ["1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb"]
MIG = {"profiles": PROFILES, "reserveAfterSeconds": 20, "unschedulableSeconds": 10}


class World:
    def __init__(self, seed, folder, slurm_nodes=(), idle_seconds=70, promises=Promises, mig={}):  # noqa: B006
        self.rng, self.folder, self.api = random.Random(seed), folder, Api()
        self.weather = Weather(self.rng)
        pools = POOLS | {"idleSeconds": idle_seconds}
        self.settings = Settings(installation="sim", mig=MIG | mig, slurm=SLURM if slurm_nodes else None, pools=pools)
        self.slurm, self.cloud = SimCluster(slurm_nodes, now), GkeState(self)
        self.slurm_client = SlurmClient
        self.cloud.behave(seconds=6)
        self.machines, self.replicas, self.outages, self.told_to_finish = {}, [], set(), set()
        self.is_fatal_write, self.has_had_two_leaders = lambda: False, False
        self.promises, self._scheduler = promises(self), Scheduler(self)
        self.failure = asyncio.get_running_loop().create_future()
        self._changed, self._numbers = defaultdict(asyncio.Event), count()
        self.api.observers.append(self._on_change)

    async def play(self, story):
        """Raises what first goes wrong anywhere, a reconciler's unforeseen error included."""
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self._on_loop_error(context))
        with mock.patch("secrets.token_hex", lambda n: self.rng.randbytes(n).hex()), self._failing_on_tracebacks():
            self.spawn(self._keep_ticking())
            await asyncio.wait([self.spawn(story), self.failure], return_when=asyncio.FIRST_COMPLETED)
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=0.001)  # before Python 3.12, `wait_for` may swallow a cancel
        if self.failure.done():
            raise self.failure.result()

    def fail(self, error):
        if not self.failure.done():
            error.add_note(f"at {asyncio.get_running_loop().time():.2f} s")
            self.failure.set_result(error)

    def spawn(self, work):
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: task.cancelled() or not task.exception() or self.fail(task.exception()))
        return task

    def add_replica(self):
        self.replicas.append(replica := Replica(self))
        return replica

    def add_node(self, node):
        self.machines[node.name] = Machine(self, node)

    async def join(self, pool, with_devices):
        for node in nodes_of(pool, next(self._numbers), with_devices):
            self.add_node(node)

    async def leave(self, pool):
        for name in [name for name in self.machines if name.startswith(pool)]:
            self.machines.pop(name).crash()
            self.write("DELETE", f"{paths.NODES}/{name}")

    def write(self, method, path, body=None):
        with suppress(NotFound):
            return self.api.handle(method, path, body)

    def create_pod(self, namespace, spec, labels={}, owner=None, annotations={}):  # noqa: B006
        owners = {"ownerReferences": [owner]} if owner else {}
        metadata = {
            "name": f"pod-{next(self._numbers)}",
            "labels": dict(labels),
            "annotations": dict(annotations),
            **owners,
        }
        pod = {
            "metadata": metadata,
            "spec": {"schedulerName": "default-scheduler", **spec},
            "status": {"phase": "Pending"},
        }
        pools = [msgspec.convert(pool, GpuPool) for pool in self.api.all("gpupools")]
        needs = needs_of(msgspec.convert(pod, PodManifest), namespace, "user", self.settings, pools)
        return self.write("POST", pods_path(namespace), mutated(pod, needs, names.CLAIM_PREFIX + metadata["name"]))

    def finish(self, pod):
        self.told_to_finish.add(pod["metadata"]["uid"])
        self._changed[pod["metadata"]["uid"]].set()

    def latest(self, pod):
        return self.api.find("pods", pod["metadata"]["name"], pod["metadata"]["namespace"])

    def is_deleted(self, pod):
        return (latest := self.latest(pod)) is None or "deletionTimestamp" in latest["metadata"]

    @staticmethod
    def path_of(pod):
        return pod_path(pod["metadata"]["namespace"], pod["metadata"]["name"])

    async def until(self, condition, pod):
        while not condition():
            self._changed[pod["metadata"]["uid"]].clear()
            await self._changed[pod["metadata"]["uid"]].wait()

    async def until_running(self, pod):
        await self.until(lambda: self.latest(pod)["status"]["phase"] == "Running", pod)

    def _on_change(self, plural, old, new, _actor):
        self.weather.written_at = asyncio.get_running_loop().time()
        if plural == "pods":
            self._changed[(new or old)["metadata"]["uid"]].set()
            if new and new["spec"].get("nodeName") in self.machines:
                self.machines[new["spec"]["nodeName"]].notice(new)
        self._scheduler.on_change(plural, old, new)

    def tick(self):
        self.promises.note_running_jobs()
        self.slurm.tick()
        self.promises.on_tick()

    async def _keep_ticking(self):
        while True:
            self.tick()
            await asyncio.sleep(1)

    def _on_loop_error(self, context):
        if "handle" in context:
            self.fail(context["exception"])

    @contextmanager
    def _failing_on_tracebacks(self):
        logger, handler = logging.getLogger("gresgate"), logging.Handler()
        handler.emit = lambda record: record.exc_info and self.fail(record.exc_info[1])
        with mock.patch.object(logger, "handlers", [handler]), mock.patch.object(logger, "propagate", False):
            yield

"""Slurm and the cloud, behind the production interfaces, over the state that the lab's stand-ins keep."""

from msgspec.structs import replace

from gresgate.core.pools.cloud import CloudPool, CloudState, Operation
from gresgate.core.slurm.jobs import Gone, Job, Phase, Tag
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.lab.cloud.state import ZONE, GkeError
from gresgate.lab.slurm.sim_cluster import Rejected, SimJob
from gresgate.providers.api import Busy, CloudError, as_labels, tags_in
from gresgate.slurm.api import Refused, SlurmError
from tests.simulation.clock import now
from tests.simulation.network import Link

# Neither has conditional writes, so their requests are taken to arrive within the client's timeout.
LONGEST_STALL = 2
_STATES = {"PROVISIONING": "CREATING", "RUNNING": "RUNNING", "STOPPING": "STOPPING", "ERROR": "FAILED"}


class FirstSlurmClient:
    """Written to the protocol of the first release, and to the fields that a job had then."""

    def __init__(self, world, after_write):
        self._world, self._cluster = world, world.slurm
        self._link = Link(world.weather, SlurmError("the reply was lost"), LONGEST_STALL, after_write)

    def _call(self, request, writes=False):
        def answer():
            if "slurm" in self._world.outages:
                raise SlurmError("Slurm is down")
            try:
                return request()
            except Rejected as error:
                raise Refused(str(error)) from None

        return self._link.carry(answer, writes)

    async def states(self):
        return await self._call(lambda: {job.id: self._cluster.states_of(job) for job in self._cluster.jobs.values()})

    async def job(self, job_id, user=None):
        def describe():
            if "reads of jobs" in self._world.outages:
                raise SlurmError("Slurm lists its jobs, but describes none")
            return self._described(job) if (job := self._cluster.jobs.get(job_id)) else Gone()

        return await self._call(describe)

    def _described(self, job):
        states, excluded = self._cluster.states_of(job), frozenset(job.excluded)
        return Job(job.id, states, job.user, Tag.read(job.comment), tuple(job.nodes), excluded, job.restarts)

    async def submit(self, spec):
        job = SimJob(
            spec.user, comment=str(spec.tag), node_count=spec.nodes, gres=spec.seat.gres, excluded=set(spec.excluded)
        )
        job.minutes = spec.settings.timelimit
        return await self._call(lambda: self._cluster.submit(job), writes=True)

    async def exclude(self, job, nodes):
        await self._call(lambda: setattr(self._cluster.job(job.id), "excluded", set(nodes)), writes=True)

    async def cancel(self, job):
        await self._end(job, "CANCELLED")

    async def _end(self, job, state):
        def end():
            if (live := self._cluster.jobs.get(job.id)) and not live.over:
                self._world.promises.on_cancel(live)
                live.told_to_leave = True
                self._cluster.end(live, state)

        await self._call(end, writes=True)

    def _node(self, name):
        node = self._cluster.nodes[name]
        return SlurmNode(name, frozenset(["DRAIN"] if node.reason else []), node.gres, node.reason)

    async def nodes(self):
        return await self._call(lambda: {name: self._node(name) for name in self._cluster.nodes})

    async def node(self, name):
        return await self._call(lambda: self._node(name))

    async def drain(self, name, reason):
        await self._call(lambda: setattr(self._cluster.nodes[name], "reason", reason), writes=True)

    async def undrain(self, name):
        await self.drain(name, "")


class SlurmClient(FirstSlurmClient):
    def _described(self, job):
        return replace(super()._described(job), submit_time=int(job.submitted))

    async def finish(self, job, exit_code):
        if job.phase is not Phase.RUNNING:
            raise Refused("it runs no script")
        await self._end(job, "FAILED" if exit_code else "COMPLETED")


class SharingSlurmClient(SlurmClient):
    """Also gives what sharing a node GPU by GPU rests on."""

    def _described(self, job):
        has_been_tried = job.state == "PENDING" and now() > job.submitted + 1
        return replace(
            super()._described(job),
            reason="Resources" if has_been_tried else "None",
            start_time=int(job.started),
            end_time=self._cluster.end_time_of(job),
            preempted=bool(job.preempted),
            gpus=self._cluster.gpus_of(job),
        )

    def _node(self, name):
        return replace(super()._node(name), slurmd_start_time=self._cluster.nodes[name].slurmd_start_time)


class CloudClient:
    def __init__(self, world, after_write):
        self._world, self._cloud = world, world.cloud
        self._link = Link(world.weather, CloudError("the reply was lost"), LONGEST_STALL, after_write)

    def _call(self, request, writes=False):
        def answer():
            if "cloud" in self._world.outages:
                raise CloudError("the cloud is down")
            try:
                return request()
            except GkeError as error:
                if error.code not in (404, 409):
                    raise Busy(str(error)) from None

        return self._link.carry(answer, writes)

    @staticmethod
    def _described(pool):
        return CloudPool(pool["name"], CloudState[_STATES[pool["status"]]], tags_in(pool["config"]["labels"]))

    async def pools(self):
        return await self._call(lambda: [self._described(pool) for pool in self._cloud.pools.values()])

    async def pool(self, name):
        return await self._call(lambda: self._described(self._cloud.pool(name)))

    async def create(self, name, shape, tags):
        config = {"machineType": shape.machine_type, "labels": shape.labels | as_labels(tags), "spot": shape.spot}
        if shape.devices == "MIG":
            config["accelerators"] = [{"acceleratorType": shape.accelerator, "acceleratorCount": shape.per_node}]
            config["labels"]["gke-no-default-nvidia-gpu-device-plugin"] = "true"
        pool = {"name": name, "initialNodeCount": shape.nodes, "locations": [ZONE], "config": config}
        if shape.multi_host:
            pool["placementPolicy"] = {"tpuTopology": shape.topology}
        return await self._call(lambda: self._cloud.create(pool)["name"], writes=True) or ""

    async def operation(self, name):
        def describe():
            operation = self._cloud.operations[name]
            return Operation(operation["status"] == "DONE", operation.get("error", {}).get("message", ""))

        return await self._call(describe)

    async def delete(self, pool):
        def delete():
            self._cloud.delete(pool.name)
            self._world.promises.on_pool_deletion(pool.name)

        await self._call(delete, writes=True)

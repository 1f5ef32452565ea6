"""One seed's story: a minute of pods and faults, a calm in which all must settle, and the end of every pod."""

import asyncio

from gresgate.core import names
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.pod import PodRef
from gresgate.core.slurm.jobs import Tag
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import PlannedNode
from gresgate.lab.slurm.sim_cluster import SimJob, SimNode
from gresgate.lab.user import container, tpu_pod
from tests.simulation.outside import LONGEST_STALL
from tests.simulation.world import PROFILES, World

STORM_SECONDS, QUIET_SECONDS, PATIENCE_SECONDS = 60, 45, 900
CARVED = gpu_pool("mig", nodeSelector={"matchLabels": {"carved": "yes"}}, mig="Dynamic")
TPUS = {"provider": "GKE", "namespaces": ["tpu"], "machines": [{"accelerator": "tpu-v6e-slice"}], "maxNodes": 4}


class Storm:
    def __init__(self, seed, folder):
        gres = {"hpc-0": Gres("gpu", "", 1), "hpc-1": Gres("gpu", "", 1), "hpc-mig-0": Gres("mig", "", 2)}
        self.world = World(seed, folder, [SimNode(*entry) for entry in gres.items()])
        self.rng, self._down = self.world.rng, set()

    async def run(self):
        await self.world.play(self._story())
        return self.world.api.version

    async def _story(self):
        world, rng, weather = self.world, self.rng, self.world.weather
        self._build()
        weather.stall, weather.loss, weather.lag = (rng.choice((0, 0.01, 0.05)) for _ in range(3))
        crash_chance = rng.choice((0, 0.02, 0.1))
        world.is_fatal_write = lambda: rng.random() < crash_chance
        # Each seed leaves some kinds of event out, so that the rest come thick enough to meet.
        arrivals = rng.sample(
            [self._slice_pod, self._slice_pod, self._job_pod, self._job_pod, self._gang, self._tpu_pods], 2
        )
        faults = [self._end_pod, self._end_job, self._requeue, self._outage, self._wipe, self._reboot, self._kill_agent]
        faults += [self._crash, self._swap_leaders, self._cordon, self._drop_gpu_pool, self._sbatch]
        events = [*arrivals, *arrivals, self._end_pod, *rng.sample(faults, 5)]
        while asyncio.get_running_loop().time() < STORM_SECONDS:
            rng.choice(events)()
            await asyncio.sleep(rng.expovariate(0.5))

        weather.stall = weather.loss = weather.lag = crash_chance = 0
        world.replicas[1].follow()
        if not world.replicas[0].leads:
            world.replicas[0].lead()
        await self._until_quiet()
        world.promises.check_at_rest()
        await self._finish_every_pod()
        await self._until_quiet()
        world.promises.check_nothing_is_left()

    def _build(self):
        world = self.world
        for name in ("mig-0", "hpc-mig-0"):
            world.add_node(PlannedNode(name, "carved", False, {"carved": "yes"}, count=1))
        for name in ("hpc-0", "hpc-1"):
            world.add_node(PlannedNode(name, "whole", True, count=1))
        for pool in (CARVED, gpu_pool("tpu", provision=TPUS)):
            world.write("POST", paths.GPU_POOLS, pool)
        theirs = {"labels": {"gresgate.io/installation": "other"}}
        world.cloud.pools["gg-theirs"] = {
            "name": "gg-theirs",
            "status": "ERROR",
            "initialNodeCount": 1,
            "config": theirs,
        }
        world.create_pod("default", {"containers": [container({})], "nodeName": "hpc-0"})
        world.add_replica().lead()
        second = world.add_replica()
        if self.rng.random() < 0.4:
            second.lead()

    async def _until_quiet(self):
        for _ in range(PATIENCE_SECONDS // 5):
            writes = self.world.writes, self.world.api.version
            for _ in range(QUIET_SECONDS // 5):
                await asyncio.sleep(5)
                if writes != (self.world.writes, self.world.api.version):
                    break
            else:
                return
        self.world.promises.hold(5, False, "the writes never stop")

    async def _finish_every_pod(self):
        world = self.world
        for _ in range(PATIENCE_SECONDS // 3):
            left = [pod for pod in world.api.all("pods") if pod["status"]["phase"] != "Succeeded"]
            if not left:
                return
            for pod in left:
                world.finish(pod)
                if any(c.get("reason") == "GangIncomplete" for c in pod["status"].get("conditions", ())):
                    world.write("DELETE", world.path_of(pod))
            await asyncio.sleep(3)
        world.promises.hold(5, False, f"pod {left[0]['metadata']['name']} never runs: {left[0]['status']}")

    def _slice_pod(self):
        self.world.create_pod("mig", {"containers": [container({self.rng.choice(PROFILES): 1})]})

    def _job_pod(self):
        self.world.create_pod("hpc", {"containers": [container({self.rng.choice(["gpu", "1g.10gb"]): 1})]})

    def _gang(self):
        for labels in [{names.GANG: f"gang-{self.world.api.version}", names.GANG_SIZE: "2"}] * 2:
            self.world.create_pod("hpc", {"containers": [container({"gpu": 1})]}, labels)

    def _tpu_pods(self):
        if len(self.world.api.all("nodepoolclaims")) < 3:
            self.world.create_pod("tpu", tpu_pod("2x2"))

    def _end_pod(self):
        if pods := [pod for pod in self.world.api.all("pods") if pod["metadata"]["namespace"] != "default"]:
            pod, grace = self.rng.choice(pods), self.rng.choice((None, 0, 30))
            if grace is None:
                self.world.finish(pod)
            else:
                self.world.write("DELETE", self.world.path_of(pod), {"gracePeriodSeconds": grace})

    def _some_job(self):
        self.world.promises.note_running_jobs()
        running = [job for job in self.world.slurm.jobs.values() if job.state == "RUNNING"]
        return self.rng.choice(running) if running else None

    def _end_job(self):
        if job := self._some_job():
            self.world.slurm.end(job, "CANCELLED")

    def _requeue(self):
        if job := self._some_job():
            job.state, job.restarts = "PENDING", job.restarts + 1

    def _sbatch(self):
        comment = self.rng.choice(["", str(Tag("other", PodRef("hpc", "pod-1", "uid-1")))])
        self.world.slurm.submit(SimJob("alice", comment=comment, gres=(Gres("gpu", "", 1),), minutes=0.2))

    def _outage(self):
        part = self.rng.choice(("slurm", "cloud"))
        self._for_a_while(part, lambda: self.world.outages.add(part), lambda: self.world.outages.discard(part))

    def _wipe(self):
        def come_back():
            self.world.promises.note_running_jobs()
            self.world.slurm.wipe()
            self.world.outages.discard("slurm")
            for _ in range(self.rng.randrange(4)):
                self._sbatch()

        self._for_a_while("slurm", lambda: self.world.outages.add("slurm"), come_back, at_least=3 * LONGEST_STALL)

    def _reboot(self):
        machine, noticed = self.world.machines[self.rng.choice(("mig-0", "hpc-mig-0"))], self.rng.random() < 0.5
        self._for_a_while(machine.name, lambda: machine.crash(noticed), machine.boot)

    def _kill_agent(self):
        machine = self.world.machines["mig-0"]
        self._for_a_while("agent", machine.stop_agent, machine.start_agent)

    def _crash(self):
        self.rng.choice(self.world.replicas).crash(self.rng.uniform(0, 5))

    def _swap_leaders(self):
        replica = self.rng.choice(self.world.replicas)
        (replica.follow if replica.leads and self.rng.random() < 0.3 else (lambda: replica.leads or replica.lead()))()

    def _cordon(self):
        path = f"{paths.NODES}/{self.rng.choice(('mig-0', 'hpc-0'))}"

        def cordon(on):
            return lambda: self.world.write("PATCH", path, {"spec": {"unschedulable": on}})

        self._for_a_while(path, cordon(True), cordon(False))

    def _drop_gpu_pool(self):
        write = self.world.write
        self._for_a_while(
            "pool", lambda: write("DELETE", f"{paths.GPU_POOLS}/mig"), lambda: write("POST", paths.GPU_POOLS, CARVED)
        )

    def _for_a_while(self, what, begin, end, at_least=0):
        def over():
            self._down.discard(what)
            end()

        if what not in self._down:
            self._down.add(what)
            begin()
            asyncio.get_running_loop().call_later(self.rng.uniform(at_least, 12), over)

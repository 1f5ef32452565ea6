"""One seed's story: a minute of pods and faults, a calm in which all must settle, and the end of every pod."""

import asyncio
from functools import partial

from gresgate.core import names
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.pod import PodRef
from gresgate.core.slurm.jobs import Tag
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import PlannedNode
from gresgate.lab.slurm.sim_cluster import SimJob, SimNode
from gresgate.lab.user import container, tpu_pod
from tests.simulation import api, outside
from tests.simulation.deadlines import BUYER, MOST_SHARED_NODES, MOST_TPU_NODES, WIDGET, Deadlines, EmptyRoom
from tests.simulation.manifests import has_finished, limits, name_of
from tests.simulation.scheduler import HOSTNAME, REQUIRED
from tests.simulation.world import PROFILES, World

STORM_SECONDS, QUIET_SECONDS, PATIENCE_SECONDS = 60, 45, 1800
H100 = {"type": "a3-highgpu-1g", "accelerator": "nvidia-h100-80gb", "gpus": 1}
CARVED = gpu_pool("mig", nodeSelector={"matchLabels": {"carved": "yes"}}, mig="Dynamic")
TPUS = {"namespaces": ["tpu"], "machines": [{"accelerator": "tpu-v6e-slice"}], "maxNodes": MOST_TPU_NODES}
SHARED = {"namespaces": [BUYER], "machines": [H100], "maxNodes": MOST_SHARED_NODES}
_LONELY = {"app": "lonely"}

# Each is a method of `Storm`.
ARRIVALS = ["slice_pod", "slice_pod", "job_pod", "job_pod", "gang", "tpu_pod", "buyers_pod"]
FAULTS = ["end_pod", "end_job", "requeue", "outage", "wipe", "reboot", "kill_agent", "crash", "swap_leaders"]
FAULTS += ["cordon", "drop_gpu_pool", "sbatch", "lose_widgets"]


class Storm:
    """A seed leaves some kinds of event out, so that the rest come thick enough to meet.

    `favoured` names the events to use, and may name `stalls`, `losses`, `lags` and `crashes` to have them at their
    worst, `two_leaders`, and `widgets` for pods that the scheduler may refuse.
    """

    def __init__(self, seed, folder, favoured=()):
        gres = {"hpc-0": Gres("gpu", "", 1), "hpc-1": Gres("gpu", "", 1), "hpc-mig-0": Gres("mig", "", 2)}
        self.world = World(seed, folder, [SimNode(*entry) for entry in gres.items()], idle_seconds=20)
        self.rng, self._favoured, self._down = self.world.rng, favoured, set()
        self._deadlines = Deadlines(self.world)
        self._widget_chance = self._level("widgets", 0, 0, 0.3)
        self._lonely_chance = self.rng.choice((0, 0, 0.4))
        self._priorities = self.rng.choice(((0,), (-10, 0, 0, 1000)))
        self._widgets = {}  # how many each node has

    async def run(self):
        await self.world.play(self._story())
        return self.world.api.version

    def _level(self, what, *levels):
        return levels[-1] if what in self._favoured else self.rng.choice(levels)

    async def _story(self):
        self._build()
        await self._rage()
        await asyncio.sleep(api.LONGEST_STALL)  # by which time all that is down is back, too
        self.world.spawn(self._keep_deadlines())
        self.rng.choice((self._end_job, self._requeue))()  # the storm's own orphans have gone by now
        await self._until_quiet()
        self.world.promises.check_at_rest()
        await self._finish_every_pod()
        await self._until_quiet()
        self.world.promises.check_nothing_is_left()

    def _build(self):
        world = self.world
        for name in ("mig-0", "hpc-mig-0"):
            world.add_node(PlannedNode(name, "carved", False, {"carved": "yes"}, count=1))
        for name in ("hpc-0", "hpc-1"):
            world.add_node(PlannedNode(name, "whole", True, count=1))
        for name in world.machines if self._widget_chance else ():
            self._widgets[name] = self.rng.choice((0, 0, 1, 8))
            self._advertise_widgets(name, self._widgets[name])
        world.write("POST", paths.GPU_POOLS, CARVED)
        world.write("POST", paths.GPU_POOLS, gpu_pool("tpu", provision=TPUS | {"provider": "GKE"}))
        world.write("POST", paths.GPU_POOLS, gpu_pool("shared", mig="Dynamic", provision=SHARED | {"provider": "GKE"}))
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
        if self._level("two_leaders", False, False, False, True, True):
            second.lead()

    async def _rage(self):
        world, rng, weather = self.world, self.rng, self.world.weather
        weather.stall, weather.loss, weather.lag = (self._level(x, 0, 0.01, 0.05) for x in ("stalls", "losses", "lags"))
        crash_chance = self._level("crashes", 0, 0.02, 0.1)
        world.is_fatal_write = lambda: rng.random() < crash_chance
        events = [event for event in self._favoured if event in ARRIVALS + FAULTS]
        events = events or [*2 * rng.sample(ARRIVALS, 2), "end_pod", *rng.sample(FAULTS, 5)]
        while asyncio.get_running_loop().time() < STORM_SECONDS:
            getattr(self, f"_{rng.choice(events)}")()
            await asyncio.sleep(rng.expovariate(0.5))
        weather.stall = weather.loss = weather.lag = crash_chance = 0
        world.replicas[1].follow()
        if not world.replicas[0].leads:
            world.replicas[0].lead()

    async def _keep_deadlines(self):
        while True:
            self._deadlines.check()
            await asyncio.sleep(1)

    async def _until_quiet(self):
        """Waits until no deadline is pending, and nothing has been written for a while."""
        world, clock = self.world, asyncio.get_running_loop().time
        give_up = clock() + PATIENCE_SECONDS
        while clock() < give_up:
            await asyncio.sleep(3)
            if not self._deadlines.are_pending and clock() - world.weather.written_at >= QUIET_SECONDS:
                return
        world.promises.hold(5, False, "the writes never stop")

    async def _finish_every_pod(self):
        """Pods that can never run stay until the last, so that all others have to get past them."""
        world = self.world
        for _ in range(PATIENCE_SECONDS // 3):
            left = [pod for pod in world.api.all("pods") if not has_finished(pod)]
            if not left:
                return
            hopeless = [pod for pod in left if self._is_hopeless(pod, left)]
            for pod in left:
                world.finish(pod)
                if len(hopeless) == len(left):
                    world.write("DELETE", world.path_of(pod))
            await asyncio.sleep(3)
        world.promises.hold(5, False, f"pod {name_of(left[0])} never runs: {left[0]['status']}")

    def _is_hopeless(self, pod, others):
        if any(condition.get("reason") == "GangIncomplete" for condition in pod["status"].get("conditions", ())):
            return True
        return WIDGET in limits(pod) and not EmptyRoom(self.world, others).fits(pod)

    def _create(self, namespace, device, copies=1, labels={}):  # noqa: B006
        widgets = {WIDGET: 1} if self.rng.random() < self._widget_chance else {}
        spec = {"containers": [container({device: 1} | widgets)], "priority": self.rng.choice(self._priorities)}
        spec["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]  # as bought nodes demand
        if self.rng.random() < self._lonely_chance:
            apart = {"labelSelector": {"matchLabels": _LONELY}, "topologyKey": HOSTNAME}
            labels = labels | self.rng.choice((_LONELY, _LONELY, {}))
            spec |= self.rng.choice(2 * [{"affinity": {"podAntiAffinity": {REQUIRED: [apart]}}}] + [{}])
        for _ in range(copies):
            self.world.create_pod(namespace, spec, labels)

    def _slice_pod(self):
        self._create("mig", self.rng.choice(PROFILES))

    def _buyers_pod(self):
        self._create(BUYER, self.rng.choice(PROFILES))

    def _job_pod(self):
        self._create("hpc", self.rng.choice(["gpu", "1g.10gb"]))

    def _gang(self):
        self._create("hpc", "gpu", 2, {names.GANG: f"gang-{self.world.api.version}", names.GANG_SIZE: "2"})

    def _tpu_pod(self):
        if sum(claim["spec"]["gpuPool"] == "tpu" for claim in self.world.api.all("nodepoolclaims")) < 3:
            self.world.create_pod("tpu", tpu_pod("2x2") | {"priority": self.rng.choice(self._priorities)})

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
        part = self.rng.choice(("slurm", "cloud", "reads of jobs"))
        self._for_a_while(part, lambda: self.world.outages.add(part), lambda: self.world.outages.discard(part))

    def _wipe(self):
        def come_back():
            self.world.promises.note_running_jobs()
            self.world.slurm.wipe()
            self.world.outages.discard("slurm")
            for _ in range(self.rng.randrange(4)):
                self._sbatch()

        self._for_a_while(
            "slurm", lambda: self.world.outages.add("slurm"), come_back, at_least=3 * outside.LONGEST_STALL
        )

    def _reboot(self):
        machines, noticed = self.world.machines, self.rng.random() < 0.5
        machine = self.rng.choice([machine for machine in machines.values() if machine.is_carved])
        self._for_a_while(
            machine.name, lambda: machine.crash(noticed), lambda: machine.name in machines and machine.boot()
        )

    def _lose_widgets(self):
        if self._widgets:
            name, count = self.rng.choice(list(self._widgets.items()))
            advertise = partial(self._advertise_widgets, name)
            self._for_a_while(f"widgets of {name}", lambda: advertise(0), lambda: advertise(count))

    def _advertise_widgets(self, name, count):
        self.world.write("PATCH", f"{paths.NODES}/{name}/status", {"status": {"allocatable": {WIDGET: count}}})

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

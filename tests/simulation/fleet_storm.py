"""A storm over nodes that each serve one purpose: carved nodes, Slurm's nodes and cloud pools."""

from functools import partial

from gresgate.core import names
from gresgate.core.objects.gres import Gres
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import PlannedNode
from gresgate.lab.slurm.sim_cluster import SimJob, SimNode
from gresgate.lab.user import container, tpu_pod
from tests.simulation.deadlines import BUYER, MOST_SHARED_NODES, MOST_TPU_NODES, WIDGET, EmptyRoom, Room
from tests.simulation.manifests import limits
from tests.simulation.scheduler import HOSTNAME, REQUIRED
from tests.simulation.storm import STRANGERS_COMMENTS, Storm
from tests.simulation.world import PROFILES, World

H100 = {"type": "a3-highgpu-1g", "accelerator": "nvidia-h100-80gb", "gpus": 1}
CARVED = gpu_pool("mig", nodeSelector={"matchLabels": {"carved": "yes"}}, mig="Dynamic")
TPUS = {"namespaces": ["tpu"], "machines": [{"accelerator": "tpu-v6e-slice"}], "maxNodes": MOST_TPU_NODES}
SHARED = {"namespaces": [BUYER], "machines": [H100], "maxNodes": MOST_SHARED_NODES}
_LONELY = {"app": "lonely"}


class FleetStorm(Storm):
    """`favoured` may also name `widgets`, for pods that the scheduler may refuse."""

    ARRIVALS = ("slice_pod", "slice_pod", "job_pod", "job_pod", "gang", "tpu_pod", "buyers_pod")
    FAULTS = ("end_pod", "end_job", "requeue", "outage", "wipe", "reboot", "kill_agent", "crash", "swap_leaders")
    FAULTS += ("cordon", "drop_gpu_pool", "sbatch", "lose_widgets")
    SECONDS, EVENTS_A_SECOND, QUIET_SECONDS = 60, 0.5, 45

    def __init__(self, seed, folder, favoured=()):
        gres = {"hpc-0": Gres("gpu", "", 1), "hpc-1": Gres("gpu", "", 1), "hpc-mig-0": Gres("mig", "", 2)}
        slurm_nodes = [SimNode(name, (units,)) for name, units in gres.items()]
        super().__init__(World(seed, folder, slurm_nodes, idle_seconds=20), Room, favoured)
        self._widget_chance = self._level("widgets", 0, 0, 0.3)
        self._lonely_chance = self.rng.choice((0, 0, 0.4))
        self._priorities = self.rng.choice(((0,), (-10, 0, 0, 1000)))
        self._widgets = {}  # how many each node has

    def build(self):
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

    def _is_hopeless(self, pod, others):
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

    def _sbatch(self):
        comment = self.rng.choice(STRANGERS_COMMENTS)
        self.world.slurm.submit(SimJob("alice", comment=comment, gres=(Gres("gpu", "", 1),), minutes=0.2))

    def _end_job(self):
        if job := self._some_job():
            self.world.slurm.end(job, "CANCELLED")

    def _requeue(self):
        if job := self._some_job():
            job.state, job.restarts = "PENDING", job.restarts + 1

    def _outage(self):
        self._outage_of(self.rng.choice(("slurm", "cloud", "reads of jobs")))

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

    def _cordon(self):
        self._cordon_node(self.rng.choice(("mig-0", "hpc-0")))

    def _drop_gpu_pool(self):
        self._drop_for_a_while(CARVED)

"""A short, dense storm over nodes where sbatch jobs, whole-GPU pods and slice pods take turns on each GPU."""

import asyncio
from functools import partial

from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.objects.gres import Gres
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.slurm.sim_cluster import SimJob, SimNode
from gresgate.lab.user import container
from gresgate.nvml.api import Mode
from tests.simulation.clock import now
from tests.simulation.manifests import name_of, node_of
from tests.simulation.outside import SharingSlurmClient
from tests.simulation.promises import BORROWER
from tests.simulation.shared_machines import POOL_LABEL, SharedMachine, Slurmd
from tests.simulation.sharing_promises import SharingPromises
from tests.simulation.sharing_room import TIME_LIMIT, EmptySharedRoom, SharedRoom
from tests.simulation.storm import STRANGERS_COMMENTS, Storm
from tests.simulation.world import MIG, PROFILES, SLURM, World

SLURM_GPUS = {"shared-0": 2, "shared-1": 3}
OUTSIDE = "outside-0"
_MOST_WAITING = 4  # pods. A longer queue costs time, and brings no more hand-overs.
_SMALL_FIRST = [*PROFILES[:3], *PROFILES]


def _entries(record):
    return [*record["spec"].get("allocations", ()), *record["spec"].get("loans", ())]


def _has_new_entry(old, new):
    return len(_entries(new)) > len(_entries(old))


def _target_of(plural, old, new):
    """Returns the node and the job that a change has just brought a step further, if any."""
    if plural == "pods":
        node, job = new["metadata"]["annotations"].get(names.GRANTED_NODE), new["metadata"]["labels"].get(names.JOB)
        return node and job and not node_of(old) and (node, int(job))
    if plural != "gpunodes":
        return None
    before, after = _entries(old), _entries(new)
    changed = [entry for entry in after if entry not in before] or after
    return changed and (name_of(new), changed[-1].get("job"))


class SharingStorm(Storm):
    """Its faults also come as ambushes: right after a step of a hand-over, and aimed at its node and its job.

    `favoured` may also name `ambushes`, `snatches`, `time_limits`, `max_gpus`, `no_epilog`, `device_order`, `doubt`,
    `untried`, `early` and `resets`.
    """

    ARRIVALS = ("whole_pod", "whole_pod", "gang", "slice_pod", "slice_pod", "slice_pod", "outside_pod")
    FAULTS = (
        "end_pod",
        "end_job",
        "end_job",
        "requeue",
        "preempt",
        "outage",
        "wipe",
        "reconfigure",
        "reboot",
        "reboot",
    )
    FAULTS += ("kill_agent", "kill_agent", "jam_gpu", "crash", "blackout", "swap_leaders", "cordon", "drop_gpu_pool")
    FAULTS += ("snatch", "sbatch")
    SECONDS, EVENTS_A_SECOND, QUIET_SECONDS = 20, 0.8, 12

    def __init__(self, seed, folder, favoured=()):
        nodes = [SimNode(name, (Gres("gpu", "", n), Gres("mig", "", 7 * n))) for name, n in SLURM_GPUS.items()]
        super().__init__(World(seed, folder, nodes, promises=SharingPromises), SharedRoom, favoured)
        self._loan_minutes = self._level("time_limits", None, None, 3)
        loans = {"user": BORROWER, "idleSeconds": 3, "timeLimit": self._loan_minutes}
        loans["maxGpus"] = self._level("max_gpus", None, None, 2, 1)
        slurm = SLURM | {"tenants": {"hpc": {"user": "alice", "wholeGpus": "Agent"}}, "loans": loans}
        slurm["nodePollSeconds"] = 5
        self.world.settings = Settings(installation="sim", mig=MIG, slurm=slurm, wholeGpuNamespaces=["team"])
        self.world.slurm_client = SharingSlurmClient
        self._priorities = self.rng.choice(((0,), (-10, 0, 0, 1000)))
        self._pools, self._ambushes, self._target = {}, [], None

    def _level(self, what, *levels):
        """A storm with favoured events has no other trouble than that which is named."""
        return levels[0] if self._favoured and what not in self._favoured else super()._level(what, *levels)

    def build(self):
        world, rng = self.world, self.rng
        flawed = rng.choice(list(SLURM_GPUS))  # so that the other always lends
        lacks_epilog, is_doubtful = (
            self._level("no_epilog", *3 * [False], True),
            self._level("doubt", *3 * [False], True),
        )
        needs_reset = self._level("resets", *4 * [False], True)
        for name, gpus in SLURM_GPUS.items():
            machine = SharedMachine(world, name, gpus, "a100-80gb" if needs_reset and name == flawed else "h100-80gb")
            order = self._level("device_order", "PCI", "DeviceFile", "DeviceFile")
            said = None if is_doubtful and name == flawed else order
            slurmd = machine.slurmd = Slurmd(world, machine, order, said, bound=rng.choice((8, 120)))
            slurmd.has_epilog = not (lacks_epilog and name == flawed)
            # Unless an Epilog has run since slurmd started, what is there was left by one that may be gone.
            slurmd.leave_proof(now() if slurmd.has_epilog and not self._level("untried", 0, 0, 1) else now() - 3600)
            self._add(machine, **{"gpuOrder": said} if said else {})
        self._add(machine := SharedMachine(world, OUTSIDE, 2, "a100-80gb" if needs_reset else "h100-80gb"))
        if needs_reset:
            machine.hardware.gpus[0].mode = Mode.ON
            world.promises.fixed_on.add(machine.hardware.gpus[0].uuid)
        world.api.observers.append(self._on_change)

    def _add(self, machine, **spec):
        self.world.machines[machine.name] = machine
        machine.renumber()
        selector = {"matchLabels": {POOL_LABEL: machine.name}}
        self._pools[machine.name] = gpu_pool(machine.name, nodeSelector=selector, mig="OnDemand", **spec)
        self.world.write("POST", paths.GPU_POOLS, self._pools[machine.name])

    async def _play(self, events):
        self._ambush_chance = self._level("ambushes", 0, 0.05, 0.2)
        self._snatch_chance = self._level("snatches", 0, 0, 0.2, 0.6)
        self._ambushes = [event for event in events if event in self.FAULTS]
        for _ in range(3):
            self._let_happen(self.rng.choice([event for event in events if event in self.ARRIVALS]))
        await asyncio.sleep(self._level("early", 5, 5, 0))  # so that most faults find something to break
        await super()._play(events if self._favoured else [*events, "sbatch"])
        self._ambushes = []

    def _on_change(self, plural, old, new, _actor):
        target = self._ambushes and old and new and _target_of(plural, old, new)
        if target and _has_new_entry(old, new) and self.rng.random() < self._snatch_chance:
            self._target = target
            self._snatch()  # before the agent has seen the entry
            self._target = None
        elif target and self.rng.random() < self._ambush_chance:
            asyncio.get_running_loop().call_later(self.rng.choice((0, 0.01, 0.03, 0.1)), self._ambush, target)

    def _ambush(self, target):
        self._target = target
        for _ in range(self.rng.choice((1, 2)) if self._ambushes else 0):
            self._let_happen(self.rng.choice(self._ambushes))
        self._target = None

    def _some_machine(self):
        return self.world.machines[self._target[0] if self._target else self.rng.choice(list(self._pools))]

    def _some_job(self):
        job = self._target and self.world.slurm.jobs.get(self._target[1])
        other = super()._some_job()
        return job if job and job.state == "RUNNING" else other

    def _is_hopeless(self, pod, others):
        return not EmptySharedRoom(self.world, others).fits(pod)

    def _create(self, namespace, device, count=1, copies=1, labels={}):  # noqa: B006
        if sum(not node_of(pod) for pod in self.world.api.all("pods")) >= _MOST_WAITING:
            return
        spec = {"containers": [container({device: count})], "priority": self.rng.choice(self._priorities)}
        minutes = self.rng.choice((1, 1, 2, 2, 5, None) if self._loan_minutes else (1, None, None))
        annotations = {TIME_LIMIT: str(minutes)} if minutes and namespace == "hpc" else {}
        for _ in range(copies):
            self.world.create_pod(namespace, spec, labels, annotations=annotations)

    def _whole_pod(self):
        self._create("hpc", "gpu", self.rng.choice((1, 1, 2)))

    def _gang(self):
        self._create("hpc", "gpu", 1, 2, {names.GANG: f"gang-{self.world.api.version}", names.GANG_SIZE: "2"})

    def _slice_pod(self):
        self._create("hpc", self.rng.choice(_SMALL_FIRST))

    def _outside_pod(self):
        device = self.rng.choice(("gpu", self.rng.choice(_SMALL_FIRST)))
        self._create("team", device, self.rng.choice((1, 1, 2)) if device == "gpu" else 1)

    def _sbatch(self):
        comment, gpus = self.rng.choice(STRANGERS_COMMENTS), Gres("gpu", "", self.rng.choice((1, 1, 2)))
        self.world.slurm.submit(SimJob("bob", comment=comment, gres=(gpus,), minutes=self.rng.choice((0.02, 0.1, 0.3))))

    def _end_job(self):
        if job := self._some_job():
            job.told_to_leave = self.rng.random() < 0.5  # as by SIGKILL, so that no KillWait comes before the Epilog
            self.world.slurm.end(job, self.rng.choice(("CANCELLED", "TIMEOUT")))

    def _requeue(self):
        if job := self._some_job():
            job.told_to_leave = self.rng.random() < 0.5
            self.world.slurm.requeue(job)

    def _snatch(self):
        """Hands a job's GPUs on as fast as its Epilog allows. A job that is requeued starts again on what is left."""
        if job := self._some_job():
            job.told_to_leave, job.priority = True, 0
            self.rng.choice((self.world.slurm.requeue, self.world.slurm.preempt))(job)
            self.world.slurm.submit(SimJob("bob", gres=(Gres("gpu", "", 1),), minutes=0.02))
            self.world.tick()
            job.priority = 1
            self.world.tick()

    def _preempt(self):
        """As in a partition with a GraceTime, during which the job is listed as RUNNING."""
        if (job := self._some_job()) and not job.preempted:
            job.preempted, job.ends = now(), now() + 5

    def _outage(self):
        self._outage_of(self.rng.choice(("slurm", "reads of jobs")))

    def _lose_slurms_state(self):
        """No Epilog holds back the GPUs of jobs that Slurm has forgotten, so the admin drains their nodes."""
        slurm = self.world.slurm
        for name, node in slurm.nodes.items():
            for job in slurm.gpu_holders(name).values():
                node.reason = "state lost"
                self.world.machines[name].slurmd.resume_after(job.id)
        ids = len(slurm.jobs)
        slurm.wipe()
        for _ in range(self.rng.choice((0, ids))):  # so that others' jobs have the ids of ours
            slurm.submit(SimJob("bob", minutes=0.3))
        self.world.tick()

    def _reconfigure(self):
        self.world.slurm.reconfigure()

    def _reboot(self):
        machine, noticed = self._some_machine(), self.rng.random() < 0.5
        slurmd, rng = machine.slurmd, self.rng

        def go_down():
            machine.crash(noticed)
            if slurmd:
                self.world.slurm.power_off(machine.name)

        def come_up():
            machine.renumber()
            machine.boot()
            if slurmd:  # until it has registered, Slurm takes the node's jobs to be running still
                self._for_a_while(slurmd, lambda: None, register)

        def register():
            self.world.promises.note_running_jobs()
            self.world.slurm.power_on(machine.name, requeue=rng.random() < 0.5)

        if slurmd not in self._down:
            self._for_a_while(machine, go_down, come_up)

    def _kill_agent(self):
        machine = self._some_machine()
        self._for_a_while(f"agent of {machine.name}", machine.stop_agent, machine.start_agent)

    def _jam_gpu(self):
        """Makes switches fail on one GPU or on all of a node, as when a client such as DCGM holds them open."""
        gpus, how = self._some_machine().hardware.gpus, self.rng.choice(("in use", "needs reset"))
        for gpu in self.rng.choice((gpus, [self.rng.choice(gpus)])):
            self._for_a_while(gpu.uuid, *(partial(setattr, gpu, "switch", state) for state in (how, "works")))

    def _blackout(self):
        seconds = self.rng.uniform(6, 20)
        for replica in self.world.replicas:
            replica.crash(seconds)

    def _cordon(self):
        self._cordon_node(self._some_machine().name)

    def _drop_gpu_pool(self):
        self._drop_for_a_while(self._pools[self._some_machine().name])

"""A node whose GPUs serve any use, with an agent that may die in mid-pass, and slurmd with its Epilog."""

import asyncio
import os
from functools import cached_property
from operator import attrgetter

from gresgate.agent.carver import Carver
from gresgate.lab.plan import PlannedNode
from gresgate.lab.played.gpus import EmulatedGpus
from gresgate.lab.played.models import MODELS
from gresgate.nvml.api import DriverReplaced, Mode
from tests.simulation.clock import now
from tests.simulation.machines import Machine

POOL_LABEL = "pool"


class _Killed(BaseException):
    """Passes every handler in the agent, as SIGKILL would."""


class _Gpus(EmulatedGpus):
    """`after_change` hears of each call that has changed a GPU."""

    after_change = staticmethod(lambda: None)

    def enable_mig(self, gpu):
        super().enable_mig(gpu)
        self.after_change()

    def disable_mig(self, gpu):
        super().disable_mig(gpu)
        self.after_change()

    def create(self, place):
        super().create(place)
        self.after_change()

    def destroy(self, place):
        super().destroy(place)
        self.after_change()


class _WatchedCarver(Carver):
    """`after_pass` is called once a pass has taken down the fences that it has left nothing behind."""

    after_pass = staticmethod(lambda: None)
    _found = None

    def reconcile(self, *arguments):
        try:
            return super().reconcile(*arguments)
        except _Killed:
            raise DriverReplaced("killed") from None  # the one way to end an agent from within a pass

    def take_down_fences(self, *arguments):
        super().take_down_fences(*arguments)
        self.after_pass()

    def _toolkit(self):
        """Reads the toolkit's spec once. It is the same on every node, and would take a twentieth of a storm."""
        _WatchedCarver._found = _WatchedCarver._found or super()._toolkit()
        return self._found


class SharedMachine(Machine):
    """Its GPUs are listed in the order of the PCI bus. It has a GpuPool of its own name."""

    def __init__(self, world, name, gpus, model="h100-80gb"):
        hardware = _Gpus(name, MODELS[model], gpus)
        hardware.after_change, self.switches = self._on_gpu_change, not MODELS[model].keeps_mig_mode
        self.slurmd = None
        super().__init__(world, PlannedNode(name, "shared", False, {POOL_LABEL: name}), hardware)

    @cached_property
    def fences(self):
        return self._host.fences

    @property
    def is_up(self):
        return self._up

    def renumber(self):
        count = len(self.hardware.gpus)
        self.hardware.set_minors(self._world.rng.sample(range(count), count))

    def can_serve(self, gpu, mode):
        return self.switches or gpu.mode is mode

    def _carver(self):
        carver = _WatchedCarver(self.hardware, self._host, clock=now)
        carver.after_pass = lambda: self._world.promises.check_gpus(self)
        return carver

    async def _run_agent(self):
        try:
            await super()._run_agent()
        except DriverReplaced:
            self._agent = None
            asyncio.get_running_loop().call_later(1, self.start_agent)

    def _on_gpu_change(self):
        self._world.promises.check_gpus(self)
        if self._world.is_fatal_write():
            raise _Killed


class Slurmd:
    """A machine's part in Slurm. `order` is the one that its gres.conf follows, and `said` is what its GpuPool says."""

    def __init__(self, world, machine, order, said, bound):
        self._world, self._machine, self._bound = world, machine, bound
        self._node, self._order, self.said = world.slurm.nodes[machine.name], order, said
        self._node.epilog = self._epilog
        self._overdue = set()  # the ids of the jobs that left their GPUs while a fence may have been up
        self.has_epilog = True

    @property
    def gpus(self):
        """By Slurm's index."""
        gpus = self._machine.hardware.gpus
        return sorted(gpus, key=attrgetter("minor")) if self._order == "DeviceFile" else gpus

    @property
    def order_is_certain(self):
        minors = [gpu.minor for gpu in self._machine.hardware.gpus]
        return bool(self.said) or minors == sorted(minors)

    @property
    def awaits_admin(self):
        return bool(self._overdue and self._node.reason)

    def is_fenced(self, job_id):
        return (self._machine.fences / str(job_id)).exists()

    def leave_proof(self, at):
        self._machine.fences.mkdir(parents=True, exist_ok=True)
        (proof := self._machine.fences / "epilog-ran").touch()
        os.utime(proof, (at, at))

    def _epilog(self, job_id):
        """Does what deploy/slurm/gresgate-epilog does. Returns a function that gives its exit code, once it has one."""
        if not self.has_epilog:
            return lambda: 0
        self.leave_proof(began := now())

        def exit_code():
            if not self.is_fenced(job_id):
                return 0
            if now() - began < self._bound:
                return None
            self.resume_after(job_id)
            return 1

        return exit_code

    def resume_after(self, job_id):
        """Plays the admin, who resumes the drained node once the fence is gone, as the Epilog's message says."""

        async def resume():
            await asyncio.sleep(2)
            while self.is_fenced(job_id):
                await asyncio.sleep(2)
            self._overdue.discard(task)
            if not self._overdue:
                self._node.reason = ""

        self._overdue.add(task := self._world.spawn(resume()))


def has_mig(gpu):
    return gpu.mode is not Mode.OFF

"""Which pods could run now on nodes whose GPUs serve any use, judged by what is really so."""

from collections import defaultdict

from gresgate.core import names
from gresgate.nvml.api import Mode
from tests.simulation.clock import now
from tests.simulation.deadlines import START_SECONDS, has_place
from tests.simulation.manifests import is_live, node_of, profile_of, uid, whole_gpus_of
from tests.simulation.promises import is_loan

TIME_LIMIT = names.SETTINGS_PREFIX + "timelimit"


class SharedRoom:
    """Bound pods, their jobs and loans, and others' jobs take room. What is held for a waiting pod is free."""

    def __init__(self, world, pods):
        self._world, self._pods, self._loans = world, pods, world.settings.slurm.loans
        bound = {uid(pod): pod for pod in pods if is_live(pod)}
        self._allocations = defaultdict(list)  # of bound pods, by GPU
        for record in world.api.all("gpunodes"):
            for allocation in record["spec"].get("allocations", ()):
                if allocation["pod"]["uid"] in bound:
                    self._allocations[allocation["gpu"]].append(allocation)
        self._jobs_in_use = {pod["metadata"]["labels"].get(names.JOB) for pod in bound.values()}

    def fits(self, pod):
        if node_of(pod):
            return True
        nodes = sum(self._takes(machine, pod) for machine in self._world.machines.values())
        if gang := pod["metadata"]["labels"].get(names.GANG):
            members = [other for other in self._pods if other["metadata"]["labels"].get(names.GANG) == gang]
            return sum(not node_of(member) for member in members) == 2 <= nodes
        return nodes > 0

    def _takes(self, machine, pod):
        if bool(machine.slurmd) != (names.NEEDS_JOB in pod["metadata"]["annotations"]):
            return False
        if machine.slurmd:
            return machine.slurmd.order_is_certain and self._slurm_has_room(machine, pod)
        if profile := profile_of(pod):
            gpus = (gpu for gpu in machine.hardware.gpus if machine.can_serve(gpu, Mode.ON))
            return any(has_place(profile, self._allocations[gpu.uuid]) for gpu in gpus)
        gpus = (gpu for gpu in machine.hardware.gpus if machine.can_serve(gpu, Mode.OFF))
        return sum(not self._allocations[gpu.uuid] for gpu in gpus) >= whole_gpus_of(pod)

    def _slurm_has_room(self, machine, pod):
        holders = self._holders(machine)
        free = len(machine.hardware.gpus) - len(holders)
        if not (profile := profile_of(pod)):
            return free >= whole_gpus_of(pod)
        if not (machine.slurmd.has_epilog and machine.switches):
            return False
        seconds = 60 * int(pod["metadata"]["annotations"].get(TIME_LIMIT, 0))
        for gpu, job in ((machine.slurmd.gpus[index], job) for index, job in holders.items() if is_loan(job)):
            outlasts = not job.ends or 0 < seconds < job.ends - now() - START_SECONDS
            if outlasts and has_place(profile, self._allocations[gpu.uuid]):
                return True
        return free > 0 and self._may_borrow_for(seconds)

    def _holders(self, machine):
        """Returns the jobs that take room, by the index of their GPU."""
        gpus, is_ours = machine.slurmd.gpus, self._world.promises.is_ours
        return {
            index: job
            for index, job in self._world.slurm.gpu_holders(machine.name).items()
            if not is_ours(job) or str(job.id) in self._jobs_in_use or self._allocations[gpus[index].uuid]
        }

    def _may_borrow_for(self, seconds):
        machines = (machine for machine in self._world.machines.values() if machine.slurmd)
        lent = sum(is_loan(job) for machine in machines for job in self._holders(machine).values())
        outlasts = not self._loans.time_limit or 0 < seconds < 60 * self._loans.time_limit
        return outlasts and (self._loans.max_gpus is None or lent < self._loans.max_gpus)


class EmptySharedRoom(SharedRoom):
    """What could run if nothing else did."""

    def __init__(self, world, pods):
        super().__init__(world, [pod for pod in pods if not node_of(pod)])

    def _holders(self, machine):
        return {}

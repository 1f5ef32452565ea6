"""Promise 8 and the rules of loans, judged by the hardware, the kubelet and Slurm."""

from dataclasses import dataclass

from gresgate.lab.slurm.sim_cluster import SimJob
from tests.simulation.clock import now
from tests.simulation.manifests import is_live, name_of, node_of, uid, whole_gpus_of
from tests.simulation.promises import Promises, is_loan
from tests.simulation.shared_machines import has_mig

# How early a pod is stopped for its time limit: its grace period, the margin, and the second that Slurm rounds off.
_STOPPING_SECONDS = 30 + 2 + 1


@dataclass(eq=False)
class Grant:
    """One run of a job, and what Slurm gave it."""

    job: SimJob
    restarts: int
    gpus: dict[str, tuple[int, ...]]
    ends: float  # 0 if it has no time limit


class SharingPromises(Promises):
    def __init__(self, world):
        super().__init__(world)
        self._grants = {}  # by the job's identity, since Slurm gives ids out again, and its restart count
        self._last_grants = {}  # by node and index
        self._loans = {}  # the grant of the loan on which each slice pod was bound, by its UID
        self._boots = {}  # of its node, when each pod was allotted its devices
        self._opened = set()  # the loans that a ledger has had as Open: the grant, and the boot
        self.fixed_on = set()  # the GPUs that came with MIG on, and cannot switch

    def note_running_jobs(self):
        super().note_running_jobs()
        for job in self._world.slurm.jobs.values():
            if job.state == "RUNNING" and (key := (id(job), job.restarts)) not in self._grants:
                grant = self._grants[key] = Grant(job, job.restarts, dict(job.gpus), job.ends)
                self._last_grants |= {(node, index): grant for node, held in job.gpus.items() for index in held}

    def on_tick(self):
        super().on_tick()
        for machine in self._world.machines.values():
            self.check_gpus(machine)
        if (most := self._world.settings.slurm.loans.max_gpus) and not self._world.has_had_two_leaders:
            self.hold(8, sum(map(is_loan, self._our_jobs())) <= most, "there are more loans than maxGpus")

    def on_start(self, machine, pod):
        super().on_start(machine, pod)
        if wanted := whole_gpus_of(pod):
            gpus = machine.containers[uid(pod)].gpus
            self.hold(8, len(gpus) == wanted, f"pod {name_of(pod)} asks for {wanted} GPUs, and has {len(gpus)}")
            if machine.slurmd:
                indices = sorted(map(machine.slurmd.gpus.index, gpus))
                is_exact = indices == sorted(self._grant_of(pod).gpus[machine.name])
                self.hold(8, is_exact, f"pod {name_of(pod)} has other GPUs than its job")
        self.check_gpus(machine)

    def check_gpus(self, machine):
        """Is called whenever a GPU, a fence, a container or one of Slurm's grants may have changed."""
        whole = [container for container in machine.containers.values() if whole_gpus_of(container.pod)]
        for index, gpu in enumerate(machine.slurmd.gpus if machine.slurmd else machine.hardware.gpus):
            pods = [container.pod for container in whole if any(held is gpu for held in container.gpus)]
            if not machine.switches:
                self.hold(8, has_mig(gpu) == (gpu.uuid in self.fixed_on), "a GPU that needs a reset was switched")
            if pods or has_mig(gpu):
                where = f"GPU {index} of {machine.name}"
                self.hold(8, len(pods) <= 1, f"two pods have {where}")
                self.hold(8, not (pods and has_mig(gpu)), f"{where} has MIG on under a whole-GPU pod")
                if machine.slurmd and machine.is_up:
                    self._check_held_back(machine, index, where, *pods[:1])

    def _check_held_back(self, machine, index, where, pod=None):
        """A GPU that a pod has, or that has MIG on, was last granted for just that, and Slurm cannot hand it on."""
        slurmd, last = machine.slurmd, self._last_grants.get((machine.name, index))
        if pod and not slurmd.has_epilog and not self.job_runs(pod):
            return  # only KillWait stands between such a pod and the next job
        if pod:
            self.hold(8, last is self._grant_of(pod), f"Slurm has granted {where} to another job than its pod's")
        else:
            self.hold(8, slurmd.has_epilog, f"{where} is lent, though the node has no Epilog")
            is_lent = (last, str(machine.boots)) in self._opened
            self.hold(8, is_lent, f"{where} has MIG on, and Slurm has granted it to no open loan")
        if last:
            self._check_fence(machine, last, f"{where} is in use")

    def _check_fence(self, machine, grant, what):
        """The job's fence is up, and its Epilog has not missed it: that has yet to end, or has drained the node."""
        job, slurm = grant.job, self._world.slurm
        self.hold(8, machine.slurmd.is_fenced(job.id), f"{what}, and job {job.id} has no fence")
        if machine.slurmd.has_epilog and not self._still_runs(job, grant.restarts):
            holders = slurm.gpu_holders(machine.name)
            is_held = all(holders.get(index) is job for index in grant.gpus[machine.name])
            is_drained = machine.slurmd.awaits_admin
            self.hold(8, is_held or is_drained, f"{what}, and Slurm has taken the GPUs of job {job.id} back")

    def on_cancel(self, job):
        super().on_cancel(job)
        for name, indices in job.gpus.items() if is_loan(job) and self._still_runs(job, job.restarts) else ():
            gpu = self._world.machines[name].slurmd.gpus[indices[0]]
            self.hold(8, not has_mig(gpu), f"loan {job.id} was cancelled while its GPU had MIG on")
        for pod in filter(is_live, self._world.api.all("pods")):
            if (loan := self._loans.get(uid(pod))) and loan.job is job:
                self.hold(3, not self._still_runs(job, loan.restarts), f"loan {job.id} was cancelled under a pod")

    def _check_ledger(self, old, new):
        super()._check_ledger(old, new)
        before = set(old.spec.allocations if old else ())
        for added in set(new.spec.allocations if new else ()) - before:
            self._boots[added.pod.uid] = added.boot_id
            if added.job and not added.is_whole:
                is_open = any(
                    (loan.gpu, loan.job, loan.state) == (added.gpu, added.job, "Open") for loan in new.spec.loans
                )
                self.hold(8, is_open, f"a slice was allotted on loan {added.job}, which is not open")
        states = {loan.attempt: loan.state for loan in (old.spec.loans if old else ())}
        for loan in new.spec.loans if new else ():
            was_returning, is_returning = states.get(loan.attempt) == "Returning", loan.state == "Returning"
            self.hold(8, is_returning or not was_returning, f"loan {loan.job} was opened again")
            if loan.state == "Open" != states.get(loan.attempt):
                self._check_opening(self._world.machines[new.key], loan)
            if is_returning and not (was_returning or loan.ended) and loan.boot_id == new.status.boot_id:
                has_slices = any((a.gpu, a.job) == (loan.gpu, loan.job) for a in new.spec.allocations)
                self.hold(8, not has_slices, f"loan {loan.job} was given back with slices on it")

    def _check_opening(self, machine, loan):
        grant = self._grant_of_loan(loan.uid, loan.restarts)
        self._opened.add((grant, loan.boot_id))
        if loan.boot_id == str(machine.boots):
            self._check_fence(machine, grant, "a loan was opened")

    def _check_binding(self, pod):
        super()._check_binding(pod)
        machine = self._world.machines[node_of(pod)]
        if uid(pod) in self._runs and not whole_gpus_of(pod):
            self._check_loan_of(pod)
        elif uid(pod) in self._runs and self._boots[uid(pod)] == str(machine.boots):
            self._check_fence(machine, self._grant_of(pod), f"pod {name_of(pod)} was bound")

    def _check_loan_of(self, pod):
        ledger = self._world.api.find("gpunodes", node_of(pod))["spec"]
        jobs = {allocation.get("job") for allocation in ledger["allocations"] if allocation["pod"]["uid"] == uid(pod)}
        for entry in (entry for entry in ledger.get("loans", ()) if entry["job"] in jobs):
            self._loans[uid(pod)] = self._grant_of_loan(entry["uid"], entry.get("restarts", 0))
        self.hold(8, loan := self._loans.get(uid(pod)), f"pod {name_of(pod)} was bound with no loan")
        if loan and loan.ends:
            self.hold(3, 0 < self._grant_of(pod).ends <= loan.ends, f"pod {name_of(pod)}'s loan ends before its job")

    def _grant_of(self, pod):
        job, restarts = self._runs[uid(pod)]
        return self._grants[id(job), restarts]

    def _grant_of_loan(self, loan_uid, restarts):
        return next(
            each for each in self._grants.values() if loan_uid in each.job.comment and each.restarts == restarts
        )

    def job_runs(self, pod):
        """Says whether the pod's own job runs, and the loan that it is on."""
        loan = self._loans.get(uid(pod))
        return super().job_runs(pod) and (loan is None or self._still_runs(loan.job, loan.restarts))

    def _may_be_deleted(self, pod, reason):
        if reason == "TimeLimitReached" and 0 < self._grant_of(pod).ends <= now() + _STOPPING_SECONDS:
            return True
        # A reboot ends the node's jobs, though Slurm learns of it only when slurmd is back.
        machine = self._world.machines[node_of(pod)]
        has_rebooted = machine.slurmd and self._boots[uid(pod)] != str(machine.boots)
        return has_rebooted or super()._may_be_deleted(pod, reason)

    def check_at_rest(self):
        super().check_at_rest()
        in_use = [
            self._loans[uid(pod)].job for pod in self._world.api.all("pods") if is_live(pod) and uid(pod) in self._loans
        ]
        for job in filter(is_loan, self._our_jobs()):
            self.hold(4, job.state == "PENDING" or job in in_use, f"loan {job.id} has no pod")

    def check_nothing_is_left(self):
        super().check_nothing_is_left()
        world = self._world
        self.hold(4, not any(record["spec"].get("loans") for record in world.api.all("gpunodes")), "a loan is left")
        self.hold(4, not any(node.reason for node in world.slurm.nodes.values()), "a node is left drained")
        for machine in world.machines.values():
            carved = {gpu.uuid for gpu in machine.hardware.gpus if has_mig(gpu)}
            self.hold(8, carved <= self.fixed_on, f"a GPU of {machine.name} is left with MIG on")
            self.hold(4, not any(machine.fences.glob("[0-9]*")), f"a fence is left on {machine.name}")

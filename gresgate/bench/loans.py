"""How fast a GPU is lent and given back on real Slurm, and what a slice costs on a loan beside a carved node.

Each time is counted from the last look that did not show its beginning, which errs against gresgate.
"""

import random
import time
from collections.abc import Callable

from gresgate.bench.figures import Report, machine, ratio, with_p95
from gresgate.core.reasons import Reason
from gresgate.lab import startup
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.lab.plan import LOAN_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.user import User

_LENDER, _CARVED = "shared-0", "hpc-mig-0"
_IDLE_SECONDS, _LOOK_SECONDS, _LONGEST_SECONDS = 1, 0.02, 60
_VALUES = {"slurm": {"loans": {"idleSeconds": _IDLE_SECONDS}, "bindSeconds": 3}}  # to make a long wait short
_SHAPE = Shape(mig_nodes=0, slurm_nodes=0, slurm_mig_nodes=1, shared_nodes=1, slurm="real", values=_VALUES)


def measure(samples: int, pods: int, say: Callable[[str], object]) -> Report:
    say("Starting a lab with real Slurm")
    with startup.temporary(_SHAPE) as lab:
        timer, lent, returned = _Timer(lab), [], []
        for number in range(samples):
            lent.append(timer.lend(name := f"first-{number}", after_a_long_wait=number % 2 == 1))
            returned.append(timer.give_back(name))
            say(f"Loan {number + 1}: its pod was bound after {lent[-1]:.2f} s; free after {returned[-1]:.2f} s")
        timer.lend("keeps-the-loan")
        starts: dict[str, list[float]] = {_LENDER: [], _CARVED: []}
        for number in range(pods):
            for node in random.sample(list(starts), len(starts)):
                starts[node].append(timer.start(f"{node}-{number}", node))
            say(f"Pod {number + 1}: {starts[_LENDER][-1]:.2f} s on the loan, {starts[_CARVED][-1]:.2f} s if carved")
        return {
            "loan_running_to_pod_bound_seconds": with_p95(lent),
            "idle_time_over_to_gpu_free_seconds": with_p95(returned),
            "created_to_ready_seconds": {
                "on_a_loan": with_p95(starts[_LENDER]),
                "on_a_carved_node": with_p95(starts[_CARVED]),
            },
            "ratio_to_carved_node": ratio(starts[_LENDER], starts[_CARVED]),
            "machine": machine(lab) | {"slurm": lab.real_slurm.command("sinfo", "-V").split()[-1]},
        }


class _Timer:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._slurm, self._user = Operator(lab.plan), User(lab.api, "shared")
        self._loan = 0

    def lend(self, name: str, after_a_long_wait: bool = False) -> float:
        """Times a pod from its loan's start to its bind. One that has waited long needs a new job of its own first."""
        slurm, user = self._slurm, self._user
        blocker = slurm.sbatch_gpus(1, _LENDER)
        wait_for(lambda: slurm.state(blocker) == "RUNNING", "a job to take the GPU")
        self._create(name, _LENDER)
        user.until_waiting(name, Reason.LOAN_PENDING)
        (self._loan,) = wait_for(lambda: [job for job in slurm.live_jobs() if self._is_a_loan(job)], "the loan")
        if after_a_long_wait:
            user.until(name, "give its job back", lambda: not user.job_of(name))
        _fall_out_of_step()
        began = _last_before(lambda: slurm.state(self._loan) != "PENDING", "the loan", lambda: slurm.scancel(blocker))
        _last_before(lambda: user.node_of(name), "the bind")
        seconds = time.monotonic() - began
        user.until_ready(name)
        return seconds

    def give_back(self, name: str) -> float:
        """Times a loan from the end of its idle time until it, and its Epilog, are over."""
        _fall_out_of_step()
        began = _last_before(lambda: not self._lab.gpus(_LENDER), "the slice to go", lambda: self._user.delete(name))
        _last_before(lambda: self._loan not in self._slurm.live_jobs(), "the loan to end")
        return time.monotonic() - began - _IDLE_SECONDS

    def start(self, name: str, node: str) -> float:
        """Times a pod from its creation until it is Ready, and removes it."""
        user = self._user
        _fall_out_of_step()
        began = time.monotonic()
        self._create(name, node)
        _last_before(lambda: user.condition(name, "Ready").get("status") == "True", "the pod to be Ready")
        seconds, job = time.monotonic() - began, user.job_of(name)
        user.delete(name)
        wait_for(lambda: job not in self._slurm.live_jobs(), "the pod's job to end")
        return seconds

    def _is_a_loan(self, job: int) -> bool:
        return bool(self._slurm.job(job)["user_name"] == LOAN_USER)

    def _create(self, name: str, node: str) -> None:
        self._user.create(name, {"1g.10gb": 1}, nodeSelector={"kubernetes.io/hostname": node})


def _last_before(has_happened: Callable[[], object], what: str, cause: Callable[[], object] = lambda: None) -> float:
    """Causes something and waits for it. Returns the last time at which it is known not to have happened."""
    began = not_yet = time.monotonic()
    cause()
    while (looked_at := time.monotonic()) and not has_happened():
        if (not_yet := looked_at) > began + _LONGEST_SECONDS:
            raise LabError(f"waited {_LONGEST_SECONDS} s for {what}")
        time.sleep(_LOOK_SECONDS)
    return not_yet


def _fall_out_of_step() -> None:
    """Waits for a random part of gresgate's poll of Slurm, and of Slurm's own second."""
    time.sleep(random.random())

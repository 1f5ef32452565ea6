"""How fast pods follow their jobs on real Slurm, and how often Slurm is asked, with thousands of jobs in its queue."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable

from gresgate.bench.burst import PARTS, Costs, cpu_seconds, until, until_idle
from gresgate.bench.fabric import for_each
from gresgate.bench.figures import Report, compared, machine, spread, with_p95
from gresgate.cluster.job_cache import UNSEEN_READS
from gresgate.core.reasons import Reason
from gresgate.kube.client import Kube
from gresgate.lab import startup
from gresgate.lab.api import pods_path
from gresgate.lab.lab import Lab
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.user import User, container

_OURS_ONE_IN, _POLLS, _LOOK_SECONDS = 10, 10, 0.02
_BACKFILL_SECONDS = 30  # Slurm's default. It answers nobody during a pass, which takes 0.3 s over this queue.
_URGENT = {"slurm.gresgate.io/partition": "high"}  # or it would stand behind the whole queue
_PARTS = PARTS | {daemon: (daemon,) for daemon in ("slurmctld", "slurmrestd")}


def measure(
    jobs: int,
    samples: int,
    say: Callable[[str], object],
    sweep: int = 1000,
    rest_seconds: float = 60,
    poll_seconds: float | None = None,
    rounds: int = 3,
) -> Report:
    say("Starting a lab with real Slurm")
    values = {"slurm": {"pollSeconds": poll_seconds}} if poll_seconds else {}
    shape = Shape(mig_nodes=0, slurm_nodes=2, slurm="real", backfill_seconds=_BACKFILL_SECONDS, values=values)
    with startup.temporary(shape) as lab:
        slurm, user = Operator(lab.plan), User(lab.api, "hpc")
        say(f"Queueing {jobs} jobs, a tenth of them for pods")
        for number in range(jobs):
            if number % _OURS_ONE_IN:
                slurm.sbatch("gpu:1", hold=True)
            else:
                user.create(f"queued-{number}", {"gpu": 1}, nodeSelector={"kubernetes.io/hostname": "hpc-1"})
        wait_for(lambda: _calls(lab, "submit") >= jobs // _OURS_ONE_IN, "every pod's job", 600)
        wait_for(lambda: _calls_a_poll(lab)["job"] < UNSEEN_READS / 2, "every job to have been read once", 600)
        calls, load = _calls_a_poll(lab), _load_at_rest(lab, rest_seconds)
        binds, deletions = [], []
        for number in range(samples):
            binds.append(_until_bound(slurm, user, name := f"pod-{number}"))
            deletions.append(_until_deleted(slurm, user, name))
            say(f"Pod {number + 1}: bound after {binds[-1]:.2f} s, deleted after {deletions[-1]:.2f} s")
        say(f"Submitting sweeps of {sweep} pods, each followed by as many jobs with sbatch")
        return {
            "jobs": jobs,
            "sweep": _sweeps(lab, sweep, rounds),
            "running_to_bound_seconds": with_p95(binds),
            "ended_to_deleted_seconds": with_p95(deletions),
            "calls_per_poll": calls,
            "at_rest": load,
            "machine": machine(lab) | {"slurm": lab.real_slurm.command("sinfo", "-V").split()[-1]},
        }


def _sweeps(lab: Lab, count: int, rounds: int) -> Report:
    """Times a sweep of pods and as many calls of sbatch, in turns. The jobs of both stay in the queue."""
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for number in range(rounds):
        for name, value in asyncio.run(_sweep(lab, f"sweep-{number}", count)).items():
            samples[name].append(value)
        samples["sbatch"].append(_sbatch_seconds(lab, count))
    return {
        "count": count,
        "seconds": {name: spread(samples[name])["median"] for name in ("creates", "pods", "sbatch")},
        **compared("ratio_to_sbatch", samples["pods"], samples["sbatch"]),
        "api_writes_per_pod": spread(samples["writes"]),
        "cpu_ms_per_pod": {part: spread(samples[part]) for part in _PARTS},
    }


async def _sweep(lab: Lab, name: str, count: int) -> dict[str, float]:
    """Times pods from the first create until the last (`creates`), and until Slurm has all their jobs (`pods`).

    The costs are counted until the writes have ended, which also leaves the machine to the next contender.
    """
    costs, submitted = Costs(lab, _PARTS), _calls(lab, "submit")
    pods = (
        {"metadata": {"name": f"{name}-{n}"}, "spec": {"containers": [container({"gpu": 1})]}} for n in range(count)
    )

    async def all_have_a_job() -> bool:
        return _calls(lab, "submit") >= submitted + count

    async with Kube(lab.plan.kubeconfig) as kube:
        began = time.monotonic()
        await for_each(pods, lambda pod: kube.send("POST", pods_path("hpc"), pod))
        creates = time.monotonic() - began
    await until(all_have_a_job, "every pod's job")
    seconds = {"creates": creates, "pods": time.monotonic() - began}
    await until_idle(lab, "apiserver")
    return seconds | costs.of_each(count)


def _sbatch_seconds(lab: Lab, count: int) -> float:
    began = time.monotonic()
    for _ in range(count):
        lab.real_slurm.command("sbatch", "--gres=gpu:1", "--output=/dev/null", "--chdir=/", "--wrap=sleep 1000")
    return time.monotonic() - began


def _calls(lab: Lab, call: str = "") -> float:
    return lab.metric("gresgate_slurm_calls_total", **({"call": call} if call else {}))


def _calls_a_poll(lab: Lab) -> dict[str, float]:
    """Counts the calls to Slurm for each poll, which is one list of states."""
    kinds = ("states", "job", "nodes", "")
    before = [_calls(lab, kind) for kind in kinds]
    wait_for(lambda: _calls(lab, "states") >= before[0] + _POLLS, "polls", 120)
    polls, reads, node_lists, total = (_calls(lab, kind) - count for kind, count in zip(kinds, before, strict=True))
    return {"job": round(reads / polls, 1), "nodes": round(node_lists / polls, 2), "all": round(total / polls, 1)}


def _load_at_rest(lab: Lab, seconds: float) -> Report:
    """Measures what polling costs. slurmctld's own scheduling passes count too."""
    calls = _calls(lab)
    before = {name: cpu_seconds(lab, name) for name in ("slurmctld", "slurmrestd")}
    time.sleep(seconds)
    shares = {name: round(100 * (cpu_seconds(lab, name) - cpu) / seconds, 1) for name, cpu in before.items()}
    return {"calls_per_second": round((_calls(lab) - calls) / seconds, 1), "percent_of_a_core": shares}


def _until_bound(slurm: Operator, user: User, name: str) -> float:
    """Times a pod from its job's start to its bind.

    It counts from the last look that did not find the job running, which errs against gresgate.
    """
    blocker = slurm.sbatch("gpu:1", required_nodes=["hpc-0"], partition="high")
    wait_for(lambda: slurm.state(blocker) == "RUNNING", "a job to take the GPU")
    user.create(name, {"gpu": 1}, nodeSelector={"kubernetes.io/hostname": "hpc-0"}, annotations=_URGENT)
    user.until_waiting(name, Reason.SLURM_PENDING)
    job = user.job_of(name)
    time.sleep(random.random() / 2)  # out of step with the poll
    slurm.scancel(blocker)
    pending_at = time.monotonic()
    while (looked_at := time.monotonic()) and slurm.state(job) == "PENDING":
        pending_at = looked_at
        time.sleep(_LOOK_SECONDS)
    user.until(name, "be bound", lambda: user.node_of(name))
    return time.monotonic() - pending_at


def _until_deleted(slurm: Operator, user: User, name: str) -> float:
    job = user.job_of(name)
    time.sleep(random.random() / 2)
    began = time.monotonic()
    slurm.scancel(job)
    user.until(name, "be deleted", lambda: not (pod := user.pod(name)) or "deletionTimestamp" in pod["metadata"])
    return time.monotonic() - began

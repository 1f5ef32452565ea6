"""What tests look at on shared nodes: the hardware and the kubelet on one side, and Slurm on the other."""

from contextlib import contextmanager, suppress

import psutil

from gresgate.core import names
from gresgate.lab.processes import wait_for

NODE = "shared-0"
GPU, SMALL, HALF, LARGE = {"gpu": 1}, {"1g.10gb": 1}, {"3g.40gb": 1}, {"7g.80gb": 1}
HURRIED = {"loans": {"idleSeconds": 1}, "nodePollSeconds": 1}


def settings(**values):
    return {names.SETTINGS_PREFIX + key: value for key, value in values.items()}


def run(user, pods, **options):
    for name, limits in pods.items():
        user.create(name, limits, **options)
    for name in pods:
        user.until_ready(name)


def gpus_of(lab, user, name):
    """Slurm's indices of the GPUs that the pod's containers have."""
    return [gpu["index"] for gpu in lab.devices(user.node_of(name)) if f"{user.namespace}/{name}" in gpu["pods"]]


def granted(slurm, job, node=NODE):
    return list(slurm.gpus(job)[node])


def carved(lab, node=NODE):
    return [gpu["index"] for gpu in lab.devices(node) if gpu["mig"]]


def is_whole_and_unused(lab, node=NODE):
    return not any(gpu["mig"] or gpu["pods"] for gpu in lab.devices(node))


def until_state(slurm, job, *states, seconds=30):
    wait_for(lambda: slurm.state(job) in states, f"job {job} to be {states}", seconds)


def running_sbatch(slurm, gpus, node=NODE, **fields):
    until_state(slurm, job := slurm.sbatch_gpus(gpus, node, **fields), "RUNNING")
    return job


@contextmanager
def stopped(lab, part, node=None):
    lab.stop(part, node)
    try:
        yield
    finally:
        lab.start(part, node=node)


@contextmanager
def failing(lab, *calls, node=NODE):
    lab.order(node, "fail", calls=calls)
    try:
        yield
    finally:
        lab.order(node, "fail", calls=[])


def loans(slurm):
    return [job for job in slurm.live_jobs() if slurm.job(job)["name"] == "gresgate-loan"]


def run_gang(lab, user, limits, size):
    """Returns the gang's one job, and the GPUs that its pod has on each node."""
    pods = {f"rank-{rank}": limits for rank in range(size)}
    run(user, pods, labels={names.GANG: "ranks", names.GANG_SIZE: str(size)})
    (job,) = set(map(user.job_of, pods))
    return job, {user.node_of(name): gpus_of(lab, user, name) for name in pods}


def waiting_epilogs(lab):
    """The jobs whose Epilog runs on one of this lab's nodes."""
    jobs = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "sh" and f"gresgate-epilog {lab.plan.runtime}/" in " ".join(process.cmdline()):
                jobs.add(int(process.environ()["SLURM_JOB_ID"]))
    return jobs

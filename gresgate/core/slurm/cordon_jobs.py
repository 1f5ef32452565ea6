"""Decides how to keep Slurm's jobs off a cordoned GPU.

Slurm can neither drain one GPU nor be asked for a certain one. So one job is submitted for each GPU of the node that is
free, and all are cancelled but the one that gets the cordoned GPU.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gresgate.core.slurm.jobs import Job


class Steps(NamedTuple):
    holding: dict[int, int]  # the job that has each cordoned GPU, by Slurm's index
    cancel: list[Job]
    submit: int


def next_steps(cordoned: Collection[int], jobs: Sequence[Job], in_use: Collection[int], node: str, gpus: int) -> Steps:
    """`jobs` are the unended ones for the cordons of this node, and `in_use` the GPUs that any job has."""
    if requeued := [job for job in jobs if job.is_pending and job.restarts]:
        # Slurm holds these back for two minutes, in which any other job could get the GPU.
        steps = next_steps(cordoned, [job for job in jobs if job not in requeued], in_use, node, gpus)
        return steps._replace(cancel=steps.cancel + requeued)
    holding = {index: job.id for job in jobs for index in job.gpus.get(node, ()) if index in cordoned}
    pending = [job for job in jobs if job.is_pending]
    astray = [job for job in jobs if not job.is_pending and job.id not in holding.values()]
    missing, free = set(cordoned) - holding.keys(), set(range(gpus)) - set(in_use)
    if missing & free:
        # Jobs that have gone astray keep the others from doing the same, but not while those have to wait.
        is_held_up = any(job.is_held_up for job in pending)
        return Steps(holding, astray if is_held_up else [], 0 if is_held_up else max(0, len(free) - len(pending)))
    # On a full node one job waits, so that it and no other gets the GPU when that is freed.
    waiting = int(bool(missing) and not free and not astray)
    return Steps(holding, astray + pending[waiting:], max(0, waiting - len(pending)))


def while_drained(steps: Steps, jobs: Sequence[Job]) -> Steps:
    """Lets a drained node become idle. The jobs that then wait for its free GPUs start first when it is resumed."""
    return Steps({}, [job for job in jobs if not job.is_pending or job in steps.cancel], steps.submit)

"""Asks whether Slurm would take a job, by submitting it held and cancelling it. slurmrestd has no `--test-only`.

A trial cannot run, for it is held. It cannot leak, for Slurm ends it at its deadline if the cancel never comes. The
service ignores it, for it carries no tag.
"""

import time

from msgspec import Struct, field

from gresgate.core.durations import UNLIMITED
from gresgate.core.objects.node_resources import NodeResources
from gresgate.core.objects.pod import PodRef
from gresgate.core.objects.records import Record
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import Tag
from gresgate.slurm import wire
from gresgate.slurm.api import UNKNOWN_USER, SlurmError
from gresgate.slurm.transport import Refusal, Transport

NAME = "gresgate-doctor"
DEADLINE_SECONDS = 600  # room for this machine's clock to be behind slurmctld's

# Slurm's error numbers that only a trial tells apart.
NOT_IN_GROUP, NO_SUCH_NODES, PARTITION_BARS_JOB, OVER_A_LIMIT, INVALID_TIME_LIMIT = 2003, 2014, 2015, 2050, 2051

_UNKNOWN_UID = 99  # what Slurm makes of a name that it cannot resolve
_BARRED_WORDS = "Requested partition configuration not available now"


class Request(Record, frozen=True):
    user: str
    account: str = ""
    partition: str = ""
    qos: str = ""
    resources: NodeResources = NodeResources()  # on its one node
    excluded: frozenset[str] = frozenset()
    external: bool = False
    minutes: int = 1  # its time limit; 0 leaves that to Slurm


class Accepted(Record, frozen=True):
    partition: str
    all_memory: bool | None = None  # whether Slurm filled in no default; None if it does not say
    account: str = ""
    qos: str = ""


class Rejected(Record, frozen=True):
    number: int
    words: str


async def try_job(transport: Transport, request: Request) -> Accepted | Rejected:
    try:
        submitted = await transport.call("trial", "POST", "job/submit", _Submitted, _submission(request), request.user)
    except Refusal as refusal:
        return Rejected(refusal.number, str(refusal))
    path = f"job/{submitted.job_id}"
    try:
        jobs = (await transport.call("trial", "GET", path, _Jobs)).jobs
    finally:
        await transport.call("trial", "DELETE", path, wire.Reply)
    if not jobs:
        raise SlurmError(f"Slurm's reply for job {submitted.job_id} does not hold that job")
    return _outcome(jobs[0], submitted.warnings)


def _submission(request: Request) -> dict[str, object]:
    """Builds a placeholder's own request, so that a job_submit plugin judges what it would judge for a pod."""
    settings = JobSettings(request.account, request.partition, request.qos, job_name=NAME, timelimit=request.minutes)
    spec = JobSpec(
        Tag("", PodRef("", "", "")), request.user, settings, request.resources, 1, request.excluded, request.external
    )
    job = {key: value for key, value in wire.submission(spec)["job"].items() if key != "argv"}
    job |= {"comment": "A trial, which never runs", "hold": True, **_deadline(request.minutes)}
    return {"job": job if request.external else job | {"script": "#!/bin/sh\n"}}


def _deadline(minutes: int) -> dict[str, object]:
    """Returns the fields with which Slurm ends the trial by itself.

    Slurm ends a pending job once its time limit, or its minimum time if it has one, no longer fits before its deadline.
    """
    soon = int(time.time()) + DEADLINE_SECONDS
    if minutes in (0, UNLIMITED):
        return {"deadline": soon + 60, "time_minimum": 1}
    return {"deadline": soon + 60 * minutes}


class _Submitted(Struct):
    job_id: int
    warnings: list[wire.Problem] = []


class _Memory(Struct):
    set: bool = False
    number: int = 0


class _JobInfo(Struct):
    user_id: int
    partition: str = ""
    account: str = ""
    qos: str = ""
    state_description: str = ""
    memory_per_node: _Memory = field(default_factory=_Memory)
    memory_per_cpu: _Memory = field(default_factory=_Memory)


class _Jobs(Struct):
    jobs: list[_JobInfo]


def _outcome(job: _JobInfo, warnings: list[wire.Problem]) -> Accepted | Rejected:
    """Judges a job that Slurm has taken.

    Without accounting, Slurm takes a job of nobody's. Without EnforcePartLimits, it takes one that can never run.
    """
    if job.user_id == _UNKNOWN_UID:
        return Rejected(UNKNOWN_USER, f"The job belongs to uid {_UNKNOWN_UID}, which stands for an unknown user")
    if any(_BARRED_WORDS in str(warning) for warning in warnings):
        return Rejected(PARTITION_BARS_JOB, job.state_description or _BARRED_WORDS)
    memory = [given.number for given in (job.memory_per_node, job.memory_per_cpu) if given.set]
    return Accepted(job.partition, not any(memory) if memory else None, job.account, job.qos)

"""slurmrestd's JSON, v0.0.40 and later."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from gresgate.core.durations import UNLIMITED
from gresgate.core.errors import Invalid
from gresgate.core.objects.gres import Gres, parse_gres
from gresgate.core.slurm.external_nodes import ExternalNode
from gresgate.core.slurm.job_spec import MCS_LABEL, JobSpec
from gresgate.core.slurm.jobs import Job, Tag
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.slurm.api import PLACEHOLDER_SCRIPT, SlurmError
from gresgate.slurm.gpu_indices import gpus_by_node
from gresgate.slurm.hosts import as_listed, in_gang_order, names_in

_SHARED = {"User": ["user"], "MCS": ["mcs"], "Node": ["none"]}


class Problem(Struct):
    error_number: int = 0
    error: str = ""
    description: str = ""

    def __str__(self) -> str:
        return self.error or self.description


class _KillError(Struct):
    code: int = 0
    message: str = ""


class _KillStatus(Struct):
    error: _KillError = field(default_factory=_KillError)


class Reply(Struct):
    """The part that all replies share. Any may carry errors, whatever its HTTP status."""

    errors: list[Problem] | None = None
    status: list[_KillStatus] | None = None

    def problems(self) -> Iterator[Problem]:
        yield from self.errors or ()
        yield from (Problem(s.error.code, s.error.message) for s in self.status or () if s.error.code)


class Number(Struct):
    number: int = 0


class _JobState(Struct, gc=False):
    job_id: str | int
    state: tuple[str, ...]


class States(Struct):
    jobs: list[_JobState]

    def by_id(self) -> dict[int, tuple[str, ...]]:
        """Returns the states of plain jobs.

        Array tasks (7_1) and parts of heterogeneous jobs (7+1) are never placeholders.
        """
        return {int(job.job_id): job.state for job in self.jobs if str(job.job_id).isdecimal()}


class _AllocatedNodes(Struct):
    list: str


class _Resources(Struct):
    nodes: str | _AllocatedNodes  # the list itself in v0.0.40


class JobInfo(Struct):
    job_id: int
    job_state: tuple[str, ...]
    # Required, because a reply without them would make the job look like someone else's, or like another run.
    comment: str
    nodes: str
    restart_cnt: int
    command: str = ""
    user_id: int | None = None
    user_name: str = ""  # by slurmrestd's host, which may not know the user, or may add a realm
    excluded_nodes: str = ""
    state_reason: str = ""
    state_description: str = ""
    priority: Number = field(default_factory=Number)
    submit_time: Number = field(default_factory=Number)
    preemptable_time: Number | None = None
    start_time: Number = field(default_factory=Number)
    end_time: Number = field(default_factory=Number)
    preempt_time: Number = field(default_factory=Number)
    # Decoded apart, so that a form that we do not know costs the job its indices and no more.
    job_resources: Raw = Raw()
    gres_detail: Raw = Raw()

    def to_job(self) -> Job:
        command = Tag.read(self.command)
        tag = command or Tag.read(self.comment)
        return Job(
            id=self.job_id,
            states=self.job_state,
            user=self.user_name,
            tag=tag,
            nodes=in_gang_order(self.nodes) if tag else (),
            excluded=names_in(self.excluded_nodes if tag else ""),
            restarts=self.restart_cnt,
            reason=self.state_reason,
            start_time=self.start_time.number,
            end_time=self.end_time.number,
            preempted=bool(self.preempt_time.number),
            uid=self.user_id,
            submit_time=self.submit_time.number,
            preemptible=self.preemptable_time is None or bool(self.preemptable_time.number),
            tag_is_command=command is not None,
            gpus=self.gpus() if tag else {},
            description=self.state_description,
        )

    def gpus(self) -> dict[str, tuple[int, ...]]:
        """Reads `gres_detail`. It follows the node list of the job's resources, for the job's own may be sorted."""
        try:
            nodes = msgspec.json.decode(self.job_resources, type=_Resources).nodes
            details = msgspec.json.decode(self.gres_detail, type=list[str])
            return gpus_by_node(as_listed(nodes if isinstance(nodes, str) else nodes.list), details)
        except (msgspec.DecodeError, SlurmError):
            return {}


class Jobs(Struct):
    jobs: list[JobInfo]


class Submitted(Struct):
    job_id: int


class NodeInfo(Struct):
    name: str
    state: frozenset[str]
    gres: str = ""
    reason: str = ""
    features: tuple[str, ...] = ()
    slurmd_start_time: Number = field(default_factory=Number)

    def to_node(self) -> SlurmNode:
        return slurm_node(self.name, self.state, self.gres, self.reason, self.features, self.slurmd_start_time.number)


class Nodes(Struct):
    nodes: list[NodeInfo]


def slurm_node(
    name: str, states: frozenset[str], gres: str, reason: str, features: tuple[str, ...], slurmd_start_time: int
) -> SlurmNode:
    parsed: tuple[Gres, ...] = ()
    with suppress(Invalid):  # one odd node must not hide all the others
        parsed = parse_gres(gres)
    in_service = states.isdisjoint(("DRAIN", "DOWN", "FAIL"))  # 24.11 keeps the reason of a drain that is over
    return SlurmNode(name, states, parsed, "" if in_service else reason, features, slurmd_start_time)


def submission(spec: JobSpec) -> dict[str, Any]:
    settings, per_node = spec.settings, spec.seat
    job = {
        "name": spec.name,
        "comment": str(spec.tag),
        "argv": [str(spec.tag)],  # shown as the job's command, which no job_submit.lua and no update can change
        "current_working_directory": "/",
        "environment": ["PATH=/usr/bin:/bin"],
        "minimum_nodes": spec.nodes,
        "maximum_nodes": spec.nodes,
        # Without a count of tasks Slurm 24.11 takes the fullest node with room, and with one the first.
        "tasks_per_node": 1 if spec.nodes > 1 else 0,
        "cpus_per_task": per_node.cpus,
        "memory_per_node": _number(per_node.mebibytes),  # left out when zero, which Slurm reads as all of it
        "tres_per_node": ",".join(f"gres/{item}" for item in per_node.gres),
        "shared": _SHARED.get(per_node.isolation),
        "mcs_label": MCS_LABEL if per_node.isolation == "MCS" else "",
        "excluded_nodes": sorted(spec.excluded),
        "time_limit": _number(settings.timelimit),
        "account": settings.account,
        "partition": settings.partition,
        "qos": settings.qos,
        "reservation": settings.reservation,
        "constraints": settings.constraints,
        "licenses": settings.licenses,
        "wckey": settings.wckey,
    }
    batch = {"script": PLACEHOLDER_SCRIPT, "standard_output": "/dev/null"}
    return {"job": {k: v for k, v in job.items() if v} | ({"flags": ["EXTERNAL_JOB"]} if spec.external else batch)}


def priority_update(priority: int) -> dict[str, Any]:
    return {"priority": _number(priority)}


def time_limit_update(minutes: int) -> dict[str, Any]:
    return {"time_limit": _number(minutes)}


def node_line(node: ExternalNode) -> str:
    line = f"NodeName={node.name} NodeAddr={node.address} State=EXTERNAL CPUs={node.cpus} RealMemory={node.mebibytes}"
    gres = f' Gres={",".join(map(str, node.gres))} GresConf="{"+".join(_gres_conf(node.gres))}"' if node.gres else ""
    return f"{line} Features={','.join(node.features)}{gres}"


def _gres_conf(gres: Iterable[Gres]) -> Iterator[str]:
    """Yields the node's gres.conf entries.

    Slurm drops a GPU that has no file, though nothing ever opens those of an external node.
    """
    files = count()
    for item in gres:
        kind = f"name={item.name}" + (f",type={item.type}" if item.type else "")
        if item.name == "gpu":
            yield from (f"{kind},count=1,file=/dev/nvidia{next(files)}" for _ in range(item.units))
        else:
            yield f"{kind},count={item.units}"


def _number(value: int) -> dict[str, Any] | None:
    if value == UNLIMITED:
        return {"set": False, "infinite": True}
    return {"set": True, "number": value} if value else None

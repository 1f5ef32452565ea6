"""What the pyslurm backend's worker processes do. Importing pyslurm reads slurm.conf, so only they import it."""

import importlib
import pwd
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec

from gresgate.core.durations import UNLIMITED
from gresgate.core.report.advice import unknown_user
from gresgate.core.slurm.job_spec import MCS_LABEL, JobSpec
from gresgate.core.slurm.jobs import Gone, Job, Tag
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.slurm import placeholder
from gresgate.slurm.api import ALREADY_DONE, NO_SUCH_JOB, Refused, SlurmError, explain_refusal, is_refusal
from gresgate.slurm.hosts import in_gang_order, names_in
from gresgate.slurm.wire import Jobs, slurm_node

_T = TypeVar("_T")
_SHARING = {"User": "user", "MCS": "mcs", "Node": "no"}


@cache
def _pyslurm() -> Any:
    return importlib.import_module("pyslurm")


def guarded(call: Callable[..., _T], *arguments: object) -> _T:
    try:
        return call(*arguments)
    except (ImportError, OSError, KeyError, ValueError) as error:
        raise SlurmError(f"pyslurm: {error}") from None
    except _pyslurm().RPCError as error:
        raise (Refused if is_refusal(error.errno) else SlurmError)(error.msg) from None


def states() -> dict[int, tuple[str, ...]]:
    """Lists job states with squeue, which makes the cheap request that slurmrestd makes.

    pyslurm can only load every field of every job.
    """
    listed = _output_of("squeue", "--only-job-state", "--states=all", "--noheader", "--format=%i %T")
    return {int(job_id): (state,) for job_id, state in map(str.split, listed.splitlines()) if job_id.isdecimal()}


def job(job_id: int) -> Job | Gone:
    try:
        info = _pyslurm().Job.load(job_id)
    except _pyslurm().RPCError as error:
        if error.errno == NO_SUCH_JOB:
            return Gone()
        raise
    tag = Tag.read(info.comment or "")
    return Job(
        id=job_id,
        states=(info.state,),
        user=info.user_name if tag else "",
        tag=tag,
        nodes=in_gang_order(info.allocated_nodes or "") if tag else (),
        excluded=names_in((tag and info.excluded_nodes) or ""),
        restarts=info.requeue_count,
        reason=info.state_reason,
        start_time=info.start_time or 0,
        end_time=info.end_time or 0,
        preempted=bool(info.preempt_time),
        uid=info.user_id,
        submit_time=info.submit_time or 0,
        gpus=_gpus(info) if tag else {},
    )


def _gpus(info: Any) -> dict[str, tuple[int, ...]]:
    if info.state == "RUNNING" and any("gpu" in name for name in info.gres_per_node):
        with suppress(SlurmError, OSError, msgspec.DecodeError):
            return _gpus_of_run(info.id, info.comment, info.requeue_count)
    return {}


@lru_cache(maxsize=16384)  # a run keeps its GPUs, and a failure is not remembered
def _gpus_of_run(job_id: int, comment: str, restarts: int) -> dict[str, tuple[int, ...]]:
    """Reads the indices with scontrol, for pyslurm 24.11 gives every job an empty layout."""
    shown = _output_of("scontrol", "--details", "--json", "show", "job", str(job_id))
    for info in msgspec.json.decode(shown, type=Jobs).jobs:
        if (info.job_id, info.comment, info.restart_cnt) == (job_id, comment, restarts) and (gpus := info.gpus()):
            return gpus
    raise SlurmError(f"scontrol shows no GPUs for job {job_id}")


def submit(spec: JobSpec) -> int:
    try:
        job_id = _submit(spec, pwd.getpwnam(spec.user))
    except KeyError:
        raise Refused(unknown_user(spec.user)) from None
    except _pyslurm().RPCError as error:
        if is_refusal(error.errno):
            raise Refused(explain_refusal(error.errno, error.msg, spec)) from None
        raise
    if isinstance(made := job(job_id), Job) and made.tag != spec.tag:
        cancel(made)  # pyslurm cannot set a job's command, so nothing else would say whose job this is
        raise Refused("a job_submit plugin changes the job's comment; exempt gresgate's jobs, or use slurmrestd")
    return job_id


def _submit(spec: JobSpec, account: pwd.struct_passwd) -> int:
    settings, per_node = spec.settings, spec.seat
    fields = {
        "name": spec.name,
        "comment": str(spec.tag),
        "user_id": account.pw_uid,
        "group_id": account.pw_gid,
        "working_directory": "/",
        "standard_output": "/dev/null",
        "environment": {"PATH": "/usr/bin:/bin"},
        "nodes": spec.nodes,
        "ntasks": spec.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": per_node.cpus,
        "memory_per_node": per_node.mebibytes,
        "gres_per_node": {str(item).rpartition(":")[0]: item.units for item in per_node.gres},
        "resource_sharing": _SHARING.get(per_node.isolation),
        "mcs_label": MCS_LABEL if per_node.isolation == "MCS" else "",
        "excluded_nodes": sorted(spec.excluded),
        "time_limit": "unlimited" if settings.timelimit == UNLIMITED else settings.timelimit,
        "partitions": settings.partition,
        "reservations": settings.reservation,
        **{
            name: getattr(settings, name) for name in ("priority", "account", "qos", "constraints", "licenses", "wckey")
        },
    }
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(placeholder.SCRIPT)
        script.flush()
        return int(
            _pyslurm().JobSubmitDescription(script=script.name, **{k: v for k, v in fields.items() if v}).submit()
        )


def exclude(job_id: int, excluded: list[str]) -> None:
    """Replaces a job's excluded nodes with scontrol, for pyslurm takes an empty list for "no change"."""
    _output_of("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(excluded)}")


def set_time_limit(target: Job, minutes: int) -> None:
    """Sets the limit with scontrol, for pyslurm cannot act as the job's user, and Slurm lets root exceed any limit."""
    limit = "UNLIMITED" if minutes == UNLIMITED else minutes
    try:
        _output_of("scontrol", f"--uid={target.user}", "update", f"JobId={target.id}", f"TimeLimit={limit}")
    except SlurmError as error:
        job(target.id)  # scontrol gives no error number, so an error is a refusal if slurmctld answers this
        raise Refused(str(error)) from None


def cancel(target: Job) -> None:
    handle = _pyslurm().Job(target.id)
    if "RUNNING" in target.states:
        with suppress(_pyslurm().RPCError):
            handle.send_signal(placeholder.GONE_SIGNAL, steps="batch")
    try:
        handle.cancel()
    except _pyslurm().RPCError as error:
        if error.errno not in (NO_SUCH_JOB, ALREADY_DONE):
            raise


def nodes() -> dict[str, SlurmNode]:
    return {info.name: _node(info) for info in _pyslurm().Nodes.load().values()}


def node(name: str) -> SlurmNode:
    return _node(_pyslurm().Node.load(name))


def set_state(name: str, state: str, reason: str | None) -> None:
    _pyslurm().Node(name).modify(_pyslurm().Node(state=state, reason=reason))


def _node(info: Any) -> SlurmNode:
    gres = ",".join(f"{name}:{units}" for name, units in info.configured_gres.items() if isinstance(units, int))
    states, features = frozenset(info.state.split("+")), tuple(info.available_features)
    return slurm_node(info.name, states, gres, info.reason or "", features, info.slurmd_start_time or 0)


def _output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SlurmError(done.stderr.strip())
    return done.stdout

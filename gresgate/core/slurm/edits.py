"""Decides which edits of a pod's job settings its Slurm job can follow. The rest are refused, so none is ignored."""

from gresgate.core import durations, names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.timing import grace_in, stop_within
from gresgate.core.slurm.job_settings import time_limit_in, time_limit_within
from gresgate.core.slurm.jobs import Job
from gresgate.core.slurm.tenants import Tenant

_CREATE_IT_AGAIN = "delete the pod and create it again"


def check_edit(old: Pod, new: Pod, tenant: Tenant | None, now: float) -> None:
    """Raises Invalid unless the pod's job can follow the edit, by what the pod shows of it.

    A pod with no job yet may change anything.
    """
    if old.job is None or old.finished or not (edited := _edited_settings(old, new)):
        return
    if fixed := edited - {"timelimit"}:
        raise Invalid(f"the pod has Slurm job {old.job}, whose {min(fixed)} cannot change; {_CREATE_IT_AGAIN}")
    if (has := old.timing.job_minutes) is None:
        raise Invalid(f"an earlier release submitted Slurm job {old.job}; to change its timelimit, {_CREATE_IT_AGAIN}")
    if not (minutes := time_limit_in(new.notes)):
        raise Invalid(f"the pod has Slurm job {old.job}, so its timelimit cannot be removed; give it a value")
    if minutes == has:
        return
    _check_bounds(old, minutes, tenant)
    if old.node or old.granted_node:
        if not has:
            raise Invalid(f"Slurm job {old.job} runs with Slurm's default time limit; change it with `scontrol update`")
        _check_running(old, minutes, has, int(old.started or now), now)


def check_time_limit(pod: Pod, minutes: int, job: Job, tenant: Tenant | None, now: float) -> None:
    """Raises Invalid unless the job, as it was just read, can be given this limit."""
    _check_bounds(pod, minutes, tenant)
    if not job.is_pending:
        has = round(job.grant_on("").seconds / 60) or durations.UNLIMITED
        _check_running(pod, minutes, has, job.start_time, now)


def _check_bounds(pod: Pod, minutes: int, tenant: Tenant | None) -> None:
    if tenant is None:
        raise Invalid(f"namespace {pod.ref.namespace} is no longer a Slurm tenant, so its timelimit cannot change")
    time_limit_within(minutes, tenant)


def _check_running(pod: Pod, minutes: int, has: int, start: int, now: float) -> None:
    if minutes > has:
        raise Invalid(
            f"Slurm job {pod.job} runs with a time limit of {durations.spell(has)}, and only a Slurm admin can "
            f"lengthen that, with: scontrol update job={pod.job} TimeLimit={durations.spell(minutes).split()[0]}"
        )
    if minutes < has and stop_within(start, 60 * minutes, grace := grace_in(60 * minutes, pod.grace)) < now:
        raise Invalid(
            f"timelimit counts from the start of Slurm job {pod.job}, so {durations.spell(minutes)} would not leave "
            f"the pod its {grace} s of grace; give it longer, or delete it"
        )


def _edited_settings(old: Pod, new: Pod) -> set[str]:
    keys = (key for key in old.notes | new.notes if old.notes.get(key) != new.notes.get(key))
    return {key.partition("/")[2] for key in keys if key.startswith((names.SETTINGS_PREFIX, names.BRIDGE_PREFIX))}

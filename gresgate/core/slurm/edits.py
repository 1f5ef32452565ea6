"""Decides which edits of a pod's job settings its Slurm job can follow. The rest are refused, so none is ignored."""

from gresgate.core import durations, names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.slurm.job_settings import time_limit_in, time_limit_within
from gresgate.core.slurm.tenants import Tenant

_CREATE_IT_AGAIN = "delete the pod and create it again"


def check_edit(old: Pod, new: Pod, tenant: Tenant | None) -> None:
    """Raises Invalid unless the pod's job can follow the edit. A pod with no job yet may change anything."""
    if old.job is None or old.finished or not (edited := _edited_settings(old, new)):
        return
    if fixed := edited - {"timelimit"}:
        raise Invalid(f"the pod has Slurm job {old.job}, whose {min(fixed)} cannot change; {_CREATE_IT_AGAIN}")
    if old.timing.job_minutes is None:
        raise Invalid(f"an earlier release submitted Slurm job {old.job}; to change its timelimit, {_CREATE_IT_AGAIN}")
    if tenant is None:
        raise Invalid(f"namespace {old.ref.namespace} is no longer a Slurm tenant, so its timelimit cannot change")
    if not (asked := time_limit_in(new.notes)):
        raise Invalid(f"the pod has Slurm job {old.job}, so its timelimit cannot be removed; give it a value")
    check_time_limit(old, time_limit_within(asked, tenant))


def check_time_limit(pod: Pod, minutes: int) -> None:
    """Raises Invalid if the pod's job has started, and this limit is not known to be shorter than the one it has."""
    has, job = pod.timing.job_minutes, pod.job_in_use
    if not (pod.node or pod.granted_node) or (has and minutes <= has):
        return
    if not has:
        raise Invalid(f"Slurm job {job} runs with Slurm's default time limit; change that with `scontrol update`")
    raise Invalid(
        f"Slurm job {job} runs with a time limit of {durations.spell(has)}, and only a Slurm admin can lengthen that, "
        f"with: scontrol update job={job} TimeLimit={'UNLIMITED' if minutes == durations.UNLIMITED else minutes}"
    )


def _edited_settings(old: Pod, new: Pod) -> set[str]:
    keys = (key for key in old.notes | new.notes if old.notes.get(key) != new.notes.get(key))
    return {key.partition("/")[2] for key in keys if key.startswith((names.SETTINGS_PREFIX, names.BRIDGE_PREFIX))}

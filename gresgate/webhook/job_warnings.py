"""Tells whoever creates a pod with a Slurm job what will not work as they may expect."""

from collections.abc import Iterator

from gresgate.core import durations
from gresgate.core.objects.manifest import PodSpec
from gresgate.core.objects.timing import grace_in
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.tenants import Tenant


def job_warnings(spec: PodSpec, settings: JobSettings, tenant: Tenant) -> Iterator[str]:
    if spec.priority > 0 and spec.priority_class_name not in tenant.priority_classes:
        mapped = ", ".join(sorted(tenant.priority_classes))
        fix = f"use one of {mapped}" if mapped else "an admin maps it under the tenant's priorityClasses"
        yield f"PriorityClass {spec.priority_class_name} means nothing to Slurm in this namespace; {fix}"
    grace = spec.termination_grace_period_seconds
    if settings.timelimit and (given := grace_in(60 * settings.timelimit, grace)) < grace:
        limit = durations.spell(settings.timelimit)
        yield f"a grace period of {grace} s does not fit in a time limit of {limit}, so the pod will get {given} s"

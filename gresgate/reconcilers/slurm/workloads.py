"""Reads the job settings on a pod and its owners, its Slurm user, and the size of its gang."""

from typing import NamedTuple

from gresgate.cluster.owners import Owners
from gresgate.config import SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod, job_notes
from gresgate.core.slurm.gangs import Gang, gang_of, reading_sizes
from gresgate.core.slurm.job_settings import JobSettings, read_settings, within_bounds
from gresgate.core.slurm.people import people_in
from gresgate.core.slurm.tenants import Tenant
from gresgate.kube.client import Kube


class Workload(NamedTuple):
    tenant: Tenant
    settings: JobSettings
    gang: Gang | None
    user: str


class Workloads:
    def __init__(self, kube: Kube, settings: SlurmSettings) -> None:
        self._owners = Owners(kube)
        self._settings = settings

    async def of(self, pod: Pod) -> Workload:
        lineage = await self._owners.of(pod)
        tenant, people = self._settings.tenants.get(pod.ref.namespace), people_in(self._settings, pod.ref.namespace)
        if tenant is None:
            raise Invalid(f"namespace {pod.ref.namespace} is no longer a Slurm tenant")
        levels = [owner["metadata"].get("annotations", {}) for owner in lineage.owners]
        # With `users`, the webhook has dealt with any user that an owner names.
        asked = read_settings(*(map(job_notes, levels) if people else levels), pod.notes)
        with reading_sizes():
            gang = gang_of(pod.notes, asked, lineage.owners, lineage.pod_group, tenant.all_pods)
        user = people.current(pod.user) if people else tenant.user
        return Workload(tenant, within_bounds(asked, tenant, pod.deadline_seconds, pod.priority_class), gang, user)

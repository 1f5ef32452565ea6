"""Reads the job settings on a pod and its owners, and the size of its gang."""

from typing import NamedTuple

from gresgate.cluster.owners import Owners
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.slurm.gangs import Gang, gang_of, reading_sizes
from gresgate.core.slurm.job_settings import JobSettings, read_settings, within_bounds
from gresgate.core.slurm.tenants import Tenant
from gresgate.kube.client import Kube


class Workload(NamedTuple):
    tenant: Tenant
    settings: JobSettings
    gang: Gang | None


class Workloads:
    def __init__(self, kube: Kube, tenants: dict[str, Tenant]) -> None:
        self._owners = Owners(kube)
        self._tenants = tenants

    async def of(self, pod: Pod) -> Workload:
        tenant = self._tenants.get(pod.ref.namespace)
        if tenant is None:
            raise Invalid(f"namespace {pod.ref.namespace} is no longer a Slurm tenant")
        lineage = await self._owners.of(pod)
        asked = read_settings(*(owner["metadata"].get("annotations", {}) for owner in lineage.owners), pod.notes)
        with reading_sizes():
            gang = gang_of(pod.notes, asked, lineage.owners, lineage.pod_group, tenant.all_pods)
        return Workload(tenant, within_bounds(asked, tenant, pod.deadline_seconds), gang)

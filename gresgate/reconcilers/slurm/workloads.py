"""Reads the job settings on a pod and its owners, its Slurm user, and the size of its gang."""

from typing import NamedTuple

from gresgate.cluster.dra import read_claims
from gresgate.cluster.owners import Owners
from gresgate.config import SlurmSettings
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod, job_notes
from gresgate.core.slurm.gangs import Counting, Gang, gang_of
from gresgate.core.slurm.job_settings import JobSettings, read_settings, within_bounds
from gresgate.core.slurm.people import people_in
from gresgate.core.slurm.tenants import Tenant
from gresgate.core.workloads.declared import DeclaredKinds
from gresgate.core.workloads.lineage import dra_requests_in
from gresgate.kube.client import Kube


class Workload(NamedTuple):
    tenant: Tenant
    settings: JobSettings
    gang: Gang | None
    user: str


class Workloads:
    def __init__(self, kube: Kube, settings: SlurmSettings, kinds: DeclaredKinds) -> None:
        self._kube = kube
        self._kinds = kinds
        self._owners = Owners(kube)
        self._settings = settings

    async def of(self, pod: Pod) -> Workload:
        lineage = await self._owners.of(pod)
        tenant, people = self._settings.tenants.get(pod.ref.namespace), people_in(self._settings, pod.ref.namespace)
        if tenant is None:
            raise Invalid(f"namespace {pod.ref.namespace} is no longer a Slurm tenant")
        levels = lineage.annotations
        # With `users`, the webhook has dealt with any user that an owner names.
        asked = read_settings(*(map(job_notes, levels) if people else levels), pod.notes)
        may_be_counted = asked.gang == "true" or names.LWS_GROUP in pod.notes
        claims = await read_claims(self._kube, pod.ref.namespace, dra_requests_in(lineage) if may_be_counted else ())
        counting = Counting(tenant.all_pods, {request for request, claim in claims.items() if claim.devices})
        gang = gang_of(pod, asked, lineage, counting, self._kinds)
        user = people.current(pod.user) if people else tenant.user
        return Workload(tenant, within_bounds(asked, tenant, pod.deadline_seconds, pod.priority_class), gang, user)

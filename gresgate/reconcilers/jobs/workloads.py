"""Reads a pod's owners, for the job settings on them and for the size of its gang."""

import asyncio
from typing import NamedTuple

import msgspec

from gresgate.core.errors import Invalid
from gresgate.core.gangs import POD_GROUP, Gang, gang_of
from gresgate.core.job_settings import JobSettings, read_settings, within_bounds
from gresgate.core.pod import Pod
from gresgate.core.records import Metadata
from gresgate.core.tenants import Tenant
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Denied, NotServed

_MAX_OWNERS = 6  # a LeaderWorkerSet's worker has four
_KEEP_SECONDS = 1  # enough for the pods of one burst to share a read


class Workload(NamedTuple):
    tenant: Tenant
    settings: JobSettings
    gang: Gang | None


class Workloads:
    def __init__(self, kube: Kube, tenants: dict[str, Tenant]) -> None:
        self._kube = kube
        self._tenants = tenants
        self._recent: dict[str, Json] = {}

    async def of(self, pod: Pod) -> Workload:
        tenant = self._tenants.get(pod.ref.namespace)
        if tenant is None:
            raise Invalid(f"namespace {pod.ref.namespace} is no longer a Slurm tenant")
        owners = await self._owners(pod)
        asked = read_settings(*(owner["metadata"].get("annotations", {}) for owner in owners), pod.notes)
        group = None
        if name := pod.notes.get(POD_GROUP):
            group = await self._read("scheduling.x-k8s.io/v1alpha1", "PodGroup", pod.ref.namespace, name)
        try:
            gang = gang_of(pod.notes, asked, owners, group, tenant.all_pods)
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise Invalid(f"the size of the gang cannot be read from its owner: {error}") from None
        return Workload(tenant, within_bounds(asked, tenant, pod.deadline_seconds), gang)

    async def _owners(self, pod: Pod) -> list[Json]:
        """Root first. The chain ends at an owner that is gone, or of a kind that gresgate may not read."""
        owners: list[Json] = []
        link = pod.controller
        while link and len(owners) < _MAX_OWNERS:
            owner = self._recent.get(link.uid) or await self._read(
                link.api_version, link.kind, pod.ref.namespace, link.name
            )
            if owner is None or owner["metadata"]["uid"] != link.uid:
                break
            if self._recent.setdefault(link.uid, owner) is owner:
                asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._recent.pop, link.uid, None)
            owners.insert(0, owner)
            link = msgspec.convert(owner["metadata"], Metadata).controller
        return owners

    async def _read(self, api_version: str, kind: str, namespace: str, name: str) -> Json | None:
        try:
            return await self._kube.find(
                paths.named(paths.namespaced(api_version, namespace, paths.plural(kind)), name), Json
            )
        except (Denied, NotServed):
            return None

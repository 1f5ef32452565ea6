"""Reads the chain of a pod's owners, and its PodGroup. They are not watched."""

import asyncio
from contextlib import suppress

import msgspec

from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata, OwnerReference
from gresgate.core.workloads.lineage import Lineage
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Denied, NotServed

_MAX_OWNERS = 6  # a LeaderWorkerSet's worker has four
_KEEP_SECONDS = 1  # enough for the pods of one burst to share a read
_COSCHEDULING = ("scheduling.x-k8s.io/v1alpha1",)
_GANG_API = tuple(f"scheduling.k8s.io/{version}" for version in ("v1", "v1beta1", "v1alpha3", "v1alpha2", "v1alpha1"))


class Owners:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._recent: dict[str, Json] = {}

    async def of(self, pod: Pod) -> Lineage:
        links: list[OwnerReference] = []
        owners: list[Json] = []
        link, orphaned = pod.controller, False
        while link and len(owners) < _MAX_OWNERS:
            links.insert(0, link)
            try:
                owner = self._recent.get(link.uid) or await self.read(link, pod.ref.namespace)
            except (Denied, NotServed):
                break
            if owner is None or owner["metadata"]["uid"] != link.uid:
                orphaned = True
                break
            self._keep(link.uid, owner)
            owners.insert(0, owner)
            metadata = msgspec.convert(owner["metadata"], Metadata)
            link, orphaned = metadata.controller, orphaned or metadata.deletion_timestamp is not None
        return Lineage(links, owners, *await self._groups(pod), orphaned)

    async def read(self, link: OwnerReference, namespace: str) -> Json | None:
        """Reads whatever object has the owner's name now."""
        collection = paths.namespaced(link.api_version, namespace, paths.plural(link.kind))
        return await self._kube.find(paths.named(collection, link.name), Json)

    def _keep(self, uid: str, owner: Json) -> None:
        if uid not in self._recent:
            self._recent[uid] = owner
            asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._recent.pop, uid, None)

    async def _groups(self, pod: Pod) -> tuple[Json | None, Json | None]:
        """Reads the pod's PodGroup, and the Workload of Kubernetes' gang API that describes it."""
        namespace = pod.ref.namespace
        if name := pod.notes.get(names.SCHEDULING_GROUP):
            group = await self._find(_GANG_API, "PodGroup", name, namespace)
            described_by = _workload_named_in(group["spec"]) if group else ""
            return group, await self._find(_GANG_API, "Workload", described_by, namespace) if described_by else None
        if reference := pod.notes.get(names.WORKLOAD_REF):
            return None, await self._find(_GANG_API, "Workload", reference.partition("/")[0], namespace)
        if name := pod.notes.get(names.POD_GROUP):
            return await self._find(_COSCHEDULING, "PodGroup", name, namespace), None
        return None, None

    async def _find(self, api_versions: tuple[str, ...], kind: str, name: str, namespace: str) -> Json | None:
        """Reads an object in the first of these versions that the cluster serves."""
        for api_version in api_versions:
            with suppress(Denied, NotServed):
                return await self.read(OwnerReference(api_version, kind, name), namespace)
        return None


def _workload_named_in(spec: Json) -> str:
    reference = spec.get("workloadRef") or (spec.get("podGroupTemplateRef") or {}).get("workload") or {}
    return str(reference.get("workloadName", ""))

"""Reads the chain of a pod's owners. They are not watched."""

import asyncio
from typing import NamedTuple

import msgspec

from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata, OwnerReference
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Denied, NotServed

_MAX_OWNERS = 6  # a LeaderWorkerSet's worker has four
_KEEP_SECONDS = 1  # enough for the pods of one burst to share a read


class Lineage(NamedTuple):
    """A pod's owners, root first.

    There is one link more than owners if the last is gone, or of a kind that gresgate may not read.
    """

    links: list[OwnerReference]
    owners: list[Json]
    pod_group: Json | None
    orphaned: bool  # an owner is gone or going, and the pod will follow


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
        return Lineage(links, owners, await self._pod_group(pod), orphaned)

    async def read(self, link: OwnerReference, namespace: str) -> Json | None:
        """Reads whatever object has the owner's name now."""
        collection = paths.namespaced(link.api_version, namespace, paths.plural(link.kind))
        return await self._kube.find(paths.named(collection, link.name), Json)

    def _keep(self, uid: str, owner: Json) -> None:
        if uid not in self._recent:
            self._recent[uid] = owner
            asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._recent.pop, uid, None)

    async def _pod_group(self, pod: Pod) -> Json | None:
        if not (name := pod.notes.get(names.POD_GROUP)):
            return None
        try:
            return await self.read(OwnerReference("scheduling.x-k8s.io/v1alpha1", "PodGroup", name), pod.ref.namespace)
        except (Denied, NotServed):
            return None

"""Writes the GpuNodes' specs, which are the ledger of slices, by compare-and-swap."""

from typing import Any

from pydantic.alias_generators import to_camel

from gresgate.cluster.snapshot import Snapshot
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec
from gresgate.kube import paths
from gresgate.kube.client import Kube

# Ends the API server's tracking of who set each field, which costs it time on every write and is of no use here.
UNTRACKED: dict[str, Any] = {"managedFields": [{}]}


class Ledger:
    def __init__(self, kube: Kube, snapshot: Snapshot) -> None:
        self._kube = kube
        self._cache = snapshot.gpu_nodes

    async def refresh(self, name: str) -> GpuNode:
        """Reads the GpuNode from the API server."""
        return self._cache.absorb(await self._kube.get(_path(name), GpuNode))

    async def create(self, name: str, spec: GpuNodeSpec) -> None:
        """Creates the GpuNode."""
        kind = {"apiVersion": f"{names.GROUP}/{names.VERSION}", "kind": "GpuNode"}
        await self._kube.send("POST", paths.GPU_NODES, {**kind, "metadata": {"name": name}, "spec": spec})

    async def swap(self, seen: GpuNode, **changes: Any) -> None:
        """Changes fields of the spec. Raises Conflict unless the GpuNode, with its status, is still as seen."""
        spec = {to_camel(field): value for field, value in changes.items()}
        body = {"metadata": {"resourceVersion": str(seen.version), **UNTRACKED}, "spec": spec}
        self._cache.absorb(await self._kube.patch(_path(seen.key), body, GpuNode))

    async def delete(self, seen: GpuNode) -> None:
        """Deletes the GpuNode, if it is still as seen."""
        await self._kube.delete(_path(seen.key), uid=seen.metadata.uid, version=seen.version)


def _path(name: str) -> str:
    return paths.named(paths.GPU_NODES, name)

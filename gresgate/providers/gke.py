"""GKE node pools, through the official client. Its REST transport blocks, so each call takes a thread."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import container_v1 as gke
from google.protobuf.json_format import ParseError

from gresgate.config import GkeSettings
from gresgate.core.pools.cloud import CloudPool, CloudState, Operation, PoolTags
from gresgate.core.pools.shapes import PoolShape
from gresgate.providers.api import Busy, CloudError, Rejected, tags_in
from gresgate.providers.gke_request import node_pool

_TIMEOUT_SECONDS = 20
_STATES = {
    gke.NodePool.Status.PROVISIONING: CloudState.CREATING,
    gke.NodePool.Status.RUNNING: CloudState.RUNNING,
    gke.NodePool.Status.RECONCILING: CloudState.RUNNING,
    gke.NodePool.Status.RUNNING_WITH_ERROR: CloudState.DEGRADED,
    gke.NodePool.Status.STOPPING: CloudState.STOPPING,
    gke.NodePool.Status.ERROR: CloudState.FAILED,
}


class _Missing(CloudError):
    pass


class _Taken(CloudError):
    pass


class Gke:
    def __init__(self, settings: GkeSettings) -> None:
        self._settings = settings

    async def pools(self) -> list[CloudPool]:
        listed = await self._call(lambda client: client.list_node_pools, {"parent": self._settings.cluster})
        return [_pool(pool) for pool in listed.node_pools]

    async def pool(self, name: str) -> CloudPool | None:
        try:
            return _pool(await self._call(lambda client: client.get_node_pool, {"name": self._path(name)}))
        except _Missing:
            # A wrong cluster gives 404 as well, and then so does the list.
            return next((pool for pool in await self.pools() if pool.name == name), None)

    async def create(self, name: str, shape: PoolShape, tags: PoolTags) -> str:
        request = {"parent": self._settings.cluster, "node_pool": node_pool(name, shape, tags, self._settings)}
        try:
            return str((await self._call(lambda client: client.create_node_pool, request)).name)
        except _Taken:
            return ""

    async def operation(self, name: str) -> Operation:
        location = self._settings.cluster.rpartition("/clusters/")[0]
        try:
            seen = await self._call(lambda client: client.get_operation, {"name": f"{location}/operations/{name}"})
        except _Missing:
            return Operation(done=True)  # GKE forgets old operations
        done = seen.status == gke.Operation.Status.DONE
        return Operation(done, (seen.error.message or f"error {seen.error.code}") if done and seen.error.code else "")

    async def delete(self, pool: CloudPool) -> None:
        try:
            await self._call(lambda client: client.delete_node_pool, {"name": self._path(pool.name)})
        except _Missing:
            return

    @cached_property
    def _client(self) -> gke.ClusterManagerClient:
        """The client. It is made in a thread, for finding credentials may take a request."""
        return gke.ClusterManagerClient(
            credentials=AnonymousCredentials() if self._settings.anonymous else None,  # type: ignore[no-untyped-call]
            transport="rest",
            client_options={"api_endpoint": self._settings.endpoint} if self._settings.endpoint else None,
        )

    def _path(self, name: str) -> str:
        return f"{self._settings.cluster}/nodePools/{name}"

    async def _call(self, method: Callable[[gke.ClusterManagerClient], Any], request: Mapping[str, object]) -> Any:
        """Calls GKE in a thread, with no retries, for a deletion that is repeated later may no longer be right."""
        try:
            return await asyncio.to_thread(lambda: method(self._client)(request, retry=None, timeout=_TIMEOUT_SECONDS))
        except exceptions.GoogleAPICallError as error:
            raise _translated(error) from None
        except (requests.RequestException, GoogleAuthError, ParseError, ValueError) as error:
            raise CloudError(f"GKE: {type(error).__name__}: {str(error)[:200]}") from None


def _translated(error: exceptions.GoogleAPICallError) -> CloudError:
    said = error.message.partition(": ")[2] or error.message  # after the method and the URL
    if error.reason == "CLUSTER_ALREADY_HAS_OPERATION" or error.code == 429:
        return Busy(said)
    return {400: Rejected, 403: Rejected, 404: _Missing, 409: _Taken}.get(error.code or 0, CloudError)(said)


def _pool(pool: gke.NodePool) -> CloudPool:
    problem = "; ".join(condition.message for condition in pool.conditions) or pool.status_message
    return CloudPool(pool.name, _STATES.get(pool.status, CloudState.UNCLEAR), tags_in(pool.config.labels), problem)

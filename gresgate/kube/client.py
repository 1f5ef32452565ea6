"""Requests to the API server, over aiohttp. Its errors do not leave this file."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from msgspec import Raw, Struct, field

from gresgate.kube.credentials import Credentials
from gresgate.kube.errors import BadRequest, Conflict, Denied, Expired, KubeError, NotFound, NotServed, Throttled

_T = TypeVar("_T")
Json = dict[str, Any]

_REQUEST_SECONDS = 30
_REQUEST = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
_WATCH_SECONDS = 60  # the server ends each watch by then, so a longer silence means a dead connection
_WATCH = aiohttp.ClientTimeout(connect=10, sock_read=_WATCH_SECONDS + 15)
# Two pages of each list are in memory at once. Smaller ones slow a start, for the API server walks the rest of the
# collection for each.
_PAGE = 500
_FROM_THE_WATCH_CACHE = {"resourceVersion": "1", "resourceVersionMatch": "NotOlderThan"}  # "0" would turn paging off
_CONNECTIONS = 100
_LEASES = "/apis/coordination.k8s.io/"


class Patch(StrEnum):
    MERGE = "application/merge-patch+json"
    STRATEGIC = "application/strategic-merge-patch+json"
    JSON = "application/json-patch+json"
    APPLY = "application/apply-patch+yaml"


class ListMetadata(Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class Page(Struct):
    metadata: ListMetadata
    items: list[Raw] | None = None


class Event(Struct):
    type: str
    object: Raw


class Kube:
    """A client of the API server.

    Watches and leases have connections of their own, so that neither waits behind a burst of other requests.
    Within a cluster, replies need not be `compressed`, which costs the API server a fifth of a list's time.
    """

    def __init__(self, kubeconfig: Path | None, context: str | None = None, compressed: bool = True) -> None:
        self._credentials = Credentials(kubeconfig, context)
        self.server = self._credentials.server
        self._headers = {"User-Agent": "gresgate", "Accept-Encoding": "gzip" if compressed else "identity"}

    async def __aenter__(self) -> Self:
        self._shared, self._reserved = (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self._credentials.tls, limit=limit))
            for limit in (_CONNECTIONS, 0)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shared.close()
        await self._reserved.close()

    async def get(self, path: str, kind: type[_T], **query: str) -> _T:
        return _decode(await self.send("GET", path, query=query), kind)

    async def find(self, path: str, kind: type[_T]) -> _T | None:
        try:
            return await self.get(path, kind)
        except NotFound:
            return None

    async def all(self, path: str, kind: type[_T], **query: str) -> list[_T]:
        return [_decode(item, kind) async for page in self.pages(path, query) for item in page.items or ()]

    async def create(self, path: str, body: object, kind: type[_T]) -> _T:
        return _decode(await self.send("POST", path, body), kind)

    async def replace(self, path: str, body: object, kind: type[_T]) -> _T:
        return _decode(await self.send("PUT", path, body), kind)

    async def patch(self, path: str, body: object, kind: type[_T], how: Patch = Patch.MERGE) -> _T:
        return _decode(await self.send("PATCH", path, body, content_type=how), kind)

    async def swap(self, path: str, version: int, part: str, value: object, kind: type[_T]) -> _T:
        """Replaces the whole spec or status. Raises Conflict unless the object still has that version."""
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": str(version)},
            {"op": "add", "path": f"/{part}", "value": value},
        ]
        return await self.patch(f"{path}/status" if part == "status" else path, patch, kind, Patch.JSON)

    async def delete(self, path: str, *, uid: str, version: int | None = None, grace: int | None = None) -> None:
        preconditions = {"uid": uid, "resourceVersion": None if version is None else str(version)}
        await self.send("DELETE", path, {"preconditions": preconditions, "gracePeriodSeconds": grace})

    async def pages(self, path: str, query: Mapping[str, str], may_lag: bool = False) -> AsyncIterator[Page]:
        """Lists a collection. With `may_lag`, the answer may be as far behind as a watch, and costs etcd nothing."""
        position = _FROM_THE_WATCH_CACHE if may_lag else {}
        while True:
            page = await self.get(path, Page, **query, **position, limit=str(_PAGE))
            yield page
            if not page.metadata.next_page:
                return
            position = {"continue": page.metadata.next_page}

    async def watch(self, path: str, query: Mapping[str, str], version: str) -> AsyncIterator[Event]:
        options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        query = {**query, **options, "resourceVersion": version}
        async with self._open("GET", path, query, None, "application/json", _WATCH) as response:
            unfinished = b""
            async for chunk in response.content.iter_any():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    event = _decode(line, Event)
                    if event.type == "ERROR":
                        raise _error(_decode(event.object, Json).get("code", 500), bytes(event.object))
                    yield event

    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        """Sends one request. It sends it again when a 429 says so, for as long as one request may take."""
        data = None if body is None else msgspec.json.encode(body)
        clock = asyncio.get_running_loop().time
        deadline = clock() + _REQUEST_SECONDS
        while True:
            try:
                async with self._open(method, path, query or {}, data, content_type, _REQUEST) as response:
                    return await response.read()
            except Throttled as refusal:
                if not 0 < refusal.retry_after < deadline - clock():
                    raise
                await asyncio.sleep(refusal.retry_after)

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        data: bytes | None,
        content_type: str,
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        server = self._credentials
        session = self._reserved if "watch" in query or path.startswith(_LEASES) else self._shared
        headers = {"Content-Type": content_type, **self._headers, **await server.headers()}
        try:
            async with session.request(
                method,
                server.server + path,
                params=query,
                data=data,
                headers=headers,
                timeout=timeout,
                server_hostname=server.server_name,
            ) as response:
                if response.status >= 300:
                    raise _error(response.status, await response.read(), response.headers.get("Retry-After", ""))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise KubeError(f"{method} {path}: {str(error) or 'timed out'}") from None


class _Details(Struct, rename="camel"):
    name: str = ""
    retry_after_seconds: int = 0


class _Status(Struct):
    message: str = ""
    details: _Details = field(default_factory=_Details)


def _error(code: int, body: bytes, retry_after: str = "") -> KubeError:
    try:
        status = msgspec.json.decode(body, type=_Status)
    except msgspec.DecodeError:
        status = _Status(f"HTTP {code}: {body[:200].decode(errors='replace')}")
    if code == 429:
        seconds = int(retry_after) if retry_after.isdecimal() else status.details.retry_after_seconds
        return Throttled(status.message, seconds)
    if code == 404:
        return NotFound(status.message) if status.details.name else NotServed(status.message)
    return {400: BadRequest, 403: Denied, 409: Conflict, 410: Expired, 422: Denied}.get(code, KubeError)(status.message)


def _decode(body: bytes | Raw, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise KubeError(f"unreadable reply from the API server: {error}") from None

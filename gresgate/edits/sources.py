"""Where edits come from: a plain file, or a key of a ConfigMap or a Secret.

A pod has the latter two as files as well, but the kubelet takes a minute or more to update those.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from gresgate.cluster import events
from gresgate.cluster.cache import Cache
from gresgate.core.errors import Invalid
from gresgate.core.objects.records import Resource
from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Kube

_POLL_SECONDS = 0.5


class Edit(NamedTuple):
    content: bytes
    annotations: Mapping[str, str] = {}


class Source(Protocol):
    """Its `str` names it for an admin."""

    synced: asyncio.Event

    async def follow(self, on_change: Callable[..., None]) -> None: ...

    def latest(self) -> Edit:
        """Raises Invalid if there is nothing to read."""

    async def report(self, refusal: str) -> None: ...


class File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: bytes | str = b""  # its content, or why it cannot be read
        self.synced = asyncio.Event()

    def __str__(self) -> str:
        return str(self._path)

    async def follow(self, on_change: Callable[..., None]) -> None:
        """Passes on what two reads in a row agree on, for half of a file can be valid, and lack tenants."""
        before = None
        while True:
            if (now := await asyncio.to_thread(self._read)) == before:
                self.synced.set()
                if now != self._held:
                    self._held = now
                    on_change()
            before = now
            await asyncio.sleep(_POLL_SECONDS if self.synced.is_set() else 0)

    def latest(self) -> Edit:
        if isinstance(self._held, str):
            raise Invalid(self._held)
        return Edit(self._held)

    async def report(self, refusal: str) -> None:
        """Does nothing, for a file has no events."""

    def _read(self) -> bytes | str:
        try:
            return self._path.read_bytes()
        except OSError as error:
            return f"it cannot be read: {error.strerror}"


class _ConfigMap(Resource, frozen=True):
    data: dict[str, str] = {}


class _Secret(Resource, frozen=True):
    data: dict[str, bytes] = {}


class Key:
    """One key of a ConfigMap or a Secret."""

    def __init__(self, kube: Kube, kind: Literal["ConfigMap", "Secret"], namespace: str, name: str, key: str) -> None:
        self._kube = kube
        self._kind, self._namespace, self._name, self._key = kind, namespace, name, key
        collection = paths.namespaced("v1", namespace, f"{kind.lower()}s")
        self._cache: Cache[_ConfigMap] | Cache[_Secret] = (
            Cache.of_one(kube, collection, name, _Secret)
            if kind == "Secret"
            else Cache.of_one(kube, collection, name, _ConfigMap)
        )
        self.synced = self._cache.synced

    def __str__(self) -> str:
        return f"{self._kind} {self._name}"

    @property
    def is_silent(self) -> bool:
        return self._cache.is_silent

    async def follow(self, on_change: Callable[..., None]) -> None:
        async with self._cache.watching(on_change):
            await self._cache.run()

    def latest(self) -> Edit:
        if (stored := self._cache.get(self._name)) is None:
            raise Invalid("it does not exist")
        if (content := stored.data.get(self._key)) is None:
            raise Invalid(f"it has no key {self._key!r}")
        return Edit(content.encode() if isinstance(content, str) else content, stored.metadata.annotations)

    async def report(self, refusal: str) -> None:
        if stored := self._cache.get(self._name):
            place = {"namespace": self._namespace, "name": self._name, "uid": stored.metadata.uid}
            subject, verdict = {"apiVersion": "v1", "kind": self._kind, **place}, Verdict(Reason.EDIT_REFUSED, refusal)
            await events.record(self._kube, subject, verdict, time.time(), stored.version)

    async def store(self, content: bytes) -> None:
        """Writes the key of a Secret, if that exists and has not changed since it was read."""
        if stored := self._cache.get(self._name):
            patch = {"metadata": {"resourceVersion": str(stored.version)}, "data": {self._key: content}}
            await self._kube.patch(paths.named(self._cache.path, self._name), patch, Resource)

"""A watched collection, kept as slim records."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from gresgate.core.objects.records import Resource
from gresgate.kube.client import Event, Kube, Page
from gresgate.kube.errors import Expired, KubeError, Throttled
from gresgate.runtime.backoff import Backoff
from gresgate.runtime.listeners import Listeners
from gresgate.runtime.turns import in_turns

log = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 5
_SHORTEST_WATCH_SECONDS = 1  # one that ends sooner was cut off, as by a proxy with no server behind it
_SILENT_SECONDS = 90  # the server ends every watch within a minute, and the client ends a silent one after that


class Versioned(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def version(self) -> int: ...


_R = TypeVar("_R", bound=Versioned)
_Whole = TypeVar("_Whole", bound=Resource)


def only(name: str) -> dict[str, str]:
    """Returns the query for one object. RBAC that names that object allows a list or a watch with it."""
    return {"fieldSelector": f"metadata.name={name}"}


class Index(Generic[_R]):
    def __init__(self, value_of: Callable[[_R], Hashable]) -> None:
        self._value_of = value_of
        self._records: dict[Hashable, dict[str, _R]] = {}

    def __getitem__(self, value: Hashable) -> list[_R]:
        return list(self._records.get(value, {}).values())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._records)

    def update(self, old: _R | None, new: _R | None) -> None:
        if old and (value := self._value_of(old)):
            del self._records[value][old.key]
            if not self._records[value]:
                del self._records[value]
        if new and (value := self._value_of(new)):
            self._records.setdefault(value, {})[new.key] = new


@dataclass
class _Selection(Generic[_R]):
    """The part of a cache that one query selects, and that one watch keeps up to date."""

    query: Mapping[str, str]
    records: dict[str, _R] = field(default_factory=dict)
    heard_at: float = math.inf  # until it has been listed


class Cache(Generic[_R]):
    """Lists, then watches from the list's version. It resumes a broken watch, and lists again when it cannot.

    A field selector has no OR, so a cache can hold the union of several queries. No object may ever match two of them.
    What it keeps of a record is what `compact` returns: an equal one that takes less memory.
    """

    def __init__(
        self,
        kube: Kube,
        path: str,
        manifest: type[Any],
        slim: Callable[[Any], _R],
        *queries: Mapping[str, str],
        compact: Callable[[_R], _R] = lambda record: record,
    ) -> None:
        self._kube = kube
        self.path = path
        self._decoder = msgspec.json.Decoder(manifest)
        self._slim = slim
        self._compact = compact
        self._selections = [_Selection[_R](query) for query in queries or ({},)]
        self._indexes: list[Index[_R]] = []
        self._listeners: Listeners[[_R, _R | None, _R | None]] = Listeners()
        self.synced = asyncio.Event()

    @staticmethod
    def of_all(kube: Kube, path: str, kind: type[_Whole], query: Mapping[str, str] = {}) -> "Cache[_Whole]":
        return Cache(kube, path, kind, lambda resource: resource, query)

    @staticmethod
    def of_one(kube: Kube, path: str, name: str, kind: type[_Whole]) -> "Cache[_Whole]":
        return Cache.of_all(kube, path, kind, only(name))

    @property
    def is_silent(self) -> bool:
        heard_at = min(selection.heard_at for selection in self._selections)
        return self.synced.is_set() and asyncio.get_running_loop().time() - heard_at > _SILENT_SECONDS

    def get(self, key: str) -> _R | None:
        for selection in self._selections:
            if record := selection.records.get(key):
                return record
        return None

    def __iter__(self) -> Iterator[_R]:
        return iter([record for selection in self._selections for record in selection.records.values()])

    def index(self, value_of: Callable[[_R], Hashable]) -> Index[_R]:
        """Adds an index, which leaves out the records whose value is empty. Call this before `run`."""
        self._indexes.append(Index(value_of))
        return self._indexes[-1]

    @asynccontextmanager
    async def watching(self, listener: Callable[[_R, _R | None, _R | None], None]) -> AsyncIterator[None]:
        """Calls `listener(latest, old, new)` for each record that is there already, and for each change.

        Other tasks run while it catches up, and it hears of their changes afterwards, in order. So `old` is only ever a
        record that this listener has been told of.
        """
        missed: list[tuple[_R, _R | None, _R | None]] = []
        async with self._listeners.adding(lambda *change: missed.append(change)):
            async for record in in_turns(iter(self)):
                listener(record, None, record)
            async for change in in_turns(missed):  # which may grow meanwhile
                listener(*change)
        missed.clear()
        async with self._listeners.adding(listener):
            yield

    def absorb(self, record: _R) -> _R:
        """Takes in the result of our own write, so that the next decision does not wait for the watch to show it."""
        for selection in self._selections:
            if record.key in selection.records:
                self._advance(selection, record)
        return record

    async def until_seen(self, created: _R) -> None:
        """Waits until the watch shows a record that we have created, for at most a few seconds.

        A new record cannot be absorbed, for it may have been deleted since.
        """
        seen = asyncio.Event()

        def on_change(latest: _R, *_: object) -> None:
            if latest.key == created.key and latest.version >= created.version:
                seen.set()

        if known := self.get(created.key):
            on_change(known)
        async with self._listeners.adding(on_change):
            with suppress(TimeoutError):
                await asyncio.wait_for(seen.wait(), _CATCH_UP_SECONDS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for selection in self._selections:
                tasks.create_task(self._follow(selection))

    async def fill(self) -> None:
        """Lists once."""
        for selection in self._selections:
            await self._list(selection)

    async def _follow(self, selection: _Selection[_R]) -> None:
        version, clock = None, asyncio.get_running_loop().time
        # Counted apart, since the watch expires just when an outage is over, and that list should not wait long.
        failures, expiries = Backoff(self.path), Backoff(self.path)
        while True:
            try:
                # A later list must be up to date, or the cache could go back in time.
                version = version or await self._list(selection, may_lag=selection.heard_at == math.inf)
                began = clock()
                async for event in self._kube.watch(self.path, selection.query, version):
                    version, selection.heard_at = self._apply(event, selection), clock()
                if clock() - began < _SHORTEST_WATCH_SECONDS:
                    raise KubeError("the watch ended at once")
                selection.heard_at = clock()
            except Expired:
                version = None
                await expiries.pause()
            except KubeError as error:
                log.warning("watching %s: %s", self.path, error)
                await failures.pause(at_least=error.retry_after if isinstance(error, Throttled) else 0)

    async def _list(self, selection: _Selection[_R], may_lag: bool = False) -> str:
        """Lists once, and returns the version from which to watch."""
        unseen = set(selection.records)
        async for page in _reading_ahead(self._kube.pages(self.path, selection.query, may_lag)):
            async for record in in_turns(filter(None, map(self._decode, page.items or ()))):
                unseen.discard(record.key)
                if record != selection.records.get(record.key):  # versions go back when etcd is restored
                    self._set(selection, record, record)
        for key in unseen:
            self._set(selection, selection.records[key], None)
        selection.heard_at = asyncio.get_running_loop().time()
        if all(listed.heard_at < math.inf for listed in self._selections):
            self.synced.set()
        return page.metadata.resource_version

    def _apply(self, event: Event, selection: _Selection[_R]) -> str:
        record = None if event.type == "BOOKMARK" else self._decode(event.object)
        if record is None:
            return msgspec.json.decode(event.object, type=Resource).metadata.resource_version
        if event.type == "DELETED":
            self._set(selection, record, None)
        else:
            self._advance(selection, record)
        return str(record.version)

    def _advance(self, selection: _Selection[_R], record: _R) -> None:
        known = selection.records.get(record.key)
        if known is None or known.version < record.version:
            self._set(selection, record, record)

    def _set(self, selection: _Selection[_R], latest: _R, new: _R | None) -> None:
        old = selection.records.pop(latest.key, None)
        if new:
            latest = new = self._compact(new)
            selection.records[new.key] = new
        for index in self._indexes:
            index.update(old, new)
        self._listeners.notify(latest, old, new)

    def _decode(self, raw: msgspec.Raw) -> _R | None:
        try:
            return self._slim(self._decoder.decode(raw))
        except (msgspec.DecodeError, ValueError) as error:
            log.error("skipping an unreadable object in %s: %s", self.path, error)
            return None


async def _reading_ahead(pages: AsyncIterator[Page]) -> AsyncIterator[Page]:
    """Asks for the next page while the caller works on this one, so that neither waits for the other."""
    async for page in pages:
        while page.metadata.next_page:
            following = asyncio.ensure_future(anext(pages))
            try:
                yield page
                page = await following
            finally:
                following.cancel()
        yield page

"""A queue of keys to reconcile.

A key is never worked on twice at once, and one that is added meanwhile is worked on again. A pass that fails is
retried with back-off, so a reconciler only has to state what it wants from the present state.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Generic, Protocol, TypeVar

from gresgate import metrics
from gresgate.core.errors import Paused, RemoteError, Withheld
from gresgate.kube.errors import Conflict, NotFound

_K = TypeVar("_K", bound=Hashable)
_FIRST_RETRY, _LAST_RETRY, _PAUSED_RETRY = 0.02, 10, 5

log = logging.getLogger(__name__)


class Loop(Protocol):
    async def run(self) -> None: ...


async def run_all(*loops: Loop) -> None:
    """Runs the loops side by side. If one fails, all end."""
    async with asyncio.TaskGroup() as tasks:
        for loop in loops:
            tasks.create_task(loop.run())


class Work(Generic[_K]):
    """Calls `reconcile` for each added key. That returns the seconds after which it wants the key again, or None."""

    def __init__(self, name: str, reconcile: Callable[[_K], Awaitable[float | None]], workers: int = 8) -> None:
        self._name = name
        self._reconcile = reconcile
        self._most_workers = workers
        self._workers = 0
        self._ready: asyncio.Queue[_K] = asyncio.Queue()
        self._wanted: set[_K] = set()
        self._busy: set[_K] = set()
        self._timers: dict[_K, asyncio.TimerHandle] = {}
        self._failures: dict[_K, int] = {}
        self._withheld: dict[_K, str] = {}

    def add(self, key: _K) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    def add_all(self, keys: Iterable[_K]) -> None:
        for key in keys:
            self.add(key)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                self._workers = 1
                group.create_task(self._work(group))
        finally:
            for timer in self._timers.values():
                timer.cancel()
            # So that it can be run again.
            unfinished, self._busy, self._timers = [*self._busy, *self._timers], set(), {}
            self._wanted.difference_update(unfinished)
            self.add_all(unfinished)

    async def _work(self, group: asyncio.TaskGroup) -> None:
        """Works on keys. The last idle worker to take one starts another, so there are only as many as needed."""
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._busy.add(key)
            if len(self._busy) == self._workers < self._most_workers:
                self._workers += 1
                group.create_task(self._work(group))
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._attempt(key)
            self._busy.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(max(delay, _FIRST_RETRY), self.add, key)
            if not self._ready.empty():
                await asyncio.sleep(0)  # a long run of passes with nothing to write must not hold up requests

    async def _attempt(self, key: _K) -> float | None:
        try:
            delay = await self._reconcile(key)
        except (Conflict, NotFound) as error:
            log.debug("%s %s was overtaken: %s", self._name, key, error)
        except Withheld as change:
            if self._withheld.get(key) != str(change):
                self._withheld[key] = str(change)
                metrics.WITHHELD.labels("paused" if isinstance(change, Paused) else "observing").inc()
                log.info("would %s", change)
            return _PAUSED_RETRY if isinstance(change, Paused) else None
        except Exception as error:
            metrics.ERRORS.labels(self._name).inc()
            foreseen = isinstance(error, RemoteError)
            log.warning("%s %s: %s", self._name, key, error, exc_info=not foreseen)
        else:
            self._failures.pop(key, None)
            self._withheld.pop(key, None)
            return delay
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        return min(_LAST_RETRY, _FIRST_RETRY * 2.0 ** min(failures - 1, 16))

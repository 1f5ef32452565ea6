"""Keeps the last good edit of one source in force, and tells the admin of a bad one.

Every replica does this by itself. The leader also stores a copy of what it has in force. While the source holds a bad
edit the others take that copy, so all agree, even one that has just started or has missed the edit before.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from gresgate import metrics
from gresgate.core.errors import Invalid
from gresgate.edits.sources import Edit, Key, Source
from gresgate.runtime.work import Work
from gresgate.slurm.api import SlurmError

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5  # Slurm may come to accept a token, and this replica to lead


class Part(Protocol):
    """What an edit can change."""

    name: str

    async def take(self, edit: Edit) -> None:
        """Puts the edit in force. Raises Invalid if it is bad, and SlurmError if that cannot be told yet."""


class Follower:
    def __init__(
        self, part: Part, source: Source, last_good: Key | None = None, leads: Callable[[], bool] = bool
    ) -> None:
        self._part = part
        self._source = source
        self._last_good = last_good
        self._leads = leads
        self._sources = (source, last_good) if last_good else (source,)
        self._work: Work[None] = Work("edits", self._reconcile, workers=1)
        self._in_force: bytes | None = None
        self._refused: tuple[Edit | None, str] | None = None
        self.caught_up = asyncio.Event()

    async def run(self) -> None:
        def on_change(*_: object) -> None:
            self._work.add(None)

        on_change()
        async with asyncio.TaskGroup() as tasks:
            for source in self._sources:
                tasks.create_task(source.follow(on_change))
            await self._work.run()

    async def _reconcile(self, _: None) -> float:
        for source in self._sources:
            await source.synced.wait()
        if self._in_force is None:
            await self._take_copy()
        if not await self._take_latest() and not self._leads():
            await self._take_copy()
        self.caught_up.set()
        if self._last_good and self._leads() and self._in_force and self._in_force != self._copy():
            await self._last_good.store(self._in_force)
        return _RECHECK_SECONDS

    async def _take_latest(self) -> bool:
        """Says whether the latest edit is now in force."""
        edit = None
        try:
            await self._take(edit := self._source.latest())
        except Invalid as why:
            await self._refuse(edit, str(why))
            return False
        except SlurmError as error:
            log.warning("the edit of %s waits until Slurm answers: %s", self._source, error)
            return False
        self._refused = None
        metrics.EDIT_REFUSED.labels(self._part.name).set(0)
        return True

    async def _take_copy(self) -> None:
        if copy := self._copy():
            with suppress(Invalid, SlurmError):  # it may be another release's, or have expired
                await self._take(Edit(copy))

    async def _take(self, edit: Edit) -> None:
        if edit.content != self._in_force:
            await self._part.take(edit)
            self._in_force = edit.content

    def _copy(self) -> bytes | None:
        try:
            return self._last_good.latest().content if self._last_good else None
        except Invalid:
            return None

    async def _refuse(self, edit: Edit | None, why: str) -> None:
        metrics.EDIT_REFUSED.labels(self._part.name).set(1)
        if self._refused != (edit, why):
            self._refused = edit, why
            message = f"The edit of {self._source} is refused, and the last good one stays: {why}"
            log.error("%s", message)
            await self._source.report(message)

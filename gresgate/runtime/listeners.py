"""Callbacks for changes, each shielded from the others' errors."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Generic, ParamSpec

from gresgate import metrics

log = logging.getLogger(__name__)

_P = ParamSpec("_P")


class Listeners(Generic[_P]):
    """Functions to call on a change. They run at once, so they only take notes.

    They hear nothing of the past, so add them before anything that awaits, such as watching a cache.
    """

    def __init__(self) -> None:
        self._functions: list[Callable[_P, None]] = []

    @asynccontextmanager
    async def adding(self, function: Callable[_P, None]) -> AsyncIterator[None]:
        self._functions.append(function)
        try:
            yield
        finally:
            self._functions.remove(function)

    def notify(self, *args: _P.args, **kwargs: _P.kwargs) -> None:
        for function in self._functions:
            try:
                function(*args, **kwargs)
            except Exception:
                # Passed on, it would keep the change from the other listeners, and be taken for the caller's own.
                metrics.ERRORS.labels("listener").inc()
                log.exception("%s failed", getattr(function, "__qualname__", function))

"""Starts loops again when one of them dies, and remembers that for the health routes."""

import asyncio
import logging
from collections import deque

from gresgate import metrics
from gresgate.runtime.work import Loop, run_all

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1
_DEATHS, _WINDOW_SECONDS = 5, 300


class Supervisor:
    """Runs loops, and starts all of them again when one dies.

    They start again together, for a listener that failed has left what it was keeping half changed.
    """

    def __init__(self, *loops: Loop) -> None:
        self._loops = loops
        self._deaths: deque[tuple[float, str]] = deque(maxlen=_DEATHS)

    @property
    def recent_deaths(self) -> list[str]:
        now = asyncio.get_running_loop().time()
        return [kind for at, kind in self._deaths if now - at < _WINDOW_SECONDS]

    @property
    def is_hopeless(self) -> bool:
        """Whether loops die so often that only a new process may help."""
        return len(self.recent_deaths) == _DEATHS

    async def run(self) -> None:
        while True:
            try:
                await run_all(*self._loops)
            except Exception as error:
                log.exception("a loop has died, and all start again")
                metrics.RESTARTS.inc()
                self._deaths.append((asyncio.get_running_loop().time(), _root_cause(error)))
            await asyncio.sleep(_PAUSE_SECONDS)


def _root_cause(error: BaseException) -> str:
    """Names the kind of error and no more, for the health routes are open to all."""
    return _root_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error).__name__

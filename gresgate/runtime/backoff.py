"""Pauses between tries that grow, and that differ between processes, as those of client-go's reflector do."""

import asyncio
from random import Random

_FIRST_SECONDS = 0.5
_LONGEST_SECONDS = 10  # twice that with jitter, which is well under the time after which a cache counts as silent
_CALM_SECONDS = 60


class Backoff:
    """Starts again from the shortest pause after a minute that needed none."""

    def __init__(self, name: str) -> None:
        self._clock = asyncio.get_running_loop().time
        self._random = Random(f"{name} {self._clock()}")  # differs between machines, and repeats in virtual time
        self._seconds = _FIRST_SECONDS
        self._resumed_at = self._clock()

    async def pause(self, at_least: float = 0) -> None:
        if self._clock() - self._resumed_at > _CALM_SECONDS:
            self._seconds = _FIRST_SECONDS
        await asyncio.sleep(max(at_least, self._seconds) + self._random.uniform(0, self._seconds))
        self._seconds, self._resumed_at = min(2 * self._seconds, _LONGEST_SECONDS), self._clock()

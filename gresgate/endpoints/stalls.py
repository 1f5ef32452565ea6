"""Measures how long the event loop is ever kept from answering."""

import asyncio
import time

from gresgate import metrics

_TICK_SECONDS = 0.02


class Stalls:
    async def run(self) -> None:
        longest = 0.0
        while True:
            began = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            if (late := time.monotonic() - began - _TICK_SECONDS) > longest:
                metrics.LONGEST_STALL.set(longest := late)

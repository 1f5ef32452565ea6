"""Free memory goes back to the kernel."""

import asyncio

import psutil

from gresgate.runtime.heap import HeapTrimmer

BUFFER, BUFFERS = 2**16, 1024


async def test_freed_buffers_between_live_ones_are_given_back():
    def resident():
        return psutil.Process().memory_info().rss

    buffers = [b"x" * BUFFER for _ in range(BUFFERS)]
    del buffers[::2]
    before, freed = resident(), BUFFER * BUFFERS / 2
    trimming = asyncio.create_task(HeapTrimmer(period_seconds=0).run())
    async with asyncio.timeout(10):
        while before - resident() < freed / 2:
            await asyncio.sleep(0.01)
    assert trimming.cancel()

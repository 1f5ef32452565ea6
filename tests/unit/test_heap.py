"""Free memory goes back to the kernel."""

import asyncio
import gc
import weakref

import psutil
import pytest

from gresgate.runtime.heap import HeapTrimmer
from tests.support.waiting import until

BUFFER, BUFFERS = 2**16, 1024


async def trim_until(condition):
    trimming = asyncio.create_task(HeapTrimmer(period_seconds=0).run())
    await until(condition, seconds=10)
    assert trimming.cancel()


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


async def test_freed_buffers_between_live_ones_are_given_back():
    def resident():
        return psutil.Process().memory_info().rss

    buffers = [b"x" * BUFFER for _ in range(BUFFERS)]
    del buffers[::2]
    before, freed = resident(), BUFFER * BUFFERS / 2
    await trim_until(lambda: before - resident() > freed / 2)


async def test_an_old_cycle_is_freed(no_automatic_collection):
    def cycle(): ...

    cycle.itself, alive = cycle, weakref.ref(cycle)
    gc.collect()  # which moves it to the oldest generation
    del cycle
    assert alive()
    await trim_until(lambda: not alive())

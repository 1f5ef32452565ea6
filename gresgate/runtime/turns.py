"""Shares the event loop during a long walk."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_TURN = 25  # of the slowest items, a GpuNode to decode, that takes about 2 ms


async def in_turns(items: Iterable[_T], turn: int = _TURN) -> AsyncIterator[_T]:
    """Lets other tasks run now and then, so that a walk over a large cluster holds up no request."""
    for number, item in enumerate(items, start=1):
        yield item
        if number % turn == 0:
            await asyncio.sleep(0)

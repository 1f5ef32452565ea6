"""Waiting for a condition on the event loop."""

import asyncio


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)

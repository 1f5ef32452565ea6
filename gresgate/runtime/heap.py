"""Keeps the service's memory level, by freeing what Python and glibc would hold on to.

Python may go for hours without a full collection, and only that frees old cycles and its free lists. glibc by itself
gives back only the end of the heap. Each TLS connection has buffers of 256 KiB and writes to a small part of them, so
as connections come and go more and more of the heap's free pages stay resident.
"""

import asyncio
import ctypes
import gc
from dataclasses import dataclass


@dataclass
class HeapTrimmer:
    period_seconds: float = 60

    async def run(self) -> None:
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries have none
        while True:
            await asyncio.sleep(self.period_seconds)
            gc.collect()
            if trim:
                await asyncio.to_thread(trim, 0)

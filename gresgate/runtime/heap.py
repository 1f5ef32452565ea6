"""Gives the heap's free pages back to the kernel.

glibc by itself gives back only the end of the heap. Each TLS connection has buffers of 256 KiB and writes to a small
part of them, so as connections come and go more and more of the heap's free pages stay resident.
"""

import asyncio
import ctypes
from dataclasses import dataclass


@dataclass
class HeapTrimmer:
    period_seconds: float = 10

    async def run(self) -> None:
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries have none
        while True:
            await asyncio.sleep(self.period_seconds)
            if trim:
                trim(0)

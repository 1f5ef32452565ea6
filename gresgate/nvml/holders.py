"""Finds the processes that hold a GPU open. NVML lists only those that compute, which DCGM does not."""

import os
from contextlib import suppress
from pathlib import Path


def holders_of(gpu_minor: int, proc: Path) -> list[str]:
    """Returns each as `name (pid 12)`, leaving out this process."""
    holders = []
    for process in sorted(proc.glob("[0-9]*")):
        with suppress(OSError):  # it has ended
            if process.name != str(os.getpid()) and _has_open(process, f"/dev/nvidia{gpu_minor}"):
                name = (process / "comm").read_text(errors="replace").strip()
                holders.append(f"{name} (pid {process.name})")
    return holders


def _has_open(process: Path, device: str) -> bool:
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):  # it has been closed
            if str(descriptor.readlink()).endswith(device):  # a driver container has its own /dev
                return True
    return False

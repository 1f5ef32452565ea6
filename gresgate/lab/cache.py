"""Where fetched programs are kept between labs."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    """Returns the cache's folder. Root's is not in its home, which is closed to the accounts that Slurm runs as."""
    if chosen := os.environ.get("GRESGATE_CACHE"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:
        return Path("/var/cache/gresgate")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gresgate"


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """Fills the folder once, also when labs start together or an earlier try was interrupted."""
    folder = cache_folder() / name
    done = folder / ".complete"
    if done.exists():
        return folder
    with exclusively(name):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            done.touch()
    return folder


@contextmanager
def exclusively(name: str) -> Iterator[None]:
    """Locks an entry of the cache against other processes. What is made meanwhile, anyone may read."""
    mask = os.umask(0o022)
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with (cache_folder() / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    finally:
        os.umask(mask)

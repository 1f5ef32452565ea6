"""Where fetched programs are kept between labs."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path:
    """Root's home is closed to the accounts that Slurm runs as."""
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
    mask = os.umask(0o022)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
    finally:
        os.umask(mask)
    return folder

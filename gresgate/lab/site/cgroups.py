"""Cgroups for the real node, beneath those that the lab was started in, so that any limit on the lab still holds.

This takes cgroup v1. Under v2, a cgroup that holds processes cannot hand controllers to a child. There the node gets
none, and its containers run without their limits.
"""

import os
from pathlib import Path

from gresgate.lab.plan import Plan

_ROOT = Path("/sys/fs/cgroup")
_NEEDED = {"cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids"}


def own_cgroups() -> dict[str, Path]:
    """Returns this process's folder in each hierarchy, by its controllers.

    Empty unless the node can have all that it needs.
    """
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {names: _ROOT / names / path.lstrip("/") for _, names, path in lines if _NEEDED & set(names.split(","))}
    writable = {name for names, folder in own.items() if os.access(folder, os.W_OK) for name in names.split(",")}
    return own if writable >= _NEEDED else {}


def enter(plan: Plan) -> list[str]:
    """Moves this process into new cgroups, and returns their hierarchies."""
    remove(plan)
    folders = {names: parent / plan.runtime.name for names, parent in own_cgroups().items()}
    _record(plan).write_text("".join(f"{folder}\n" for folder in folders.values()))
    for folder in folders.values():
        folder.mkdir()
        for setting in (folder / "cpuset.cpus", folder / "cpuset.mems"):
            if setting.exists():  # a new cpuset is empty
                setting.write_text((folder.parent / setting.name).read_text())
        (folder / "cgroup.procs").write_text(str(os.getpid()))
    return list(folders)


def remove(plan: Plan) -> None:
    """Removes the node's cgroups. Their processes must have ended."""
    for top in _record(plan).read_text().splitlines() if _record(plan).exists() else ():
        for folder, _, _ in os.walk(top, topdown=False):
            Path(folder).rmdir()


def _record(plan: Plan) -> Path:
    return plan.runtime / "private/cgroups"

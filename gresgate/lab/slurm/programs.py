"""Slurm's programs, from Debian's packages."""

import os
import socket
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from gresgate.lab.cache import cached
from gresgate.lab.debian import libraries_in, patchelf, relocate, unpack, why_no_packages

_PACKAGES = ("slurmctld", "slurmrestd", "slurmd", "slurm-client", "slurm-wlm-jwt-plugin", "munge")
_PROGRAMS = (
    "slurmctld",
    "slurmd",
    "slurmstepd",
    "slurmrestd",
    "munged",
    "scontrol",
    "squeue",
    "sinfo",
    "sbatch",
    "salloc",
    "srun",
    "scancel",
    "sdiag",
)
_ACCOUNTING_PACKAGES = ("slurmdbd", "slurm-wlm-mysql-plugin", "mariadb-server-core", "libnss-wrapper")
_ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "sacct", "sacctmgr", "sshare", "sreport")


def why_no_real_slurm() -> str:
    if os.geteuid() != 0:
        return "it needs root, since slurmrestd and slurmctld must run as different users"
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        address = ""
    if not address.startswith("127."):
        return "Slurm listens on the address of the host name, which must therefore resolve to loopback"
    return why_no_packages()


def slurm_root(suite: str, accounting: bool = False) -> Path:
    """Fetches Slurm, and returns the folder that holds `programs` and `plugins`.

    slurmdbd is fetched with a Slurm of its own, for their versions must agree.
    """
    packages = _PACKAGES + _ACCOUNTING_PACKAGES if accounting else _PACKAGES
    programs = _PROGRAMS + _ACCOUNTING_PROGRAMS if accounting else _PROGRAMS

    def fill(root: Path) -> None:
        with Progress(console=Console(stderr=True)) as progress:
            task = progress.add_task(f"Fetching Slurm from Debian {suite}", total=None)
            unpack(suite, packages, root)
            _make_runnable(root, programs)
            if accounting:
                _link_nss_wrapper(root)
            progress.update(task, total=1, completed=1)

    return cached(f"slurm-{suite}-accounting" if accounting else f"slurm-{suite}", fill)


def _make_runnable(root: Path, programs: Iterable[str]) -> None:
    plugins = libraries_in(root) / "slurm-wlm"
    for name in programs:
        places = (root / f"usr/sbin/{name}-wlm", root / "usr/sbin" / name, root / "usr/bin" / name)
        relocate(next(path for path in places if path.is_file()), root, root / "programs" / name, plugins)
    for plugin in plugins.glob("*.so"):
        if not plugin.is_symlink() and patchelf("--print-rpath", plugin).strip():
            patchelf("--remove-rpath", plugin)
    (root / "plugins").symlink_to(plugins)


def _link_nss_wrapper(root: Path) -> None:
    """Links nss_wrapper into Slurm's programs.

    LD_PRELOAD would reach the host's programs too, whose libc may be too old for the library.
    """
    for program in (root / "programs").iterdir():
        if program.name != "mariadbd":
            patchelf("--add-needed", "libnss_wrapper.so", program)

"""etcd, Kubernetes and helm from conda-forge, and a container runtime from Debian."""

import asyncio
import os
from pathlib import Path

import rattler
from rich.console import Console
from rich.progress import Progress

from gresgate.lab import debian
from gresgate.lab.cache import cache_folder, cached
from gresgate.lab.errors import LabError

KUBERNETES = "1.34"
_PACKAGES = (f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", "kubernetes-helm", "etcd")
_RUNTIME = (
    *("bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr", "sbin/runc"),
    *("lib/cni/bridge", "lib/cni/host-local", "lib/cni/loopback"),
)


def tool(name: str) -> Path:
    return conda_packages("kubernetes", *_PACKAGES) / "bin" / name


def container_runtime() -> Path:
    """Returns debian's root, with containerd, runc and the network plugins in `programs`."""

    def fill(root: Path) -> None:
        debian.unpack("trixie", ("containerd", "runc", "containernetworking-plugins", "busybox-static"), root)
        for name in _RUNTIME:
            debian.relocate(root / "usr" / name, root, root / "programs" / Path(name).name)

    return cached("container-runtime", fill)


def conda_packages(name: str, *packages: str) -> Path:
    return cached(f"{name}-{KUBERNETES}", lambda prefix: asyncio.run(_install(packages, prefix)))


class _Reporter(rattler.InstallerReporter):
    def __init__(self, progress: Progress, packages: tuple[str, ...]) -> None:
        self._progress = progress
        self._task = progress.add_task(f"Fetching {', '.join(packages)}", total=None)

    def on_transaction_start(self, total_operations: int) -> None:
        self._progress.update(self._task, total=total_operations)

    def on_transaction_operation_complete(self, operation: int) -> None:
        self._progress.advance(self._task)


async def _install(packages: tuple[str, ...], prefix: Path) -> None:
    downloads = cache_folder() / "conda"
    channel = os.environ.get("GRESGATE_CONDA_CHANNEL", "conda-forge")
    with Progress(console=Console(stderr=True)) as progress:
        reporter = _Reporter(progress, packages)  # type: ignore[abstract]  # other events keep their defaults
        try:
            gateway, platform = rattler.Gateway(cache_dir=downloads), rattler.VirtualPackage.detect()
            records = await rattler.solve([channel], packages, gateway=gateway, virtual_packages=platform)
            await rattler.install(records, prefix, cache_dir=downloads, show_progress=False, reporter=reporter)
        except Exception as error:  # rattler's errors share no base
            raise LabError(f"cannot fetch {packages[0]} from {channel}: {error}") from None

"""Builds images with buildah, with no daemon and no registry. Each comes as an archive that any runtime can load."""

import ast
import hashlib
import json
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from gresgate.lab import debian
from gresgate.lab.cache import cache_folder, cached, exclusively
from gresgate.lab.errors import LabError
from gresgate.lab.processes import output_of
from gresgate.lab.source import copy_source
from gresgate.lab.tools import KUBERNETES, container_runtime, tool

GRESGATE, SCHEDULER = f"localhost/gresgate:{version('gresgate')}", f"localhost/kube-scheduler:{KUBERNETES}"
BUSYBOX = "localhost/busybox:lab"

_SUITE = "trixie"
_BASE = f"localhost/debian-python:{_SUITE}"
_NAMESPACES = ("--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc")
_PIP_SETTINGS = ("index-url", "proxy", "cert", "trusted-host", "timeout", "default-timeout")
_ARCHIVES_KEPT = 3  # a lab that is starting may not have loaded its own yet
_LEFTOVERS_KEPT = 20  # of earlier builds; pruning them also drops the cache of the Dockerfile's first stage


def why_no_images() -> str:
    if os.geteuid() != 0:
        return "it needs root"
    missing = [name for name in ("buildah", "mmdebstrap", "unshare") if not shutil.which(name)]
    return f"it needs {', '.join(missing)}" if missing else debian.why_no_packages()


def gresgate_image() -> Path:
    """Builds the project's Dockerfile on a Debian base, unless this very source has been built before."""
    if why := why_no_images():
        raise LabError(f"cannot build the image: {why}")
    with _workshop() as scratch:
        copy_source(source := scratch / "source")
        archive = _store() / f"gresgate-{_digest(source)}.tar"
        if not archive.exists():
            _ensure_base(scratch)
            options = ("--layers", f"--build-arg=BASE={_BASE}", *_pip_mounts(scratch))
            _build(GRESGATE, source, *options)
            _export(GRESGATE, scratch / "image.tar").rename(archive)
            if len(_buildah("images", "--quiet", "--filter=dangling=true").split()) > _LEFTOVERS_KEPT:
                _buildah("rmi", "--prune")
        archive.touch()
        for old in sorted(_store().glob("gresgate-*.tar"), key=lambda path: -path.stat().st_mtime)[_ARCHIVES_KEPT:]:
            old.unlink()
    return archive


def save(archive: Path) -> None:
    built = gresgate_image()
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, archive)
    except OSError as error:
        raise LabError(f"cannot write {archive}: {error.strerror}") from None


def scheduler_image() -> Path:
    """Builds an image of the lab's kube-scheduler, which needs no library but the loader."""

    def lay_out(root: Path) -> None:
        loader = root / debian.patchelf("--print-interpreter", tool("kube-scheduler")).strip().lstrip("/")
        loader.parent.mkdir(exist_ok=True)
        shutil.copy(debian.libraries_in(container_runtime()) / loader.name, loader)
        shutil.copy(tool("kube-scheduler"), root / "bin")

    return _from_scratch(SCHEDULER, lay_out, ["kube-scheduler"])


def busybox_image() -> Path:
    """Builds the image for workloads and for each pod's sandbox. Given no command, it waits to be ended."""

    def lay_out(root: Path) -> None:
        busybox = shutil.copy(container_runtime() / "usr/bin/busybox", root / "bin")
        for applet in set(output_of(busybox, "--list").split()) - {"busybox"}:
            (root / "bin" / applet).symlink_to("busybox")

    return _from_scratch(BUSYBOX, lay_out, ["sh", "-c", "trap 'exit 0' TERM; sleep inf & wait"])


def _from_scratch(name: str, lay_out: Callable[[Path], None], command: list[str]) -> Path:
    def fill(folder: Path) -> None:
        with _workshop() as scratch:
            (scratch / "root/bin").mkdir(parents=True)
            lay_out(scratch / "root")
            (scratch / "Dockerfile").write_text(
                f"FROM scratch\nCOPY root /\nENV PATH=/bin\nCMD {json.dumps(command)}\n"
            )
            _build(name, scratch)
            _export(name, folder / "image.tar")
            _buildah("rmi", name)

    return cached("image-" + Path(name).name.replace(":", "-"), fill) / "image.tar"


def _ensure_base(scratch: Path) -> None:
    if _BASE in _buildah("images", "--format={{.Name}}:{{.Tag}}").split():
        return
    (context := scratch / "base").mkdir()
    _run_privately(
        "mmdebstrap",
        "--variant=essential",
        "--include=ca-certificates,python3-venv,python-is-python3,libstdc++6",  # the last for grpcio
        "--dpkgopt=path-exclude=/usr/share/man/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        # These three come from this machine.
        '--customize-hook=rm "$1/etc/hostname" "$1/etc/resolv.conf" "$1/etc/apt/sources.list"',
        f"--keyring={debian.KEYRING}",
        *(_SUITE, context / "root.tar", debian.mirror()),
    )
    (context / "Dockerfile").write_text("FROM scratch\nADD root.tar /\nENV PATH=/usr/bin:/bin\n")
    _build(_BASE, context)


def _pip_mounts(scratch: Path) -> list[str]:
    """Lets pip reach its index as it does on this machine. Mounted, the settings do not get into the image."""
    lines = (line.split("=", 1) for line in output_of(sys.executable, "-m", "pip", "config", "list").splitlines())
    in_order = sorted(lines, key=lambda line: line[0].startswith(":env:"))  # the environment overrides the files
    every = {key.rpartition(".")[2]: ast.literal_eval(value) for key, value in in_order}
    settings = {name: every[name] for name in _PIP_SETTINGS if name in every}
    mounts = [f"--volume={scratch / 'pip.conf'}:/etc/pip.conf:ro"]
    if "cert" in settings:
        mounts.append(f"--volume={settings['cert']}:/etc/pip.crt:ro")
        settings["cert"] = "/etc/pip.crt"
    (scratch / "pip.conf").write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))
    return mounts


def _build(name: str, context: Path, *options: str) -> None:
    # Unless told to keep these limits, buildah raises them, which root may not do in a container.
    limits = {"nofile": resource.getrlimit(resource.RLIMIT_NOFILE), "nproc": resource.getrlimit(resource.RLIMIT_NPROC)}
    kept = (f"--ulimit={kind}={soft}:{hard}" for kind, (soft, hard) in limits.items())
    _buildah("build", "--isolation=chroot", "--pull-never", f"--tag={name}", *kept, *options, context)


def _export(name: str, archive: Path) -> Path:
    _buildah("push", name, f"docker-archive:{archive}:{name}")
    return archive


def _buildah(*words: object) -> str:
    storage = (f"--root={_store() / 'storage'}", f"--runroot={_store() / 'run'}", "--storage-driver=overlay")
    return _run_privately("buildah", *storage, *words)


def _run_privately(program: str, *words: object) -> str:
    """Runs it in namespaces of its own, so that whatever it mounts or leaves running ends with it."""
    try:
        return output_of("unshare", *_NAMESPACES, program, *words)
    except LabError as error:
        raise LabError(str(error).replace("unshare failed", f"{program} failed", 1)) from None


@contextmanager
def _workshop() -> Iterator[Path]:
    """Provides a scratch folder, and the sole use of buildah's storage."""
    with exclusively("images"):
        _store().mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_store()) as scratch:
            yield Path(scratch)


def _store() -> Path:
    return cache_folder() / "images"


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(bytes(path.relative_to(folder)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]

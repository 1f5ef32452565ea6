"""Unpacks packages of any Debian suite into a private folder. It installs nothing, and leaves apt's state alone."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

from gresgate.lab.errors import LabError
from gresgate.lab.processes import output_of

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def why_no_packages() -> str:
    return "" if KEYRING.exists() and shutil.which("apt-get") else "it needs apt-get and Debian's archive keyring"


def unpack(suite: str, packages: Iterable[str], into: Path) -> None:
    with tempfile.TemporaryDirectory(dir=into) as scratch:
        state = Path(scratch)
        for folder in ("lists/partial", "archives/partial", "parts"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()  # with nothing installed, apt fetches the suite's own libc too
        (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror()} {suite} main\n")
        options = {
            "Dir::Etc::sourcelist": state / "sources.list",
            "Dir::Etc::sourceparts": state / "parts",
            "Dir::State::lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "APT::Install-Recommends": "false",
        }
        apt = ("apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items()))
        output_of(*apt, "update", "--error-on=any")
        output_of(*apt, "install", "--download-only", *packages)
        for package in (state / "archives").glob("*.deb"):
            output_of("dpkg", "-x", package, into)


def mirror() -> str:
    if chosen := os.environ.get("DEBIAN_MIRROR"):
        return chosen
    known = output_of("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
    for uri, *release in map(str.split, known.splitlines()):
        if "debian" in uri and release[-1:] == ["main"] and "-" not in release[0]:
            return uri
    raise LabError("apt's sources name no Debian mirror; set DEBIAN_MIRROR")


def libraries_in(root: Path) -> Path:
    return root / f"usr/lib/{os.uname().machine}-linux-gnu"


def relocate(program: Path, root: Path, copy: Path, *library_folders: Path) -> None:
    """Makes a copy that runs on the suite's own libc. DT_RPATH, unlike RUNPATH, also serves its plugins."""
    libraries = libraries_in(root)
    search = ":".join(map(str, (*library_folders, libraries)))
    copy.parent.mkdir(exist_ok=True)
    shutil.copy(program, copy)
    patchelf("--set-interpreter", next(libraries.glob("ld-linux*.so*")), copy)
    patchelf("--force-rpath", "--set-rpath", search, copy)


def patchelf(*arguments: object) -> str:
    return output_of(shutil.which("patchelf", path=sysconfig.get_path("scripts")) or "patchelf", *arguments)

"""The files of the repository that the lab uses. The wheel carries a copy of those outside the package."""

import shutil
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_CARRIED = Path(__file__).with_name("repository")
_ROOT = _CARRIED if _CARRIED.exists() else _PACKAGE.parent
_FILES = ("Dockerfile", "LICENSE", "README.md", "pyproject.toml", "docs/install.md", "deploy/slurm/gresgate-epilog")

CHART = _ROOT / "deploy/chart"
EPILOG = _ROOT / "deploy/slurm/gresgate-epilog"
INSTALL_GUIDE = _ROOT / "docs/install.md"


def copy_source(into: Path) -> None:
    """Lays out all that the Dockerfile needs, as the repository has it."""
    shutil.copytree(_PACKAGE, into / "gresgate", ignore=shutil.ignore_patterns("__pycache__", _CARRIED.name))
    shutil.copytree(CHART, into / "deploy/chart")
    for name in _FILES:
        (into / name).parent.mkdir(exist_ok=True)
        shutil.copy(_ROOT / name, into / name)

"""The lines and commands that docs/slurm-setup.md gives a site. A test holds the files equal to the page."""

from pathlib import Path

EXCERPTS = Path(__file__).with_name("excerpts")


def excerpt(name: str) -> str:
    return (EXCERPTS / name).read_text()

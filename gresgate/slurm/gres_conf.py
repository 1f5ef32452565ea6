"""Reads what gres.conf says of a node's GPUs. No API of Slurm's serves it, so `doctor` reads the file where it can."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gresgate.slurm.api import SlurmError
from gresgate.slurm.hosts import as_listed, names_in

Line = dict[str, str]  # with its keys in lower case

_MOST_NESTED = 10
_PAIR = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S+))')


class DeclaredGpus(NamedTuple):
    auto_detect: str  # "off" unless something turns it on
    files: tuple[str, ...]  # by Slurm's index, where AutoDetect is off


def read_lines(path: Path, depth: int = 0) -> Iterator[Line]:
    """Yields the lines of one of Slurm's configuration files, and of those that it includes."""
    if depth > _MOST_NESTED:
        raise SlurmError(f"{path} is included more than {_MOST_NESTED} deep")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SlurmError(f"cannot read {path}: {error.strerror}") from None
    for line in re.sub(r"\\[ \t]*\n", "", re.sub(r"(?<!\\)#.*", "", text)).splitlines():
        if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
            yield from read_lines(path.parent / included[1], depth + 1)
        elif pairs := _PAIR.findall(line):
            yield {key.lower(): quoted or bare for key, quoted, bare in pairs}


def declared_gpus(lines: Sequence[Line], node: str, types: Sequence[str]) -> DeclaredGpus:
    """Returns what the lines give the node. Slurm counts GPUs type by type, in the order of slurm.conf's `types`."""
    general = [line for line in lines if "nodename" not in line]
    own = [line for line in lines if "nodename" in line and node in names_in(line["nodename"])]
    auto_detect = next((line["autodetect"] for line in reversed(general + own) if "autodetect" in line), "off")
    gpus = [line for line in general + own if line.get("name", "").lower() == "gpu"]
    rank = {name.lower(): place for place, name in enumerate(types)}
    gpus.sort(key=lambda line: rank.get(line.get("type", "").lower(), len(rank)))
    files = (file for line in gpus for file in as_listed(line.get("file") or line.get("files", "")))
    return DeclaredGpus(auto_detect.lower(), tuple(files))

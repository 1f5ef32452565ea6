"""Notices when GPUs change their device files under Slurm, which would then take one GPU for another."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from gresgate.agent.fences import has_moved
from gresgate.agent.files import write_atomically
from gresgate.agent.sharing import Terms
from gresgate.core import names
from gresgate.core.objects.records import Record
from gresgate.nvml.api import Card


class _File(Record, frozen=True, omit_defaults=False):
    slurmd_start_time: int
    minors: dict[str, int]  # by GPU, as first seen under that slurmd
    v: int = names.FORMAT


def renumbering(terms: Terms, cards: Mapping[str, Card], noted: Path) -> str:
    """Says why Slurm's indices no longer name the right GPUs, or returns an empty string."""
    if fence := next((fence for fence in terms.fences if has_moved(fence, cards.get(fence.gpu))), None):
        return (
            f"GPU {fence.gpu} left /dev/nvidia{fence.minor} while Slurm job {fence.job} had it, so Slurm may give it "
            "out twice; drain the node in Slurm, and check gres.conf against the device files"
        )
    slurm = terms.spec.slurm
    if slurm and slurm.order == "PCI" and slurm.slurmd_start_time:  # slurmd keeps the files that it started with
        minors = {card.uuid: card.minor for card in cards.values() if card.minor is not None}
        first = _first_seen(minors, slurm.slurmd_start_time, noted)
        if gpu := next((gpu for gpu, minor in minors.items() if minor != first[gpu]), None):
            return (
                f"GPU {gpu} has left /dev/nvidia{first[gpu]} since slurmd started; "
                "list the device files in PCI order in gres.conf again, and restart slurmd"
            )
    return ""


def _first_seen(minors: dict[str, int], slurmd_start_time: int, path: Path) -> dict[str, int]:
    if path.exists():
        noted = msgspec.json.decode(path.read_bytes(), type=_File)
        minors = minors | noted.minors if noted.slurmd_start_time == slurmd_start_time else minors
    write_atomically(path, msgspec.json.encode(_File(slurmd_start_time, minors)))
    return minors

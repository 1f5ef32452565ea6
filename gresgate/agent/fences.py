"""Keeps the files that make Slurm's Epilog wait: one for each job whose GPU a pod may have, or that may have MIG on.

A file says which GPUs it is for, so that it comes down at the right time whatever the ledger says by then. Fences are
changed on the event loop alone. They go up at any time, and come down only between passes, so a pass can rely on them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gresgate.agent.files import write_atomically
from gresgate.agent.holdings import Holding
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, LoanState
from gresgate.core.objects.records import Record
from gresgate.nvml.api import Card, Mode


class Fence(Record, frozen=True):
    """Holds one GPU of a job back."""

    job: int
    gpu: str
    attempt: str
    lent: bool = False
    minor: int | None = None  # of the device file by which Slurm granted the GPU
    moved: bool = False  # the GPU has had another since

    @property
    def key(self) -> tuple[int, str, str]:
        return self.job, self.gpu, self.attempt


def due(spec: GpuNodeSpec, boot_id: str) -> Iterator[Fence]:
    """Yields the fences that the ledger asks for. A reboot has ended the jobs of other boots."""
    for allocation in spec.allocations:
        if allocation.job is not None and allocation.is_whole and allocation.boot_id == boot_id:
            yield Fence(allocation.job, allocation.gpu, allocation.attempt)
    for loan in spec.loans:
        if loan.state is not LoanState.RETURNING and loan.boot_id == boot_id:
            yield Fence(loan.job, loan.gpu, loan.attempt, lent=True)


def must_stay(fence: Fence, spec: GpuNodeSpec, holdings: Iterable[Holding], card: Card | None) -> bool:
    """Says whether a fence that is no longer due still holds something back."""
    return (
        any((allocation.job, allocation.gpu) == (fence.job, fence.gpu) for allocation in spec.allocations)
        or any(holding.gpu == fence.gpu and holding.job in (fence.job, None) for holding in holdings)
        or (fence.lent and _may_be_carved(card))
    )


def _may_be_carved(card: Card | None) -> bool:
    """Says whether MIG may be on by the agent's doing. A GPU that needs a reset is still as Slurm lent it."""
    if card is None or card.mode in (Mode.UNREADABLE, Mode.LOST):
        return True
    return card.switches_freely and card.mode in (Mode.ON, Mode.NEEDS_RESET)


def has_moved(fence: Fence, card: Card | None) -> bool:
    """Says whether the GPU has left the device file that Slurm holds for the job."""
    minor = card.minor if card else None
    return fence.moved or (None not in (fence.minor, minor) and fence.minor != minor)


class _File(Record, frozen=True, omit_defaults=False):
    fences: list[Fence]
    v: int = names.FORMAT


class Fences:
    def __init__(self, folder: Path, boot_id: str) -> None:
        self._folder = folder
        self._boot_id = boot_id
        self.up = tuple(self._stored())

    @property
    def attempts(self) -> tuple[str, ...]:
        return tuple(sorted({fence.attempt for fence in self.up}))

    def put_up(self, record: GpuNode) -> None:
        """Puts up what is due. Each fence notes the device minor in the report that the service went by."""
        if asked := list(due(record.spec, self._boot_id)):
            gpus = record.status.gpus if record.status.boot_id == self._boot_id else ()
            minors, fences = {gpu.uuid: gpu.minor for gpu in gpus}, {fence.key: fence for fence in self.up}
            for fence in asked:
                if fences.setdefault(fence.key, fence).minor is None:
                    fences[fence.key] = replace(fence, minor=minors.get(fence.gpu))
            self._save(fences.values())
            for job in {fence.job for fence in asked}:
                if not (self._folder / str(job)).exists():  # somebody has removed it
                    self._write(job, [fence for fence in self.up if fence.job == job])

    def take_down(self, spec: GpuNodeSpec, holdings: Collection[Holding], cards: Mapping[str, Card]) -> None:
        """Takes down what is over. `cards` must be from a survey that no switch has followed."""
        asked = {fence.key for fence in due(spec, self._boot_id)}
        self._save(
            replace(fence, moved=has_moved(fence, cards.get(fence.gpu)))
            for fence in self.up
            if fence.key in asked or must_stay(fence, spec, holdings, cards.get(fence.gpu))
        )

    def is_any_overdue(self, spec: GpuNodeSpec) -> bool:
        """Says whether a fence is up that the ledger no longer asks for. An Epilog may be waiting for it."""
        return not {fence.key for fence in self.up} <= {fence.key for fence in due(spec, self._boot_id)}

    def _save(self, fences: Iterable[Fence]) -> None:
        """Changes one file at a time, and `up` only after it, so that no fence is listed that is not there."""
        wanted = tuple(fences)
        for job in sorted({fence.job for fence in set(wanted) ^ set(self.up)}):
            self._write(job, [fence for fence in wanted if fence.job == job])

    def _write(self, job: int, fences: list[Fence]) -> None:
        if fences:
            write_atomically(self._folder / str(job), msgspec.json.encode(_File(fences)))
        else:
            (self._folder / str(job)).unlink(missing_ok=True)
        self.up = (*(fence for fence in self.up if fence.job != job), *fences)

    def _stored(self) -> Iterator[Fence]:
        for path in sorted(self._folder.glob("*")):
            if path.name.isdecimal():
                with suppress(msgspec.DecodeError):  # not ours, so it stays
                    yield from msgspec.json.decode(path.read_bytes(), type=_File).fences

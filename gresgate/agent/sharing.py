"""Decides what a GPU may serve where GPUs go from one use to another: to Slurm's jobs, to a pod whole, or to slices."""

from collections.abc import Collection
from typing import NamedTuple

from gresgate.agent.fences import Fence, has_moved
from gresgate.agent.holdings import Holding
from gresgate.core.mig.gpu_node import Allocation, Fault, GpuNodeSpec, LoanState
from gresgate.nvml.api import Card, Mode


class Terms(NamedTuple):
    """What a pass goes by: the ledger, and what the agent had still to undo when the pass began."""

    spec: GpuNodeSpec
    boot_id: str = ""
    fences: tuple[Fence, ...] = ()
    turned_on: frozenset[str] = frozenset()  # the GPUs whose MIG it turned on

    def fences_on(self, gpu: str) -> list[Fence]:
        return [fence for fence in self.fences if fence.gpu == gpu]

    def is_owed_whole(self, gpu: str) -> bool:
        """Says whether MIG must go off in the end, whatever becomes of the node's pool."""
        return gpu in self.turned_on or any(fence.lent for fence in self.fences_on(gpu))


def is_sharing(terms: Terms, holdings: Collection[Holding]) -> bool:
    """Says whether the agent hands out whole GPUs here, or has still to serve or undo what that began."""
    spec = terms.spec
    pieces: tuple[Allocation | Holding, ...] = (*spec.allocations, *holdings)
    is_unfinished = spec.loans or terms.fences or (terms.turned_on and not spec.carve)
    return bool(spec.whole_gpus or is_unfinished or any(p.is_whole or p.job is not None for p in pieces))


def refusal(allocation: Allocation, card: Card, terms: Terms, prepared: bool) -> Fault | None:
    """Says why the GPU is not the pod's to use, as far as Slurm goes. A pod that is `prepared` waits for nothing."""
    pod, job, fences = allocation.pod.uid, allocation.job, terms.fences_on(card.uuid)
    if job is not None and allocation.boot_id != terms.boot_id:
        return Fault(pod, f"The node has rebooted since Slurm job {job} was given GPU {card.index}", fatal=True)
    if any(has_moved(fence, card) for fence in fences if fence.job == job):
        return Fault(pod, f"GPU {card.index} has left the device file that Slurm job {job} holds", fatal=True)
    if prepared:
        return None
    if job is None and terms.spec.slurm and not terms.spec.carve:
        return Fault(pod, f"GPU {card.index} is Slurm's now, and no job holds it for the pod", fatal=True)
    if others := _jobs_on(card, terms) - {job}:
        return delay(allocation, f"Slurm job {min(others)} still has GPU {card.index}")
    if job is not None and not any(fence.lent != allocation.is_whole for fence in fences):
        return delay(allocation, f"GPU {card.index} is not fenced for Slurm job {job}")
    return None


def delay(allocation: Allocation, cause: str) -> Fault:
    return Fault(allocation.pod.uid, f"The {'GPU' if allocation.is_whole else 'slice'} is delayed: {cause}")


def wanted_mode(card: Card, terms: Terms, holdings: Collection[Holding]) -> Mode | None:
    """Returns the mode to switch to on demand, or None if the GPU is to be left as it is."""
    spec, held = terms.spec, [holding for holding in holdings if holding.gpu == card.uuid]
    if not card.switches_freely or any(holding.is_whole for holding in held):
        return None
    if _is_to_be_carved(card, terms):
        may_switch = spec.on_demand or not spec.whole_gpus
        return Mode.ON if may_switch and card.mode in (Mode.OFF, Mode.NEEDS_RESET) else None
    may_switch = spec.on_demand or terms.is_owed_whole(card.uuid)
    is_empty = not (held or card.instances)
    return Mode.OFF if may_switch and is_empty and card.mode in (Mode.ON, Mode.NEEDS_RESET) else None


def stays_carved(card: Card, terms: Terms, holdings: Collection[Holding]) -> bool:
    """Says whether MIG is to be on for good: on a carved node, and under the slices of one that leaves its pool."""
    spec = terms.spec
    pieces: tuple[Allocation | Holding, ...] = (*spec.allocations, *holdings)
    if _jobs_on(card, terms) or any(piece.gpu == card.uuid and piece.is_whole for piece in pieces):
        return False
    return spec.carve or (not spec.whole_gpus and any(a.gpu == card.uuid and a.job is None for a in spec.allocations))


def _is_to_be_carved(card: Card, terms: Terms) -> bool:
    fences = terms.fences_on(card.uuid)
    opened = {(loan.job, loan.gpu, loan.attempt) for loan in terms.spec.loans if loan.state is LoanState.OPEN}
    if len(_jobs_on(card, terms)) == 1 and any(f.key in opened and not has_moved(f, card) for f in fences):
        return True
    slices = (a for a in terms.spec.allocations if a.gpu == card.uuid and not a.is_whole)
    return any(refusal(allocation, card, terms, prepared=False) is None for allocation in slices)


def _jobs_on(card: Card, terms: Terms) -> set[int]:
    loans = {loan.job for loan in terms.spec.loans if loan.gpu == card.uuid and loan.boot_id == terms.boot_id}
    return loans | {fence.job for fence in terms.fences_on(card.uuid)}

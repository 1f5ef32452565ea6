"""Loans and whole GPUs in words, for `status`, `explain` and the metrics."""

from collections import Counter
from datetime import UTC, datetime

from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNode, Loan, LoanState
from gresgate.core.slurm.loans import has_slices


def gpu_of(record: GpuNode, uuid: str) -> Gpu | None:
    return next((gpu for gpu in record.status.gpus if gpu.uuid == uuid), None)


def name_gpu(record: GpuNode, uuid: str) -> str:
    return f"GPU {gpu.index}" if (gpu := gpu_of(record, uuid)) else uuid


def is_due_back(loan: Loan, record: GpuNode) -> bool:
    """Says whether Slurm should have the GPU again: the loan is ending, or it is empty and kept only for its mode."""
    gpu = gpu_of(record, loan.gpu)
    is_stuck = gpu is not None and bool(gpu.fixed) and not gpu.whole
    return loan.state is LoanState.RETURNING or (is_stuck and not has_slices(loan, record))


def note_on(loan: Loan, record: GpuNode) -> str:
    """Says what a loan waits for. One that simply serves its slices has no note."""
    gpu = gpu_of(record, loan.gpu)
    if loan.state is LoanState.GRANTED:
        step = "waits for the agent's fence"
    elif loan.state is LoanState.RETURNING and has_slices(loan, record):
        step = "waits for its pods to stop"
    elif loan.state is LoanState.RETURNING:
        step = "waits for the agent to turn MIG off" if loan.attempt in record.status.fenced else "goes back to Slurm"
    elif gpu and gpu.whole:
        step = "waits for the agent to turn MIG on"
    else:
        step = "" if has_slices(loan, record) else "is idle"
    trouble = (gpu.problem or gpu.fixed) if gpu else "the agent does not report the GPU"
    return "; ".join(filter(None, (loan.ended and f"its job {loan.ended}", step, trouble)))


def holdings_of(pod_uid: str, record: GpuNode) -> tuple[str, ...]:
    """Says what the pod has on the node, and which loan it depends on."""
    held = Counter(_spell(allocation, record) for allocation in record.allocations_of(pod_uid))
    return tuple(what if count == 1 else f"{count} x {what}" for what, count in held.items())


def spell_end(end_time: int) -> str:
    return f"{datetime.fromtimestamp(end_time, UTC):%Y-%m-%d %H:%M} UTC" if end_time else ""


def _spell(allocation: Allocation, record: GpuNode) -> str:
    gpu = name_gpu(record, allocation.gpu)
    if allocation.is_whole:
        return f"all of {gpu}"
    for loan in record.spec.loans:
        if (loan.gpu, loan.job) == (allocation.gpu, allocation.job):
            until = f" until {spell_end(loan.end_time)}" if loan.end_time else ""
            return f"{allocation.profile} on {gpu}, which Slurm job {loan.job} has borrowed{until}"
    return f"{allocation.profile} on {gpu}"

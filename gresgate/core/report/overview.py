"""The cluster as `gresgate status` and the live page draw it."""

from typing import Literal

from msgspec.structs import replace

from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNode, Loan
from gresgate.core.mig.gpu_order import GpuMap, gpu_map
from gresgate.core.objects.demand import WHOLE
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolStatus
from gresgate.core.reasons import Reason
from gresgate.core.report.loans import gpu_of, note_on
from gresgate.core.scheduling.node_info import why_closed
from gresgate.core.slurm.loans import has_fence, why_lends_nothing

# gresgate does not follow other people's jobs, so a GPU that is left to Slurm may be busy or idle.
Use = Literal["Slices", "Pod", "Loan", "Slurm", "Free"]


class _Row(Record, frozen=True, omit_defaults=False):
    pass


class SliceRow(_Row, frozen=True):
    start: int
    size: int
    profile: str
    owner: str
    state: str


class GpuRow(_Row, frozen=True):
    index: int
    slots: int
    problem: str
    slices: list[SliceRow]  # a pod that has the GPU whole has the only one
    uuid: str = ""
    use: Use = "Slices"
    job: int | None = None  # the loan, or the pod's job, that holds it
    slurm_index: int | None = None
    fixed: str = ""  # why it cannot change its mode


class NodeRow(_Row, frozen=True):
    name: str
    pool: str
    problem: str
    gpus: list[GpuRow]
    lends: bool = False
    lending: str = ""  # the same in words, with the cause


class LoanRow(_Row, frozen=True):
    job: int
    node: str
    gpu: int | None
    state: str
    slices: int
    end_time: int | None
    note: str


class PodRow(_Row, frozen=True):
    pod: str
    asks: str
    created: float
    job: int | None
    node: str
    reason: str
    message: str


class PoolRow(_Row, frozen=True):
    name: str
    nodes: int
    gpus: int
    free_slices: int
    problem: str


class PoolClaimRow(_Row, frozen=True):
    name: str
    owner: str
    phase: str
    message: str


def node_row(record: GpuNode, node: Node | None) -> NodeRow:
    spec = record.spec
    order = gpu_map(record) if spec.whole_gpus and spec.in_slurm else GpuMap()
    problem = "its Node is gone" if node is None else why_closed(node, record) if spec.carve or spec.whole_gpus else ""
    problem = problem or order.doubt or ("it is cordoned" if node and node.cordoned else "")
    gpus = [_gpu_row(record, gpu, order) for gpu in record.status.gpus]
    if problem or not (spec.on_demand and spec.in_slurm):
        return NodeRow(record.key, spec.pool, problem, gpus)
    why_not, once_tried = (
        why_lends_nothing(record),
        "" if has_fence(record) else ", once its Epilog has been seen to run",
    )
    return NodeRow(record.key, spec.pool, problem, gpus, not why_not, why_not or f"it lends GPUs{once_tried}")


def loan_rows(record: GpuNode) -> list[LoanRow]:
    return [_loan_row(record, loan) for loan in sorted(record.spec.loans, key=lambda loan: loan.job)]


def pod_row(pod: Pod) -> PodRow:
    reason, message = pod.shown or (Reason.UNSCHEDULABLE if pod.unschedulable else "", pod.unschedulable)
    whole = [f"{count} x {kind}" for kind, count in (("GPU", pod.demand.gpus), ("TPU", pod.demand.tpus)) if count]
    asks = " + ".join(filter(None, (pod.demand.spell_slices() if pod.demand.slices else "", *whole)))
    return PodRow(str(pod.ref), asks, pod.created, pod.job, pod.node, reason, message)


def pool_row(pool: GpuPool) -> PoolRow:
    status = pool.status or GpuPoolStatus()
    return PoolRow(pool.key, status.nodes, status.gpus, status.free_slices, status.problem)


def pool_claim_row(claim: NodePoolClaim) -> PoolClaimRow:
    owner = claim.spec.owner
    subject = "/".join(filter(None, (claim.spec.namespace, owner.name if owner else "")))
    return PoolClaimRow(claim.key, subject, claim.status.phase, claim.status.message)


def _loan_row(record: GpuNode, loan: Loan) -> LoanRow:
    gpu, slices = gpu_of(record, loan.gpu), sum((a.gpu, a.job) == (loan.gpu, loan.job) for a in record.spec.allocations)
    index = gpu.index if gpu else None
    return LoanRow(loan.job, record.key, index, loan.state, slices, loan.end_time or None, note_on(loan, record))


def _gpu_row(record: GpuNode, gpu: Gpu, order: GpuMap) -> GpuRow:
    slots = next((model.slots for model in record.status.models if model.name == gpu.model), 0)
    rows = sorted(_slice_rows(record, gpu), key=lambda row: row.start)
    rows = [replace(row, size=slots) if row.profile == WHOLE else row for row in rows]
    holders: tuple[Loan | Allocation, ...] = (*record.spec.loans, *record.spec.allocations)
    job = next((holder.job for holder in holders if holder.gpu == gpu.uuid), None)
    slurm_index = order.uuids.index(gpu.uuid) if gpu.uuid in order.uuids else None
    use = _use(record, gpu, rows, job)
    return GpuRow(gpu.index, slots, gpu.problem, rows, gpu.uuid, use, job, slurm_index, gpu.fixed)


def _use(record: GpuNode, gpu: Gpu, rows: list[SliceRow], job: int | None) -> Use:
    if rows:
        return "Pod" if any(row.profile == WHOLE for row in rows) else "Slices"
    if job is not None:
        return "Loan" if gpu.whole else "Slices"
    if record.spec.in_slurm is not False and (gpu.whole or record.spec.whole_gpus):
        return "Slurm"
    return "Free" if gpu.whole else "Slices"


def _slice_rows(record: GpuNode, gpu: Gpu) -> list[SliceRow]:
    real = {piece.place: piece for piece in record.status.slices if piece.gpu == gpu.uuid}
    rows = []
    for allotted in (allocation for allocation in record.spec.allocations if allocation.gpu == gpu.uuid):
        piece = real.pop(allotted.place, None)
        state = "in use" if piece and piece.prepared else "carved" if piece and not piece.is_whole else "allotted"
        rows.append(SliceRow(allotted.start, allotted.size, allotted.profile, str(allotted.pod), state))
    for piece in real.values():
        rows.append(SliceRow(piece.start, piece.size, piece.profile, "", "leaving" if piece.pod_uid else "foreign"))
    return rows

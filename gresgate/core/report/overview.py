"""The cluster as `gresgate status` and the live page draw it."""

from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from gresgate.core.mig.geometry import Layout, layout_of
from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNode, Loan, Model, Place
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

# `Slurm` is a GPU that is left to Slurm, while Slurm has not said whether a job has it.
Use = Literal["Slices", "Pod", "Job", "Loan", "Slurm", "Free", "OutOfService"]

_UNUSED = {
    "Slices": "free",
    "Loan": "borrowed from Slurm",
    "Slurm": "left to Slurm",
    "Free": "free, whole",
    "OutOfService": "out of service",
}


class _Row(Record, frozen=True, omit_defaults=False):
    pass


class SliceRow(_Row, frozen=True):
    start: int
    size: int
    profile: str
    owner: str
    state: str
    user: str = ""  # in Slurm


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
    free_slots: tuple[int, ...] = ()  # those that some profile could still take
    note: str = ""  # why it is out of service, or takes nothing new
    reserved_for: str = ""
    user: str = ""  # of the Slurm job that has it
    holder: str = ""  # that job, in words

    @property
    def is_idle(self) -> bool:
        return self.use == "Free" or (self.use == "Slices" and not self.slices and self.job is None)

    @property
    def in_words(self) -> str:
        pods = (f"{piece.owner or piece.state} {piece.profile}" for piece in self.slices)
        return self.holder or ", ".join(pods) or _UNUSED[self.use]

    @property
    def summed_as(self) -> Use:
        return "Free" if self.is_idle else "Loan" if self.use == "Slices" and not self.slices else self.use


class NodeRow(_Row, frozen=True):
    name: str
    pool: str
    problem: str
    gpus: list[GpuRow]
    lends: bool = False
    lending: str = ""  # the same in words, with the cause
    runs_slurm_jobs: bool | None = None  # None while Slurm has not said
    drained_in_slurm: bool = False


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
    problem = (
        problem
        or ("it is leaving its pool" if spec.leaving else "")
        or order.doubt
        or ("it is cordoned" if node and node.cordoned else "")
    )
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
    spec, model = record.spec, next((m for m in record.status.models if m.name == gpu.model), Model(""))
    rows, slots = sorted(_slice_rows(record, gpu), key=lambda row: row.start), _slots_of(model)
    rows = [replace(row, size=slots) if row.profile == WHOLE else row for row in rows]
    holders: tuple[Loan | Allocation, ...] = (*spec.loans, *spec.allocations)
    job = next((holder.job for holder in holders if holder.gpu == gpu.uuid), None)
    slurm_index = order.uuids.index(gpu.uuid) if gpu.uuid in order.uuids else None
    use, note = _use(record, gpu, rows, job), _why_out_of_service(record, gpu)
    use = "OutOfService" if (note or gpu.problem) and not rows and job is None else use
    taken = (Place(gpu.uuid, row.profile, row.start, row.size) for row in rows)
    free = _free_slots(layout_of(model, taken)) if use == "Slices" and not note else ()
    reservation = spec.reservations_by_gpu().get(gpu.uuid)
    reserved_for = str(reservation.pod) if reservation else ""
    return GpuRow(
        gpu.index, slots, gpu.problem, rows, gpu.uuid, use, job, slurm_index, gpu.fixed, free, note, reserved_for
    )


@lru_cache(maxsize=64)
def _slots_of(model: Model) -> int:
    return model.slots


@lru_cache(maxsize=1024)
def _free_slots(layout: Layout) -> tuple[int, ...]:
    options = (option for profile in layout.model.profiles for option in layout.options(profile.name))
    return tuple(sorted({slot for o in options for slot in range(o.start, o.start + o.profile.size)}))


def _why_out_of_service(record: GpuNode, gpu: Gpu) -> str:
    if (cordon := record.spec.cordon_of(gpu.uuid)) is None:
        return gpu.fatal
    in_slurm = f"Slurm job {cordon.job} holds it" if cordon.job else cordon.note and f"in Slurm, {cordon.note}"
    return "; ".join(filter(None, (f"cordoned: {cordon.why}" if cordon.why else "cordoned", in_slurm)))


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

"""The cluster as `gresgate status` and the live page draw it."""

from gresgate.core.mig.gpu_node import Gpu, GpuNode
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolStatus
from gresgate.core.reasons import Reason
from gresgate.core.scheduling.node_info import why_closed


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
    slices: list[SliceRow]


class NodeRow(_Row, frozen=True):
    name: str
    pool: str
    problem: str
    gpus: list[GpuRow]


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
    problem = "its Node is gone" if node is None else why_closed(node, record) if record.spec.carve else ""
    problem = problem or ("it is cordoned" if node and node.cordoned else "")
    return NodeRow(record.key, record.spec.pool, problem, [_gpu_row(record, gpu) for gpu in record.status.gpus])


def pod_row(pod: Pod) -> PodRow:
    reason, message = pod.shown or (Reason.UNSCHEDULABLE if pod.unschedulable else "", pod.unschedulable)
    whole = [f"{count} x {kind}" for kind, count in (("GPU", pod.demand.gpus), ("TPU", pod.demand.tpus)) if count]
    asks = " + ".join(filter(None, (pod.demand.spell_slices(), *whole)))
    return PodRow(str(pod.ref), asks, pod.created, pod.job, pod.node, reason, message)


def pool_row(pool: GpuPool) -> PoolRow:
    status = pool.status or GpuPoolStatus()
    return PoolRow(pool.key, status.nodes, status.gpus, status.free_slices, status.problem)


def pool_claim_row(claim: NodePoolClaim) -> PoolClaimRow:
    owner = claim.spec.owner
    subject = "/".join(filter(None, (claim.spec.namespace, owner.name if owner else "")))
    return PoolClaimRow(claim.key, subject, claim.status.phase, claim.status.message)


def _gpu_row(record: GpuNode, gpu: Gpu) -> GpuRow:
    real = {piece.place: piece for piece in record.status.slices if piece.gpu == gpu.uuid}
    rows = []
    for allotted in (allocation for allocation in record.spec.allocations if allocation.gpu == gpu.uuid):
        piece = real.pop(allotted.place, None)
        state = "in use" if piece and piece.prepared else "carved" if piece else "allotted"
        rows.append(SliceRow(allotted.start, allotted.size, allotted.profile, str(allotted.pod), state))
    for piece in real.values():
        rows.append(SliceRow(piece.start, piece.size, piece.profile, "", "leaving" if piece.pod_uid else "foreign"))
    slots = next((model.slots for model in record.status.models if model.name == gpu.model), 0)
    return GpuRow(gpu.index, slots, gpu.problem, sorted(rows, key=lambda row: row.start))

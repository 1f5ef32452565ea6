"""Says who has each GPU of a node: an sbatch job, a pod, slices, a loan or nobody, or why it is out of service."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.demand import WHOLE
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.report.overview import GpuRow, NodeRow, SliceRow, node_row
from gresgate.core.report.slurm_state import OnSlurmNode, Rights
from gresgate.core.slurm.jobless import is_slurms

HIDDEN = "hidden"
_OUT_IN_SLURM = ("DOWN", "DRAIN", "FAIL", "MAINTENANCE", "RESERVED", "NOT_RESPONDING")


class Sightings(NamedTuple):
    """All that is known of one node."""

    name: str
    node: Node | None
    record: GpuNode | None
    pods: Sequence[Pod]  # those that use its GPUs
    slurm: OnSlurmNode | None


def full_row(seen: Sightings, rights: Rights) -> NodeRow:
    record, slurm = seen.record, seen.slurm
    row = node_row(record, seen.node) if record else NodeRow(seen.name, "", _why_no_pods(seen.node), [])
    gpus = [_with_users(gpu, seen.pods) for gpu in row.gpus] if row.gpus else list(_counted(seen))
    gpus = [_with_slurms_job(gpu, slurm, rights) for gpu in gpus] if slurm else gpus
    problem = "; ".join(filter(None, (row.problem, _why_out_in_slurm(slurm) if slurm else "")))
    if problem:
        gpus = [replace(gpu, use="OutOfService", note=gpu.note or problem) if gpu.is_idle else gpu for gpu in gpus]
    is_busy = slurm.node.busy if slurm else None if is_slurms(seen.node) else False
    gpus = [_masked(gpu, rights) for gpu in gpus]
    return replace(
        row, problem=problem, gpus=gpus, runs_slurm_jobs=is_busy, drained_in_slurm=bool(slurm and slurm.node.drained)
    )


def _why_no_pods(node: Node | None) -> str:
    return "" if node is None else "it is cordoned" if node.cordoned else "" if node.ready else "it is not Ready"


def _why_out_in_slurm(slurm: OnSlurmNode) -> str:
    states = "+".join(state for state in _OUT_IN_SLURM if state in slurm.node.states)
    return states and f"it is {states} in Slurm" + (f" ({slurm.node.reason})" if slurm.node.reason else "")


def _user_of(pod: Pod) -> str:
    return pod.ticket.user if pod.ticket else ""


def _with_users(gpu: GpuRow, pods: Sequence[Pod]) -> GpuRow:
    users = {str(pod.ref): _user_of(pod) for pod in pods if pod.ticket}
    return replace(gpu, slices=[replace(row, user=users.get(row.owner, "")) for row in gpu.slices]) if users else gpu


def _counted(seen: Sightings) -> Iterator[GpuRow]:
    """Draws the GPUs of a node that no agent reports on. A device plugin does not say which one a pod has."""
    node, slurm = seen.node, seen.slurm
    in_slurm = sum(gres.units for gres in slurm.node.gres if gres.name == "gpu") if slurm else 0
    count = in_slurm or (node.whole_gpus + sum(node.advertised_slices.values()) if node else 0)
    holders = slurm.holders if slurm else {}
    owners: dict[int, Pod] = {}
    for pod in seen.pods:
        granted = [index for index, job in holders.items() if job.id == pod.job_in_use]
        others = [index for index in range(count) if index not in holders and index not in owners]
        asked = pod.demand.gpus + len(pod.demand.slices) + len(pod.demand.claimed)
        owners |= dict.fromkeys((granted + others)[:asked], pod)
    for index in range(count):
        row = GpuRow(index, 0, "", [], use="Slurm" if slurm or is_slurms(node) else "Free")
        row = replace(row, slurm_index=index if slurm else None)
        if owner := owners.get(index):
            whole = SliceRow(0, 0, WHOLE, str(owner.ref), "in use", _user_of(owner))
            row = replace(row, use="Pod", slices=[whole], job=owner.job_in_use)
        yield row


def _with_slurms_job(gpu: GpuRow, slurm: OnSlurmNode, rights: Rights) -> GpuRow:
    if gpu.slurm_index is None or gpu.use not in ("Slurm", "OutOfService"):
        return gpu
    job = slurm.holders.get(gpu.slurm_index)
    if job is None or (job.tag and job.tag.is_cordon):
        return replace(gpu, use="Free") if gpu.use == "Slurm" and slurm.is_complete and job is None else gpu
    if job.tag and job.tag.is_loan:
        return replace(gpu, use="Loan", job=job.id)
    is_shown = rights.shows_namespace(job.tag.owner.namespace) if job.tag else rights.shows_job(job)
    if not is_shown:
        return replace(gpu, use="Job", holder="a Slurm job")
    return replace(gpu, use="Job", job=job.id, user=job.user, holder=f"job {job.label} of {job.user}: {job.name}")


def _masked(gpu: GpuRow, rights: Rights) -> GpuRow:
    if rights.namespaces is None:
        return gpu

    def hides(owner: str) -> bool:
        return bool(owner) and not rights.shows_namespace(owner.partition("/")[0])

    slices = [replace(row, owner=HIDDEN, user="") if hides(row.owner) else row for row in gpu.slices]
    job = None if gpu.use == "Pod" and slices != gpu.slices else gpu.job
    return replace(gpu, slices=slices, job=job, reserved_for=HIDDEN if hides(gpu.reserved_for) else gpu.reserved_for)

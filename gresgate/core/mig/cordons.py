"""Decides which GPUs are out of service. A cordoned GPU takes nothing new, and keeps what it has."""

from gresgate.core.errors import Invalid
from gresgate.core.mig.gpu_node import Cordon, Gpu, GpuNode, GpuState
from gresgate.core.mig.gpu_order import gpu_map


def find_gpu(record: GpuNode, named: str) -> Gpu:
    """Finds a GPU by its UUID, or by its index as nvidia-smi and `gresgate status` show it."""
    for gpu in record.status.gpus:
        if gpu.uuid and named in (gpu.uuid, str(gpu.index)):
            return gpu
    known = ", ".join(str(gpu.index) for gpu in record.status.gpus if gpu.uuid) or "none"
    raise Invalid(f"node {record.key} has no GPU {named!r}; its agent reports {known}")


def cordon_for(record: GpuNode, gpu: Gpu, why: str, by_fault: bool = False) -> Cordon:
    return Cordon(gpu.uuid, gpu.index, why, by_fault, slurm_index_of(record, gpu.uuid))


def slurm_index_of(record: GpuNode, uuid: str) -> int | None:
    uuids = gpu_map(record).uuids
    return uuids.index(uuid) if uuid in uuids else None


def with_faults(record: GpuNode, last_sound: GpuNode) -> tuple[Cordon, ...]:
    """Returns the cordons with one for each faulty GPU, and without those for a fault that is over."""
    gpus = record.status.gpus
    cordons = {cordon.gpu: cordon for cordon in record.spec.cordons if not _is_mended(cordon, gpus)}
    for gpu in gpus:
        known = gpu if gpu.uuid else next((g for g in last_sound.status.gpus if g.index == gpu.index), gpu)
        if gpu.why_faulty and known.uuid:
            cordons.setdefault(known.uuid, cordon_for(last_sound, known, gpu.why_faulty, by_fault=True))
    return tuple(cordons.values())


def _is_mended(cordon: Cordon, gpus: tuple[Gpu, ...]) -> bool:
    """Says whether the faulty GPU works again, or another one works in its place."""
    now = [gpu for gpu in gpus if gpu.uuid == cordon.gpu] or [gpu for gpu in gpus if gpu.index == cordon.index]
    return cordon.by_fault and any(gpu.state is GpuState.READY and not gpu.why_faulty for gpu in now)

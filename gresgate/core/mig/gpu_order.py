"""Says which GPU Slurm means by an index. A wrong guess would give one GPU to two jobs, so there is no guess."""

from operator import attrgetter
from typing import NamedTuple

from gresgate.core.mig.gpu_node import GpuNode


class GpuMap(NamedTuple):
    uuids: tuple[str, ...] = ()  # by Slurm's index
    doubt: str = ""  # why there are none, and the fix

    def uuids_of(self, indices: tuple[int, ...]) -> tuple[str, ...]:
        """Returns the GPUs with these indices, or none unless all of them are known."""
        return tuple(self.uuids[i] for i in indices) if all(0 <= i < len(self.uuids) for i in indices) else ()


def gpu_map(record: GpuNode) -> GpuMap:
    slurm, gpus = record.spec.slurm, record.status.gpus
    if slurm is None:
        return GpuMap(doubt="Slurm has not yet said how many GPUs it has")
    if slurm.count != len(gpus):
        return GpuMap(doubt=f"Slurm counts {slurm.count} GPUs on it, and it has {len(gpus)}; list each in gres.conf")
    if silent := next((gpu for gpu in gpus if not (gpu.uuid and gpu.bus_id) or gpu.minor is None), None):
        return GpuMap(doubt=f"GPU {silent.index} does not say where it is, so Slurm's indices are not certain")
    by_bus, by_file = (tuple(gpu.uuid for gpu in sorted(gpus, key=attrgetter(key))) for key in ("bus_id", "minor"))
    fix = f"set gpuOrder in GpuPool {record.spec.pool} to the one that gres.conf follows"
    if slurm.order is None and by_bus != by_file:
        return GpuMap(doubt=f"its GPUs have one order on the PCI bus and another by device file; {fix}")
    if slurm.order is None and slurm.is_mixed:
        return GpuMap(doubt=f"Slurm numbers its GPUs type by type; if that is also their PCI or file order, {fix}")
    return GpuMap(by_file if slurm.order == "DeviceFile" else by_bus)

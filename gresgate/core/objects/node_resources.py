"""What a Slurm job holds on each of its nodes. Each node takes one pod."""

from typing import Literal

from gresgate.core.objects.gres import Gres
from gresgate.core.objects.records import Record

Isolation = Literal["User", "MCS", "Node", "None"]


class NodeResources(Record, frozen=True):
    cpus: int = 1
    mebibytes: int = 0
    gres: tuple[Gres, ...] = ()
    isolation: Isolation = "None"

    @property
    def has_untyped_gpus(self) -> bool:
        return any(item.name == "gpu" and not item.type for item in self.gres)

    def covers(self, needed: "NodeResources") -> bool:
        held = {(item.name, item.type): item.units for item in self.gres}
        return (
            self.cpus >= needed.cpus
            and self.mebibytes >= needed.mebibytes
            and all(held.get((item.name, item.type), 0) >= item.units for item in needed.gres)
            and (needed.isolation == "None" or self.isolation in (needed.isolation, "Node"))
        )

"""What doctor has read of Slurm, and where a trial job may go."""

import asyncio
import re
import shutil
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gresgate.config import SlurmSettings
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.slurm.nodes import NodeMap
from gresgate.slurm.inspection import Partition
from gresgate.slurm.trial import Accepted, Rejected, Request

MANUAL = "docs/slurm-setup.md"

TryJob = Callable[[Request], Awaitable[Accepted | Rejected]]


@dataclass(frozen=True)
class Setup:
    settings: SlurmSettings
    nodes: NodeMap
    partitions: Mapping[str, Partition]
    configuration: Mapping[str, str]  # empty if it could not be read
    records: Mapping[str, GpuNode]  # by name in Slurm

    @property
    def shared(self) -> dict[str, GpuNode]:
        """The nodes whose whole GPUs the agent hands out."""
        return {name: record for name, record in self.records.items() if record.spec.whole_gpus}

    @property
    def shared_with_slurmd(self) -> dict[str, GpuNode]:
        return {name: record for name, record in self.shared.items() if not self.nodes.slurm_nodes[name].external}

    @property
    def lending(self) -> set[str]:
        return {name for name, record in self.shared_with_slurmd.items() if record.spec.on_demand}

    def nodes_with(self, gres: str, partition: str = "") -> set[str]:
        """Returns the nodes with this GRES that Kubernetes has too. With no partition, it looks in all."""
        found = {name for name in self.nodes.nodes if not gres or self.units(name, gres)}
        return found & self.partitions[partition].nodes if partition else found

    def units(self, node: str, gres: str) -> int:
        return sum(item.units for item in self.nodes.slurm_nodes[node].gres if item.name == gres)

    def gpu_types(self, node: str) -> list[str]:
        return [item.type for item in self.nodes.slurm_nodes[node].gres if item.name == "gpu"]

    def as_placeholder(self, request: Request, nodes: set[str]) -> Request:
        """Keeps the job to `nodes`. It is a batch job, unless none of them runs slurmd."""
        with_slurmd = {name for name in nodes if not self.nodes.slurm_nodes[name].external}
        excluded = frozenset(self.nodes.slurm_nodes.keys() - (with_slurmd or nodes))
        return replace(request, excluded=excluded, external=not with_slurmd)


async def configuration_from_scontrol(seconds: float) -> dict[str, str]:
    if (scontrol := shutil.which("scontrol")) is None:
        return {}
    process = await asyncio.create_subprocess_exec(scontrol, "show", "config", stdout=PIPE, stderr=DEVNULL)
    try:
        output, _ = await asyncio.wait_for(process.communicate(), seconds)
    except TimeoutError:
        process.kill()
        await process.wait()
        return {}
    # A key that may be given more than once is printed with an index, as in `Prolog[0]`.
    return dict(re.findall(r"^(\w+)(?:\[\d+\])? *= (.*)$", output.decode(errors="replace"), re.MULTILINE))

"""The GpuPool resource, and which pool a node belongs to. Its CRD is generated from here."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from gresgate.core.mig.gpu_node import GpuOrder, Model
from gresgate.core.objects.demand import Demand
from gresgate.core.objects.node import Node
from gresgate.core.objects.records import Record, Resource
from gresgate.core.objects.selectors import LabelSelector
from gresgate.core.pools.provision import MachineSize, Provision


class GpuPoolSpec(Record, frozen=True):
    """Which nodes the pool adopts or creates.

    With `mig: Dynamic`, gresgate turns MIG on for the GPUs of the pool's nodes and carves them. With
    `mig: OnDemand`, a GPU is whole until a slice pod needs it. With that or `wholeGpus: Agent`, gresgate's agent hands
    out whole GPUs in place of a device plugin. `gpuOrder` says how Slurm numbers a node's GPUs.

    The other keys concern pods outside Slurm. With `preemption: LowerPriority`, a slice pod that finds no room evicts
    pods of lower priority. `maxGpusByNamespace` caps what a namespace holds in the pool, in GPUs, and its key `*`
    stands for every other namespace. `timeLimitSeconds` limits how long a pod holds a slice or a GPU.
    """

    node_selector: LabelSelector | None = None
    mig: Literal["Dynamic", "OnDemand", "None"] = "None"
    provision: Provision | None = None
    whole_gpus: Literal["DevicePlugin", "Agent"] = "DevicePlugin"
    gpu_order: GpuOrder | None = None
    preemption: Literal["Never", "LowerPriority"] = "Never"
    max_gpus_by_namespace: dict[str, Annotated[float, Meta(ge=0)]] = {}
    time_limit_seconds: Annotated[int, Meta(ge=1)] | None = None

    @property
    def agent_has_whole_gpus(self) -> bool:
        return self.mig == "OnDemand" or (self.whole_gpus == "Agent" and self.mig == "None")


class GpuPoolStatus(Record, frozen=True, omit_defaults=False):
    """The totals of the pool's nodes.

    `free` says how many slices of each profile could be carved now, and `freeSlices` is the largest of those.
    """

    nodes: int = 0
    gpus: int = 0
    free_slices: int = 0
    free: dict[str, int] = {}
    problem: str = ""
    machines: dict[str, Model] = {}  # the geometry that provisioned nodes have reported
    sizes: dict[str, MachineSize] | UnsetType = UNSET  # the CPU and memory that they had left for pods


class GpuPool(Resource, frozen=True):
    """A set of GPU or TPU nodes that gresgate looks after."""

    spec: GpuPoolSpec = GpuPoolSpec()
    status: GpuPoolStatus | None = None

    def selects(self, node: Node) -> bool:
        return self.spec.node_selector is not None and self.spec.node_selector.selects(node.labels)

    def cap_for(self, namespace: str) -> float | None:
        caps = self.spec.max_gpus_by_namespace
        return caps.get(namespace, caps.get("*"))

    def provision_for(self, namespace: str, demand: Demand) -> Provision | None:
        """Returns what the pool may create for such a pod, if anything.

        A carved pool serves slices, and any other serves whole GPUs or TPUs.
        """
        provision = self.spec.provision
        if provision is None or namespace not in provision.namespaces or self.spec.agent_has_whole_gpus:
            return None
        if bool(demand.slices) != (self.spec.mig == "Dynamic"):
            return None
        has_such = any(bool(machine.gpus) != bool(demand.tpus) for machine in provision.machines)
        return provision if has_such else None


def oldest_first(pools: Iterable[GpuPool]) -> list[GpuPool]:
    return sorted(pools, key=lambda pool: (str(pool.metadata.creation_timestamp), pool.key))


def pools_of(node: Node, pools: Iterable[GpuPool], made_by: str = "") -> list[GpuPool]:
    """Returns the GpuPools that select the node. The first has it.

    That is the pool that made it, or else the oldest, so that a new pool takes no nodes away.
    """
    matching = oldest_first(pool for pool in pools if pool.key == made_by or pool.selects(node))
    return sorted(matching, key=lambda pool: pool.key != made_by)

"""What an admin allows gresgate to create: `spec.provision` of a GpuPool."""

from typing import Annotated, Literal

from msgspec import Meta

from gresgate.core.objects.records import Record

ProviderName = Literal["GKE", "ClusterAPI", "None"]
Count = Annotated[int, Meta(ge=0)]


class NodeTaint(Record, frozen=True, order=True):
    key: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    value: str = ""


class MachineSize(Record, frozen=True):
    """What a node has for pods, once its DaemonSets run. Memory is in bytes, and what is unset is unknown."""

    millicpus: int | None = None
    memory: int | None = None


class Network(Record, frozen=True):
    """A further network interface of each node. `podRange` names a secondary range of the subnetwork, for pods."""

    network: str
    subnetwork: str
    pod_range: str = ""


class Machine(Record, frozen=True):
    """One kind of node. Without `gpus` it is a TPU host, whose type follows from the accelerator. `cpus` and
    `memoryGi` keep it from being bought for a larger pod, until one of its nodes has reported its size."""

    type: str = ""
    accelerator: str = ""
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    topologies: tuple[str, ...] = ()  # none means any
    spot: Literal["Never", "Allowed", "Always"] = "Never"
    reservations: tuple[str, ...] = ()  # NAME, or PROJECT/NAME for a shared one
    zone: str = ""
    placement_policy: str = ""
    labels: dict[str, str] = {}
    cpus: Count = 0
    memory_gi: Count = 0
    max_pods: Count = 0  # 0 leaves it to the cloud
    gvnic: bool = False
    networks: tuple[Network, ...] = ()

    @property
    def size(self) -> MachineSize:
        return MachineSize(self.cpus * 1000 or None, self.memory_gi * 2**30 or None)


class Provision(Record, frozen=True):
    """Creates cloud pools for the gated pods of these namespaces. Machines are tried in order. With provider None,
    the pods are released for the cluster's own autoscaler."""

    provider: ProviderName
    namespaces: Annotated[tuple[str, ...], Meta(min_length=1)]
    machines: Annotated[tuple[Machine, ...], Meta(min_length=1)]
    max_nodes: Count
    max_nodes_per_namespace: Count | None = None
    labels: dict[str, str] = {}
    taints: tuple[NodeTaint, ...] = ()
    secure_boot: bool = True
    paused: bool = False

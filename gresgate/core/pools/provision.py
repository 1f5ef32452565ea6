"""What an admin allows gresgate to create: `spec.provision` of a GpuPool."""

from typing import Annotated, Literal

from msgspec import Meta

from gresgate.core.records import Record

ProviderName = Literal["GKE", "ClusterAPI", "None"]
Count = Annotated[int, Meta(ge=0)]


class NodeTaint(Record, frozen=True, order=True):
    key: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    value: str = ""


class Machine(Record, frozen=True):
    """One kind of node. Without `gpus` it is a TPU host, whose type follows from the accelerator."""

    type: str = ""
    accelerator: str = ""
    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    topologies: tuple[str, ...] = ()  # none means any
    spot: Literal["Never", "Allowed", "Always"] = "Never"
    reservations: tuple[str, ...] = ()  # NAME, or PROJECT/NAME for a shared one
    zone: str = ""
    placement_policy: str = ""
    labels: dict[str, str] = {}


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

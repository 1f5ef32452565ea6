"""A node, cut down to what decisions need."""

from typing import Self

from gresgate.core import names
from gresgate.core.objects.quantities import Quantity, amount
from gresgate.core.objects.records import Condition, Metadata, Record


class Taint(Record, frozen=True):
    key: str
    effect: str
    value: str = ""

    @property
    def passing(self) -> bool:
        """Whether Kubernetes sets it for a state that may soon be over, such as a cordon or NotReady."""
        return self.key.startswith("node.kubernetes.io/")


class _Spec(Record, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _NodeInfo(Record, frozen=True, rename={"boot_id": "bootID", "runtime": "containerRuntimeVersion"}):
    boot_id: str = ""
    runtime: str = ""


class _Address(Record, frozen=True):
    type: str
    address: str


class _Status(Record, frozen=True):
    addresses: tuple[_Address, ...] = ()
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[Condition, ...] = ()
    node_info: _NodeInfo = _NodeInfo()


class NodeManifest(Record, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


# The scheduler treats a cordon as this taint, whether or not a controller has set it yet.
_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class Node(Record, frozen=True):
    name: str
    version: int = 0
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    ready: bool = True
    cordoned: bool = False
    boot_id: str = ""
    runtime: str = ""
    address: str = ""
    allocatable: dict[str, int] = {}
    protected: bool = False
    cordoned_by_us: bool = False
    millicpus: int | None = None  # `allocatable` has whole CPUs, as Slurm counts them

    @classmethod
    def of(cls, manifest: NodeManifest) -> Self:
        spec, status = manifest.spec, manifest.status
        return cls(
            name=manifest.metadata.name,
            version=manifest.metadata.version,
            labels=manifest.metadata.labels,
            taints=(*spec.taints, _CORDON) if spec.unschedulable else spec.taints,
            ready=any(c.type == "Ready" and c.status == "True" for c in status.conditions),
            cordoned=spec.unschedulable,
            boot_id=status.node_info.boot_id,
            runtime=status.node_info.runtime,
            address=next((a.address for a in status.addresses if a.type == "InternalIP"), ""),
            allocatable={name: int(amount(n)) for name, n in status.allocatable.items() if _is_counted(name)},
            protected=manifest.metadata.annotations.get(names.PROTECT) == "true",
            cordoned_by_us=names.CORDONED in manifest.metadata.annotations,
            millicpus=int(amount(status.allocatable["cpu"]) * 1000) if "cpu" in status.allocatable else None,
        )

    @property
    def key(self) -> str:
        return self.name

    @property
    def whole_gpus(self) -> int:
        return sum(self.allocatable.get(name, 0) for name in names.WHOLE_GPUS)

    @property
    def tpus(self) -> int:
        return self.allocatable.get(names.TPU, 0)

    @property
    def provisioned(self) -> str:
        """The name of its cloud pool, if that is a name that gresgate gives."""
        pools = (self.labels.get(label, "") for label in names.POOL_LABELS.values())
        return next((pool for pool in pools if pool.startswith(names.POOL_PREFIX)), "")

    @property
    def advertised_slices(self) -> dict[str, int]:
        """The MIG resources that a device plugin advertises, or has left behind at zero."""
        return {name: n for name, n in self.allocatable.items() if name.startswith(names.MIG_PREFIX)}


def _is_counted(resource: str) -> bool:
    return resource in ("cpu", "memory", "pods", names.TPU, *names.WHOLE_GPUS) or resource.startswith(names.MIG_PREFIX)

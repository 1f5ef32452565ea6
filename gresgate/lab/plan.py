"""What a lab consists of, and where its parts are. Stored in its folder, so that any later command finds them."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gresgate.core import names
from gresgate.core.errors import Invalid

NAMESPACE = names.NAMESPACE
KILL_WAIT_SECONDS = 5
# Accounts that every Linux has. slurmrestd may not be SlurmUser, and a tenant should have no privilege.
SLURM_USER, REST_USER, TENANT_USER = "daemon", "nobody", "bin"
SHARED_USER, LOAN_USER = "sys", "lp"  # of tenant `shared`, and of the loans
PEOPLE_NAMESPACE, PEOPLE_QOS = "people", "people"  # of the tenant with `users`, in a lab with accounting
POOL_LABEL = "lab.gresgate.io/mig"
REAL_NODE = "hpc-mig-0"  # of a site that has no shared node
IDLE_SECONDS = 5  # after which a loan is given back
SERVICE_RANGE, API_SERVICE_ADDRESS = "10.96.0.0/24", "10.96.0.1"
STATIC_PROFILE, STATIC_SLICES = "1g.10gb", 2


class PlannedNode(Struct, frozen=True):
    name: str
    gpus: Literal["carved", "whole", "static", "shared"]
    in_slurm: bool
    labels: dict[str, str] = {}
    taints: list[dict[str, str]] = []
    resource: str = "nvidia.com/gpu"
    count: int | None = None  # of its devices, if not the lab's usual

    @property
    def has_agent(self) -> bool:
        return self.gpus in ("carved", "shared")


class Shape(Struct, frozen=True):
    mig_nodes: int = 1
    slurm_nodes: int = 1
    slurm_mig_nodes: int = 0
    slurm_static_nodes: int = 0
    gpus: int = 1
    gpu_model: str = "h100-80gb"
    slurm: Literal["real", "sim", "none"] = "sim"
    slurm_suite: str = "trixie"
    slurm_external: bool = False
    accounting: bool = False
    backfill_seconds: int = 1  # so that a pending job soon has an estimated start
    replicas: int = 1
    values: dict[str, Any] = {}  # for the chart, over the lab's own
    cloud: bool = False
    feature_gates: str = ""
    least_node_grace_seconds: int = 50  # Kubernetes' default
    site: bool = False
    shared_nodes: int = 0
    fence_seconds: int = 300  # how long the Epilog waits before it fails

    @property
    def node_grace_seconds(self) -> int:
        """How long a node may be silent. It grows with the lab, so that all heartbeats together stay cheap."""
        return max(self.least_node_grace_seconds, len(self.nodes))

    @property
    def namespaces(self) -> tuple[str, ...]:
        optional = {"tpu": self.cloud, "shared": self.shared_nodes, PEOPLE_NAMESPACE: self.accounting}
        return ("mig", "hpc", *(name for name, is_there in optional.items() if is_there))

    @property
    def real_node(self) -> str:
        """The node that has the real kubelet, if this is a site."""
        return "shared-0" if self.shared_nodes else REAL_NODE

    @property
    def nodes(self) -> list[PlannedNode]:
        pool = {POOL_LABEL: "dynamic"}
        return [
            *(PlannedNode(f"mig-{n}", "carved", False, pool) for n in range(self.mig_nodes)),
            *(PlannedNode(f"hpc-{n}", "whole", True) for n in range(self.slurm_nodes)),
            *(PlannedNode(f"hpc-mig-{n}", "carved", True, pool) for n in range(self.slurm_mig_nodes)),
            *(PlannedNode(f"hpc-static-{n}", "static", True) for n in range(self.slurm_static_nodes)),
            *(PlannedNode(f"shared-{n}", "shared", True, {POOL_LABEL: "shared"}) for n in range(self.shared_nodes)),
        ]

    @property
    def slurm_members(self) -> list[PlannedNode]:
        return [node for node in self.nodes if node.in_slurm]

    def node(self, name: str) -> PlannedNode:
        return next(node for node in self.nodes if node.name == name)


class Plan(Struct, frozen=True):
    shape: Shape
    folder: str
    runtime_folder: str  # short enough for sockets, and open to Slurm's users
    ports: dict[str, int]

    @property
    def home(self) -> Path:
        return Path(self.folder)

    @property
    def runtime(self) -> Path:
        return Path(self.runtime_folder)

    @property
    def kubeconfig(self) -> Path:
        return self.home / "kubeconfig"

    def kubeconfig_of(self, person: str) -> Path:
        return self.home / f"{person}.kubeconfig"

    @property
    def control_socket(self) -> Path:
        return self.runtime / "private/control.sock"

    @property
    def tunnel_socket(self) -> Path:
        """The socket through which the API server reaches a site's pods."""
        return self.runtime / "private/tunnel.sock"

    @property
    def real_node_root(self) -> Path:
        return self.root_of(self.shape.real_node)

    @property
    def workplace(self) -> Path:
        """Where a site's values.yaml and deploy/chart are, as the manual's commands expect."""
        return self.home / "site"

    @property
    def slurm_url(self) -> str:
        return f"http://127.0.0.1:{self.ports['slurmrestd']}"

    @property
    def slurm_key(self) -> Path:
        return self.home / "slurm.key"

    @property
    def slurm_token(self) -> Path:
        return self.home / "slurm.token"

    def root_of(self, node: str) -> Path:
        """Returns the folder that stands for the node's root directory."""
        return self.runtime / "private" / node

    def save(self) -> None:
        (self.home / "lab.json").write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, home: Path) -> "Plan":
        try:
            return msgspec.json.decode((home / "lab.json").read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            raise Invalid(f"no lab is up in {home}; start one with `gresgate lab up --dir DIR`") from None

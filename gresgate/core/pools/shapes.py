"""Everything that a cloud needs to know to create a pool, and the hash by which a change is noticed."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import msgspec

from gresgate.core.objects.records import Record
from gresgate.core.pools.provision import Network, NodeTaint

Devices = Literal["TPU", "GPU", "MIG"]

# Any change to the hash of an existing pool needs a new version. Pools that bear another version are never replaced.
HASH_VERSION = "1"


class PoolShape(Record, frozen=True):
    """The nodes of one cloud pool.

    A pool of TPUs or whole GPUs is atomic, and one workload's. A pool for MIG is one node that pods share.
    """

    devices: Devices
    machine_type: str
    accelerator: str = ""
    per_node: int = 1
    nodes: int = 1
    topology: str = ""
    multi_host: bool = False
    spot: bool = False
    reservation: str = ""
    zone: str = ""
    labels: dict[str, str] = {}
    taints: tuple[NodeTaint, ...] = ()
    placement_policy: str = ""
    secure_boot: bool = True
    max_pods: int = 0
    gvnic: bool = False
    networks: tuple[Network, ...] = ()
    latest_driver: bool = False
    metadata_server: bool = False  # GKE's, for Workload Identity; otherwise it is as the cluster has it

    @property
    def hash(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode(self._hashed(), order="sorted")).hexdigest()
        return f"{HASH_VERSION}-{digest[:20]}"

    @property
    def machine(self) -> str:
        return "/".join(filter(None, (self.machine_type, self.accelerator)))

    def differences(self, wanted: "PoolShape") -> str:
        old, new = self._hashed(), wanted._hashed()
        pairs = {name: (old.get(name), new.get(name)) for name in old | new}
        return ", ".join(f"{name} {_spell(a)} -> {_spell(b)}" for name, (a, b) in pairs.items() if a != b)

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.topology, "spot" if self.spot else "", self.zone)))
        return f"{self.nodes} x {self.machine_type}" + (f" ({details})" if details else "")

    def _hashed(self) -> dict[str, object]:
        # These count only when they are set, so that pools that were made without them keep their hash.
        optional = {
            "maxPods": self.max_pods,
            "gvnic": self.gvnic,
            "networks": self.networks,
            "latestDriver": self.latest_driver,
            "metadataServer": self.metadata_server,
        }
        return {
            "devices": self.devices,
            "machineType": self.machine_type,
            "accelerator": self.accelerator,
            "perNode": self.per_node,
            "nodes": self.nodes,
            "topology": self.topology,
            "spot": self.spot,
            "reservation": self.reservation,
            "zone": self.zone,
            "labels": self.labels,
            "taints": [f"{taint.key}={taint.value}:{taint.effect}" for taint in sorted(self.taints)],
            **{name: value for name, value in optional.items() if value},
        }


def has_drifted(stored_hash: str, wanted: Iterable[PoolShape]) -> bool:
    """Says whether the pool differs from what is wanted.

    Any of the wanted shapes will do, so a pool that fell back to a later choice stays.
    """
    hashes = {shape.hash for shape in wanted}
    return bool(hashes) and stored_hash.startswith(f"{HASH_VERSION}-") and stored_hash not in hashes


def _spell(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()

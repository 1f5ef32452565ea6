"""Turns a pool's shape into GKE's request for a node pool."""

from collections.abc import Sequence
from typing import Any

from gresgate.config import GkeSettings
from gresgate.core.pools.cloud import PoolTags
from gresgate.core.pools.provision import Network
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.pools.tpus import is_placed_by_policy
from gresgate.providers.api import as_labels, node_labels

_SCOPES = "https://www.googleapis.com/auth/"
_EFFECTS = {"NoSchedule": "NO_SCHEDULE", "PreferNoSchedule": "PREFER_NO_SCHEDULE", "NoExecute": "NO_EXECUTE"}


def node_pool(name: str, shape: PoolShape, tags: PoolTags, settings: GkeSettings) -> dict[str, Any]:
    pool: dict[str, Any] = {
        "name": name,
        "initial_node_count": shape.nodes,
        "locations": [shape.zone or settings.zone],  # unset, it would have that many nodes in every zone
        "management": {"auto_repair": True, "auto_upgrade": True},  # which a release channel demands
        "config": _node_config(shape, tags, settings),
    }
    if shape.max_pods:
        pool["max_pods_constraint"] = {"max_pods_per_node": shape.max_pods}
    if shape.networks:
        pool["network_config"] = _network_config(shape.networks)
    has_topology = shape.multi_host and not is_placed_by_policy(shape.accelerator)
    topology = {"tpu_topology": shape.topology} if has_topology else {}
    if shape.placement_policy:
        pool["placement_policy"] = {"policy_name": shape.placement_policy, **topology}
    elif topology:
        pool["placement_policy"] = {"type_": "COMPACT", **topology}
    return pool


def _network_config(networks: Sequence[Network]) -> dict[str, Any]:
    return {
        "additional_node_network_configs": [{"network": n.network, "subnetwork": n.subnetwork} for n in networks],
        "additional_pod_network_configs": [
            {"subnetwork": n.subnetwork, "secondary_pod_range": n.pod_range} for n in networks if n.pod_range
        ],
    }


def _node_config(shape: PoolShape, tags: PoolTags, settings: GkeSettings) -> dict[str, Any]:
    config: dict[str, Any] = {
        "machine_type": shape.machine_type,
        "spot": shape.spot,
        "labels": node_labels(shape) | as_labels(tags),
        "taints": [{"key": t.key, "value": t.value, "effect": _EFFECTS[t.effect]} for t in shape.taints],
        "service_account": settings.node_service_account,
        "oauth_scopes": [_SCOPES + scope for scope in settings.oauth_scopes],
        "shielded_instance_config": {"enable_secure_boot": shape.secure_boot, "enable_integrity_monitoring": True},
    }
    if shape.gvnic:
        config["gvnic"] = {"enabled": True}
    if shape.metadata_server:
        config["workload_metadata_config"] = {"mode": "GKE_METADATA"}
    if shape.devices != "TPU" and shape.accelerator:
        driver = {"gpu_driver_version": _driver_version(shape)}
        gpus = {"accelerator_type": shape.accelerator, "accelerator_count": shape.per_node}
        config["accelerators"] = [{**gpus, "gpu_driver_installation_config": driver}]
    if shape.reservation:
        project, _, name = shape.reservation.rpartition("/")
        config["reservation_affinity"] = {
            "consume_reservation_type": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [f"projects/{project}/reservations/{name}" if project else name],
        }
    return config


def _driver_version(shape: PoolShape) -> str:
    if shape.devices == "MIG":
        return "INSTALLATION_DISABLED"  # it gets its driver and its CDI spec from NVIDIA's GPU Operator
    return "LATEST" if shape.latest_driver else "DEFAULT"

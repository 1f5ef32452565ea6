"""Turns a pool's shape into GKE's request for a node pool."""

from typing import Any

from gresgate.config import GkeSettings
from gresgate.core.pools.cloud import PoolTags
from gresgate.core.pools.shapes import PoolShape
from gresgate.providers.api import as_labels

_EFFECTS = {"NoSchedule": "NO_SCHEDULE", "PreferNoSchedule": "PREFER_NO_SCHEDULE", "NoExecute": "NO_EXECUTE"}


def node_pool(name: str, shape: PoolShape, tags: PoolTags, settings: GkeSettings) -> dict[str, Any]:
    pool: dict[str, Any] = {
        "name": name,
        "initial_node_count": shape.nodes,
        "locations": [shape.zone or settings.zone],  # unset, it would have that many nodes in every zone
        "management": {"auto_repair": True, "auto_upgrade": True},  # which a release channel demands
        "config": _node_config(shape, tags, settings),
    }
    topology = {"tpu_topology": shape.topology} if shape.multi_host else {}
    if shape.placement_policy:
        pool["placement_policy"] = {"policy_name": shape.placement_policy, **topology}
    elif topology:
        pool["placement_policy"] = {"type_": "COMPACT", **topology}
    return pool


def _node_config(shape: PoolShape, tags: PoolTags, settings: GkeSettings) -> dict[str, Any]:
    carved = shape.devices == "MIG"
    no_plugin = {"gke-no-default-nvidia-gpu-device-plugin": "true"} if carved else {}
    config: dict[str, Any] = {
        "machine_type": shape.machine_type,
        "spot": shape.spot,
        "labels": shape.labels | no_plugin | as_labels(tags),
        "taints": [{"key": t.key, "value": t.value, "effect": _EFFECTS[t.effect]} for t in shape.taints],
        "service_account": settings.node_service_account,
        "shielded_instance_config": {"enable_secure_boot": shape.secure_boot, "enable_integrity_monitoring": True},
    }
    if shape.devices != "TPU" and shape.accelerator:
        # Carved nodes get their driver and their CDI spec from NVIDIA's GPU Operator.
        driver = {"gpu_driver_version": "INSTALLATION_DISABLED" if carved else "DEFAULT"}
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

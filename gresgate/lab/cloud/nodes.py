"""The nodes that GKE would make of a node pool. This shares no code with gresgate's own forecast of them."""

from gresgate.kube.client import Json
from gresgate.lab.cloud.state import topology_of
from gresgate.lab.plan import PlannedNode

_GKE = "cloud.google.com/"
TPUS = {
    "ct4p": "tpu-v4-podslice",
    "ct5p": "tpu-v5p-slice",
    "ct5lp": "tpu-v5-lite-podslice",
    "ct6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
_EFFECTS = {"NO_SCHEDULE": "NoSchedule", "PREFER_NO_SCHEDULE": "PreferNoSchedule", "NO_EXECUTE": "NoExecute"}


def nodes_of(pool: Json, batch: int, with_devices: bool) -> list[PlannedNode]:
    config, policy = pool["config"], pool.get("placementPolicy", {}).get("policyName")
    has_metadata_server = config.get("workloadMetadataConfig", {}).get("mode") == "GKE_METADATA"
    labels = {
        **config.get("labels", {}),
        _GKE + "gke-nodepool": pool["name"],
        "kubernetes.io/arch": "amd64",
        "node.kubernetes.io/instance-type": config["machineType"],
        "topology.kubernetes.io/zone": pool["locations"][0],
        "topology.gke.io/zone": pool["locations"][0],
        "topology.kubernetes.io/region": pool["locations"][0].rpartition("-")[0],
        **({_GKE + "gke-spot": "true"} if config.get("spot") else {}),
        **({_GKE + "placement-policy-name": policy} if policy else {}),
        **({"iam.gke.io/gke-metadata-server-enabled": "true"} if has_metadata_server else {}),
        **_reservation(config),
    }
    if gpus := config.get("accelerators"):
        resource, count = "nvidia.com/gpu", int(gpus[0]["acceleratorCount"])
        labels |= {_GKE + "gke-accelerator": gpus[0]["acceleratorType"], _GKE + "gke-gpu": "true"}
        if (driver := gpus[0].get("gpuDriverInstallationConfig", {}).get("gpuDriverVersion")) in ("DEFAULT", "LATEST"):
            labels[_GKE + "gke-gpu-driver-version"] = driver.lower()
    else:
        family, _, size = config["machineType"].split("-")
        resource, count = "google.com/tpu", int(size.removesuffix("t"))
        labels[_GKE + "gke-tpu-accelerator"] = TPUS[family]
        one_host = {1: "1x1", 8: "2x4"}.get(count, "2x2" if family in ("ct5lp", "ct6e") else "2x2x1")
        labels[_GKE + "gke-tpu-topology"] = topology_of(pool) or one_host
    labels[_GKE + "gke-accelerator-count"] = str(count)
    taints = [taint | {"effect": _EFFECTS[taint["effect"]]} for taint in config.get("taints", ())]
    taints.append({"key": resource, "value": "present", "effect": "NoSchedule"})
    carved = "gke-no-default-nvidia-gpu-device-plugin" in labels
    return [
        PlannedNode(
            f"{pool['name']}-{batch}-{number}",
            "carved" if carved and with_devices else "whole",
            in_slurm=False,
            labels=labels,
            taints=taints,
            resource=resource,
            count=count if with_devices else 0,
        )
        for number in range(pool["initialNodeCount"])
    ]


def _reservation(config: Json) -> dict[str, str]:
    specific = {_GKE + "reservation-affinity": "specific"}
    match config.get("reservationAffinity", {}).get("values", [""])[0].split("/"):
        case ["projects", project, "reservations", name]:
            return specific | {_GKE + "reservation-name": name, _GKE + "reservation-project": project}
        case [name] if name:
            return specific | {_GKE + "reservation-name": name}
    return {}

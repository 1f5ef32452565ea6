"""A node of a pool that does not exist yet, as its provider would label and taint it."""

from gresgate.core import names
from gresgate.core.objects.node import Node, Taint
from gresgate.core.pools.provision import ProviderName
from gresgate.core.pools.shapes import PoolShape


def prospect(shape: PoolShape, provider: ProviderName) -> Node:
    labels = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", names.ZONE: shape.zone}
    taints = [Taint(taint.key, taint.effect, taint.value) for taint in shape.taints]
    if provider != "ClusterAPI":
        labels |= _gke_labels(shape)
    if provider == "GKE":
        taints.append(Taint(names.TPU if shape.devices == "TPU" else names.WHOLE_GPUS[0], "NoSchedule", "present"))
    return Node("", labels={key: value for key, value in labels.items() if value} | shape.labels, taints=tuple(taints))


def _gke_labels(shape: PoolShape) -> dict[str, str]:
    project, _, reservation = shape.reservation.rpartition("/")
    driver = "latest" if shape.latest_driver else "default"
    return {
        "topology.gke.io/zone": shape.zone,  # which its disks select
        "topology.kubernetes.io/region": shape.zone.rpartition("-")[0],
        "node.kubernetes.io/instance-type": shape.machine_type,
        names.TPU_ACCELERATOR if shape.devices == "TPU" else names.GPU_ACCELERATOR: shape.accelerator,
        names.TPU_TOPOLOGY: shape.topology,
        names.SPOT: "true" if shape.spot else "",
        names.RESERVATION: reservation,
        names.RESERVATION_PROJECT: project,
        "cloud.google.com/reservation-affinity": "specific" if reservation else "",
        "cloud.google.com/placement-policy-name": shape.placement_policy,
        "cloud.google.com/gke-accelerator-count": str(shape.per_node),
        "cloud.google.com/gke-gpu": "" if shape.devices == "TPU" else "true",
        names.GPU_DRIVER: driver if shape.devices == "GPU" else "",
        names.METADATA_SERVER: "true" if shape.metadata_server else "",
    }

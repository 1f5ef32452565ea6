"""What users would pick for dynamic MIG: the stock scheduler with DRA's partitionable devices."""

from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.lab.bench.fabric import GPUS, MIX, MODEL, for_each
from gresgate.lab.user import container

FEATURE_GATE, NAMESPACE = "DRAPartitionableDevices=true", "default"

_API, _DRIVER = "resource.k8s.io/v1", "gpu.example.com"


async def publish(kube: Kube, nodes: list[str]) -> None:
    for profile in set(MIX):
        selector = {"cel": {"expression": f"device.attributes['{_DRIVER}'].profile == '{profile}'"}}
        await kube.send(
            "POST", f"/apis/{_API}/deviceclasses", {"metadata": {"name": profile}, "spec": {"selectors": [selector]}}
        )
        claim = {"devices": {"requests": [{"name": "slice", "exactly": {"deviceClassName": profile}}]}}
        template = {"metadata": {"name": profile}, "spec": {"spec": claim}}
        await kube.send("POST", paths.namespaced(_API, NAMESPACE, "resourceclaimtemplates"), template)
    gpus = ((node, gpu) for node in nodes for gpu in range(GPUS))
    await for_each(gpus, lambda gpu: kube.send("POST", f"/apis/{_API}/resourceslices", _resource_slice(*gpu)))


def pod(name: str, profile: str) -> Json:
    main = container({}) | {"resources": {"claims": [{"name": "slice"}]}}
    claims = [{"name": "slice", "resourceClaimTemplateName": profile}]
    return {"metadata": {"name": name}, "spec": {"containers": [main], "resourceClaims": claims}}


def _resource_slice(node: str, gpu: int) -> Json:
    """A device for each legal placement, which consumes a counter for each memory slot that it covers."""

    def slots(start: int, size: int) -> Json:
        return {f"slot-{slot}": {"value": "1"} for slot in range(start, start + size)}

    devices = [
        {
            "name": f"gpu-{gpu}-{profile.name.replace('.', '-')}-{start}",
            "attributes": {"profile": {"string": profile.name}},
            "consumesCounters": [{"counterSet": f"gpu-{gpu}", "counters": slots(start, profile.size)}],
        }
        for profile in MODEL.profiles
        for start in profile.starts
    ]
    spec = {
        "driver": _DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": 1, "resourceSliceCount": GPUS},
        "sharedCounters": [{"name": f"gpu-{gpu}", "counters": slots(0, MODEL.slots)}],
        "devices": devices,
    }
    return {"metadata": {"name": f"{node}-{gpu}"}, "spec": spec}

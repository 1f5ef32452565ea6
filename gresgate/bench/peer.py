"""What users would pick for dynamic MIG: the stock scheduler with DRA's partitionable devices.

They have the counters, capacities and attributes that NVIDIA's DRA driver gives them, for the scheduler pays for each.
"""

from collections.abc import Mapping

from gresgate.bench.fabric import GPUS, MIX, MODEL, WHOLE, for_each
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.lab.user import container

FEATURE_GATE, NAMESPACE = "DRAPartitionableDevices=true", "default"

_API, _DRIVER = "resource.k8s.io/v1", "gpu.example.com"
_PARTS = ("memory", "multiprocessors", "copyengines", "decoders", "encoders", "jpegengines", "ofaengines")
_PARTS_OF = {  # as `nvidia-smi mig -lgip` lists them for an H100
    "1g.10gb": ("9984Mi", 16, 1, 1, 0, 1, 0),
    "1g.10gb.me": ("9984Mi", 16, 1, 1, 0, 1, 1),
    "1g.20gb": ("20096Mi", 26, 1, 1, 0, 1, 0),
    "2g.20gb": ("20096Mi", 32, 2, 2, 0, 2, 0),
    "3g.40gb": ("40448Mi", 60, 3, 3, 0, 3, 0),
    "4g.40gb": ("40448Mi", 64, 4, 4, 0, 4, 0),
    "7g.80gb": ("81152Mi", 132, 8, 7, 0, 7, 1),
}
_VERSIONS = {"cudaComputeCapability": "9.0.0", "driverVersion": "580.0.0", "cudaDriverVersion": "13.0.0"}


async def publish(kube: Kube, nodes: list[str]) -> None:
    def having(attribute: str, value: str) -> Json:
        test = f"device.driver == '{_DRIVER}' && device.attributes['{_DRIVER}'].{attribute} == '{value}'"
        return {"selectors": [{"cel": {"expression": test}}]}

    await kube.send("POST", f"/apis/{_API}/deviceclasses", {"metadata": {"name": "mig"}, "spec": having("type", "mig")})
    for profile in set(MIX):
        request = {"name": "slice", "exactly": {"deviceClassName": "mig", **having("profile", profile)}}
        template = {"metadata": {"name": profile}, "spec": {"spec": {"devices": {"requests": [request]}}}}
        await kube.send("POST", paths.namespaced(_API, NAMESPACE, "resourceclaimtemplates"), template)
    gpus = ((node, gpu) for node in nodes for gpu in range(GPUS))
    await for_each(gpus, lambda gpu: kube.send("POST", f"/apis/{_API}/resourceslices", _resource_slice(*gpu)))


def pod(name: str, profile: str) -> Json:
    main = container({}) | {"resources": {"claims": [{"name": "slice"}]}}
    claims = [{"name": "slice", "resourceClaimTemplateName": profile}]
    return {"metadata": {"name": name}, "spec": {"containers": [main], "resourceClaims": claims}}


def _resource_slice(node: str, gpu: int) -> Json:
    """Describes a GPU as one device for each legal placement, which consumes a counter for each of its slots."""
    name = f"gpu-{gpu}"
    texts = {"type": "mig", "parentUUID": name, "productName": MODEL.name, "brand": "Nvidia", "architecture": "Hopper"}
    attributes = _as("string", texts) | _as("version", _VERSIONS)
    devices = [
        {
            "name": f"{name}-{profile.name.replace('.', '-')}-{start}",
            "attributes": attributes | {"profile": {"string": profile.name}},
            "capacity": _capacity(profile.name),
            "consumesCounters": [{"counterSet": name, "counters": _counters(profile.name, start, profile.size)}],
        }
        for profile in MODEL.profiles
        for start in profile.starts
    ]
    spec = {
        "driver": _DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": 1, "resourceSliceCount": GPUS},
        "sharedCounters": [{"name": name, "counters": _counters(WHOLE, 0, MODEL.slots)}],
        "devices": devices,
    }
    return {"metadata": {"name": f"{node}-{gpu}"}, "spec": spec}


def _capacity(profile: str) -> Json:
    return _as("value", dict(zip(_PARTS, _PARTS_OF[profile], strict=True)))


def _counters(profile: str, start: int, size: int) -> Json:
    return _capacity(profile) | _as("value", {f"slot-{slot}": 1 for slot in range(start, start + size)})


def _as(kind: str, values: Mapping[str, object]) -> Json:
    return {key: {kind: str(value)} for key, value in values.items()}

"""Records for tests of the pure core."""

import msgspec

from gresgate.core import names
from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNode, GpuNodeSpec, GpuNodeStatus, GpuState
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata
from gresgate.core.scheduling.inventory import Inventory
from gresgate.lab.played.host import RUNTIME
from gresgate.lab.played.models import MODELS
from gresgate.lab.user import container


def manifest(limits, name="pod", metadata=None, **spec):
    identity = {"name": name, "namespace": "team", "uid": name}
    return {"metadata": identity | (metadata or {}), "spec": {"containers": [container(limits)], **spec}}


def slice_pod(limits, name="pod", **spec):
    claims = [{"name": names.CLAIM_REFERENCE, "resourceClaimName": names.CLAIM_PREFIX + name}]
    return Pod.of(msgspec.convert(manifest(limits, name, resourceClaims=claims, **spec), PodManifest))


def ready_node(name="node", **fields):
    return Node(name, **{"boot_id": "boot", "runtime": RUNTIME} | fields)


def carved(name="node", gpus=1, model="h100-80gb", allocations=()):
    kind = MODELS[model].model
    cards = tuple(Gpu(f"{name}/{n}", n, kind.name, GpuState.READY) for n in range(gpus))
    status = GpuNodeStatus("boot", surveyed=True, models=(kind,), gpus=cards)
    return GpuNode(Metadata(name), GpuNodeSpec("pool", True, False, allocations), status)


def inventory_of(*records):
    inventory = Inventory()
    for record in records:
        inventory.update_node(record.key, ready_node(record.key, labels={"name": record.key}), record)
    return inventory


def allocations_for(pod, places):
    return tuple(
        Allocation(p.gpu, p.profile, p.start, p.size, pod.ref, request.containers, pod.claim, "attempt")
        for p, request in zip(places, pod.devices, strict=True)
    )


def put_in(cache, record):
    """Gives a cache a record, as its watch would."""
    cache._advance(cache._selections[0], record)

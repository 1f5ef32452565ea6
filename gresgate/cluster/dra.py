"""Reads the claims, templates and DeviceClasses that pods name.

They are not watched: a template is often made in the same moment as its pod, and few pods have one.
"""

import asyncio
from collections.abc import Iterable

import msgspec

from gresgate.core.objects.dra import DeviceClaim, DeviceClassSpec, DeviceRequest, Exactly, GpuClaim, gpu_claim
from gresgate.core.objects.manifest import DraRequest
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube


async def read_claims(kube: Kube, namespace: str, requests: Iterable[DraRequest]) -> dict[DraRequest, GpuClaim]:
    requests = list(requests)
    return dict(zip(requests, await asyncio.gather(*(_read(kube, namespace, r) for r in requests)), strict=True))


async def _read(kube: Kube, namespace: str, request: DraRequest) -> GpuClaim:
    if request.kind == "DeviceClass":
        claim = DeviceClaim((DeviceRequest(exactly=Exactly(request.name)),))
        classes = await _classes_of(kube, claim)
        is_served = any(spec.extended_resource_name for spec in classes.values())
        return gpu_claim(claim, classes)._replace(is_served=is_served)
    collection = paths.namespaced(paths.DRA, namespace, paths.plural(request.kind))
    if (stored := await kube.find(paths.named(collection, request.name), Json)) is None:
        return GpuClaim(is_missing=True)
    spec = stored["spec"] if request.kind == "ResourceClaim" else stored["spec"]["spec"]
    claim = msgspec.convert(spec.get("devices", {}), DeviceClaim)
    return gpu_claim(claim, await _classes_of(kube, claim))


async def _classes_of(kube: Kube, claim: DeviceClaim) -> dict[str, DeviceClassSpec]:
    classes = {}
    for name in {choice.device_class_name for request in claim.requests for choice in request.choices}:
        if stored := await kube.find(paths.named(paths.DEVICE_CLASSES, name), Json):
            classes[name] = msgspec.convert(stored["spec"], DeviceClassSpec)
    return classes

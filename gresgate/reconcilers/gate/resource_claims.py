"""The ResourceClaim that makes the kubelet wait for the agent. It is allocated from the start, and names no slice."""

from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Conflict, Denied


async def create_resource_claim(kube: Kube, pod: Pod) -> None:
    claims = paths.namespaced(paths.DRA, pod.ref.namespace, "resourceclaims")
    path = paths.named(claims, pod.claim)
    requests = list(dict.fromkeys(name for request in pod.devices for name in request.containers))
    try:
        claim = await kube.create(claims, _claim(pod, requests), Json)
    except Conflict:
        claim = await kube.get(path, Json)
    if [owner["uid"] for owner in claim["metadata"].get("ownerReferences", ())] != [pod.key]:
        raise Denied(f"ResourceClaim {pod.claim} belongs to something else")
    if not claim.get("status", {}).get("allocation"):
        await kube.replace(f"{path}/status", claim | {"status": _status(pod, requests)}, Json)


def _claim(pod: Pod, requests: list[str]) -> Json:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.ref.name, "uid": pod.key, "controller": True}
    return {
        "metadata": {
            "name": pod.claim,
            "ownerReferences": [owner],
            # Kubernetes' own, which it also removes. Without it a deleted claim stops the pod from restarting.
            "finalizers": ["resource.kubernetes.io/delete-protection"],
        },
        "spec": {
            "devices": {"requests": [{"name": r, "exactly": {"deviceClassName": names.DRIVER}} for r in requests]}
        },
    }


def _status(pod: Pod, requests: list[str]) -> Json:
    results = [
        {"request": request, "driver": names.DRIVER, "pool": names.DEVICE_POOL, "device": f"{pod.claim}-{position}"}
        for position, request in enumerate(requests)
    ]
    consumer = {"resource": "pods", "name": pod.ref.name, "uid": pod.key}
    return {"allocation": {"devices": {"results": results}}, "reservedFor": [consumer]}

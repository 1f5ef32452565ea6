"""Keeps gresgate's ResourceClaim out of Kueue's sight.

Kueue never admits a Workload that names a ResourceClaim, and copies ours from the pod. It has no need of it, since it
counts the pod's resource names.
"""

import hashlib

import msgspec

from gresgate.core import names
from gresgate.webhook.mutation import Changed, Json, containers_of, copy_of, drop_named

_GROUP, _ROLE = "kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/role-hash"
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "priority", "overhead")


def without_our_claims(original: Json) -> Changed:
    """Changes a Kueue Workload. Its containers stay as they are, for Kueue compares them with the pod's."""
    workload = copy_of(original)
    for pod_set in workload["spec"].get("podSets", ()):
        drop_named(pod_set["template"]["spec"], "resourceClaims", names.CLAIM_REFERENCE)
    return Changed(workload)


def name_the_role(pod: Json) -> None:
    """Gives like pods of a Kueue pod group one role. Kueue would hash the claim's name, and allows only a few roles."""
    metadata, spec = pod["metadata"], pod["spec"]
    if _GROUP in metadata.get("labels", {}) | metadata.get("annotations", {}):
        claims = [claim for claim in spec["resourceClaims"] if claim["name"] != names.CLAIM_REFERENCE]
        requests = [container.get("resources", {}).get("requests") for container in containers_of(spec)]
        shape = msgspec.json.encode((claims, requests, [spec.get(key) for key in _PLACEMENT]), order="sorted")
        metadata.setdefault("annotations", {}).setdefault(_ROLE, hashlib.sha256(shape).hexdigest()[:8])

"""The gangs that a pod joins by itself: by our labels, a Coscheduling PodGroup, or Kubernetes' own gang API."""

from collections.abc import Mapping
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.workloads.lineage import Lineage, Object


class JoinedGang(NamedTuple):
    key: str
    size: int
    elastic: bool = True


def joins_a_gang(pod: PodManifest) -> bool:
    """Says whether the pod names a gang.

    Such a gang's size counts every pod that names it, so each gets a node of its job, with or without a GPU.
    """
    return names.GANG in pod.metadata.labels or names.POD_GROUP in pod.metadata.labels or bool(pod.spec.gang_notes)


def joined_gang(name: str, size: int, notes: Mapping[str, str], lineage: Lineage) -> JoinedGang | None:
    """Returns the gang that the pod names, if any. `name` and `size` are from our own labels."""
    if name:
        if not size:
            raise Invalid(f"gang {name!r} has no size; add the label {names.GANG_SIZE}")
        return JoinedGang(f"label/{name}", size, elastic=False)
    if group := notes.get(names.SCHEDULING_GROUP):
        spec = _spec_of(lineage.pod_group, f"PodGroup {group!r}", "spec.schedulingGroup")
        return _by_policy(f"schedulinggroup/{group}", spec.get("schedulingPolicy", {}))
    if reference := notes.get(names.WORKLOAD_REF):
        workload, group, _replica = reference.split("/")
        spec = _spec_of(lineage.gang_workload, f"Workload {workload!r}", "spec.workloadRef")
        if (entry := next((each for each in spec["podGroups"] if each["name"] == group), None)) is None:
            raise Invalid(f"Workload {workload!r} has no pod group {group!r}; correct the pod's spec.workloadRef")
        return _by_policy(f"workload/{reference.removesuffix('/')}", entry["policy"])
    if group := notes.get(names.POD_GROUP):
        spec = _spec_of(lineage.pod_group, f"PodGroup {group!r}", f"the label {names.POD_GROUP}")
        return JoinedGang(f"podgroup/{group}", max(1, spec.get("minMember", 1)))
    return None


def _spec_of(named: Object | None, title: str, naming: str) -> Object:
    if named is None:
        raise Invalid(f"{title} does not exist; create it, or remove {naming}")
    spec: Object = named.get("spec", {})
    return spec


def _by_policy(key: str, policy: Object) -> JoinedGang | None:
    return JoinedGang(key, policy["gang"]["minCount"]) if "gang" in policy else None

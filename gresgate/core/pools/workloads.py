"""Decides whose a pool is, and what it is called. Only the name keeps a cloud from making a pool twice."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.objects.demand import Demand
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import OwnerReference
from gresgate.core.slurm.job_settings import read_settings
from gresgate.core.workloads.declared import DeclaredKinds
from gresgate.core.workloads.kinds import members_of
from gresgate.core.workloads.lineage import Lineage, Object, manifest_of, reading_sizes
from gresgate.core.workloads.marks import is_in_a_group
from gresgate.core.workloads.pod_groups import joined_gang

_READABLE, _DIGEST = 22, 12  # with the prefix and a hyphen, within GKE's 40 characters


class PoolWorkload(NamedTuple):
    """The pods that share one atomic pool."""

    pool: str
    owner: OwnerReference | None  # the root, if there is one that can be watched for its end
    width: int  # 0 if none of them asks for a GPU or a TPU
    largest: Pod | None = None  # from a template, if the pod that was asked about is smaller than some yet to come
    is_last_resort: bool = False  # its pods need not run together, so they get a pool only if no node has room


def workload_of(
    pod: Pod, lineage: Lineage, installation: str, declared: DeclaredKinds, gets_pool: Callable[[Demand], bool]
) -> PoolWorkload:
    """Returns the workload whose pool the pod shares.

    The root owner's UID keeps workloads apart. A part of it goes by its name, for a restart gives it a new UID.
    `gets_pool` says whether a pod of this namespace that asks for so much would get one.
    """
    links, settings = lineage.links, read_settings(pod.notes)
    with reading_sizes():
        label = "" if settings.gang in ("true", "false") else settings.gang
        if settings.gang != "false" and (gang := joined_gang(label, settings.gang_size, pod.notes, lineage)):
            name = pool_name(installation, gang.key.rpartition("/")[2], pod.ref.namespace, gang.key)
            return PoolWorkload(name, None, gang.size)
        is_last_resort = bool(pod.demand.gpus) and not is_in_a_group(dict(pod.labels), declared)
        if not links:
            name = pool_name(installation, pod.ref.name, pod.key)
            return PoolWorkload(name, None, int(any(_size(pod))), is_last_resort=is_last_resort)
        members = members_of(pod, lineage.owners, declared).members
        kinds = [(role.pods, _made_from(role.template, pod)) for role in members.pool if role.pods]
    root, part = links[0], members.pool_name or (links[-1].name,)
    name = pool_name(installation, root.name if names.LWS_GROUP in pod.notes else "-".join(part), root.uid, *part)
    kinds = [(pods, each) for pods, each in kinds if any(_size(each)) and (each is pod or gets_pool(each.demand))]
    width = max(sum(pods for pods, _ in kinds), any(_size(pod)))
    largest = max((pod, *(each for _, each in kinds)), key=_size)
    owner = root if len(lineage.owners) == len(links) else None
    return PoolWorkload(name, owner, int(width), None if largest is pod else largest, is_last_resort)


def _made_from(template: Object | None, pod: Pod) -> Pod:
    """Returns a pod of the same workload as this one, with what the template asks for."""
    if template is None:
        return pod
    made = Pod.of(manifest_of(template))
    return replace(pod, demand=made.demand, rules=made.rules, constraints=made.constraints)


def _size(pod: Pod) -> tuple[int, int]:
    return pod.demand.tpus, pod.demand.gpus


def pool_name(installation: str, readable: str, *identity: str) -> str:
    digest = hashlib.sha256("\0".join((installation, *identity)).encode()).hexdigest()[:_DIGEST]
    start = re.sub("[^a-z0-9]+", "-", readable.lower())[:_READABLE].strip("-")
    return names.POOL_PREFIX + "-".join(filter(None, (start, digest)))


def has_finished(owner: Mapping[str, Object]) -> bool:
    conditions = owner.get("status", {}).get("conditions") or ()
    ends = ("Complete", "Completed", "Succeeded", "Failed")
    return any(c.get("type") in ends and c.get("status") == "True" for c in conditions)

"""Decides whose a pool is, and what it is called. Only the name keeps a cloud from making a pool twice."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import OwnerReference
from gresgate.core.slurm.gangs import Object, pods_together, reading_sizes

_READABLE, _DIGEST = 22, 12  # with the prefix and a hyphen, within GKE's 40 characters


class PoolWorkload(NamedTuple):
    """The pods that share one atomic pool."""

    pool: str
    owner: OwnerReference | None  # the root, if there is one that can be watched for its end
    width: int


def workload_of(
    pod: Pod, links: Sequence[OwnerReference], owners: Sequence[Object], pod_group: Object | None, installation: str
) -> PoolWorkload:
    """Returns the workload whose pool the pod shares.

    `links` lead from the root down to the pod, and `owners` are those that could be read. The root's UID keeps
    workloads apart. The child goes by its name, for a restart gives it a new UID.
    """
    with reading_sizes():
        gang, width = pods_together(pod.notes, owners, pod_group)
    if gang:
        return PoolWorkload(pool_name(installation, gang.rpartition("/")[2], pod.ref.namespace, gang), None, width)
    if not links:
        return PoolWorkload(pool_name(installation, pod.ref.name, pod.key), None, 1)
    root = links[0]
    child = pod.notes.get(names.LWS_GROUP) or links[-1].name
    readable = root.name if names.LWS_GROUP in pod.notes else child
    return PoolWorkload(
        pool_name(installation, readable, root.uid, child), root if len(owners) == len(links) else None, width
    )


def pool_name(installation: str, readable: str, *identity: str) -> str:
    digest = hashlib.sha256("\0".join((installation, *identity)).encode()).hexdigest()[:_DIGEST]
    start = re.sub("[^a-z0-9]+", "-", readable.lower())[:_READABLE].strip("-")
    return names.POOL_PREFIX + "-".join(filter(None, (start, digest)))


def has_finished(owner: Mapping[str, Object]) -> bool:
    conditions = owner.get("status", {}).get("conditions") or ()
    ends = ("Complete", "Completed", "Succeeded", "Failed")
    return any(c.get("type") in ends and c.get("status") == "True" for c in conditions)

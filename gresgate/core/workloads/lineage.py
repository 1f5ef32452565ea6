"""The objects that stand behind a pod: its owners, and the PodGroup that it has joined."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import DraRequest, PodManifest
from gresgate.core.objects.records import OwnerReference

Object = Mapping[str, Any]


class Lineage(NamedTuple):
    """A pod's owners, root first.

    There is one link more than owners if the last is gone, or of a kind that gresgate may not read.
    """

    links: Sequence[OwnerReference] = ()
    owners: Sequence[Object] = ()
    pod_group: Object | None = None  # of Coscheduling, or of Kubernetes itself
    gang_workload: Object | None = None  # the scheduling.k8s.io Workload that describes the group
    orphaned: bool = False  # an owner is gone or going, and the pod will follow

    @property
    def annotations(self) -> list[dict[str, str]]:
        """The annotations of each object, from the farthest from the pod to the nearest."""
        return [annotations_of(each) for each in (self.gang_workload, *self.owners, self.pod_group) if each]


def annotations_of(thing: Object) -> dict[str, str]:
    return dict((thing.get("metadata") or {}).get("annotations") or {})


def labels_of(thing: Object) -> dict[str, str]:
    return dict((thing.get("metadata") or {}).get("labels") or {})


def manifest_of(template: Object) -> PodManifest:
    return msgspec.convert({"metadata": template.get("metadata") or {}, "spec": template["spec"]}, PodManifest)


def dra_requests_in(lineage: Lineage) -> set[DraRequest]:
    """Returns what the owners' pod templates ask of DRA drivers."""
    with reading_sizes():
        templates = (part for owner in lineage.owners for part in parts_of(owner.get("spec")) if is_template(part))
        return {request for template in templates for request in manifest_of(template).spec.dra_requests}


def is_template(part: Object) -> bool:
    return isinstance(part.get("spec"), dict) and isinstance(part["spec"].get("containers"), list)


def parts_of(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every mapping in an object of any kind, down to its pod templates, in an order that no client changes."""
    if isinstance(value, list):
        for item in value:
            yield from parts_of(item)
    elif isinstance(value, dict):
        yield value
        for key in () if is_template(value) else sorted(value.keys() - {"metadata", "status"}):
            yield from parts_of(value[key])


@contextmanager
def reading_sizes() -> Iterator[None]:
    """Turns a malformed owner into Invalid. An owner is somebody else's resource, and may hold anything."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise Invalid(f"the size of the gang cannot be read from its owner: {error}") from None

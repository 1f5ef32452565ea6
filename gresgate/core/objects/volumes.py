"""PersistentVolumeClaims, their volumes and their classes, cut down to what says where a pod can mount them."""

from dataclasses import dataclass, field
from typing import Self

from gresgate.core.objects.records import Metadata, Record
from gresgate.core.objects.selectors import Term

_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"  # older than the field, and it still wins


class _NodeSelector(Record, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class _NodeAffinity(Record, frozen=True):
    required: _NodeSelector = _NodeSelector()


class _Spec(Record, frozen=True):
    volume_name: str = ""
    storage_class_name: str = ""
    node_affinity: _NodeAffinity = _NodeAffinity()


class StorageManifest(Record, frozen=True):
    """The fields that gresgate reads of any of the three kinds."""

    metadata: Metadata
    spec: _Spec = _Spec()
    volume_binding_mode: str = ""


class VolumeClaim(Record, frozen=True):
    key: str  # namespace/name
    version: int = 0
    volume: str = ""
    storage_class: str = ""
    terminating: bool = False

    @classmethod
    def of(cls, manifest: StorageManifest) -> Self:
        meta, spec = manifest.metadata, manifest.spec
        terminating = meta.deletion_timestamp is not None
        storage_class = meta.annotations.get(_CLASS_ANNOTATION, spec.storage_class_name)
        return cls(f"{meta.namespace}/{meta.name}", meta.version, spec.volume_name, storage_class, terminating)


class Volume(Record, frozen=True):
    key: str
    version: int = 0
    node_affinity: tuple[Term, ...] = ()

    @classmethod
    def of(cls, manifest: StorageManifest) -> Self:
        terms = manifest.spec.node_affinity.required.node_selector_terms
        return cls(manifest.metadata.name, manifest.metadata.version, terms)


class StorageClass(Record, frozen=True):
    key: str
    version: int = 0
    waits_for_pod: bool = False

    @classmethod
    def of(cls, manifest: StorageManifest) -> Self:
        waits = manifest.volume_binding_mode == "WaitForFirstConsumer"
        return cls(manifest.metadata.name, manifest.metadata.version, waits)


@dataclass
class Storage:
    claims: dict[str, VolumeClaim] = field(default_factory=dict)
    volumes: dict[str, Volume] = field(default_factory=dict)
    classes: dict[str, StorageClass] = field(default_factory=dict)

    def why_unusable(self, namespace: str, name: str) -> str:
        """Says why no node can mount the PersistentVolumeClaim, or returns an empty string."""
        claim = self.claims.get(f"{namespace}/{name}")
        if claim is None:
            return f"PersistentVolumeClaim {name} does not exist"
        if claim.terminating:
            return f"PersistentVolumeClaim {name} is being deleted"
        storage_class = self.classes.get(claim.storage_class)
        if not claim.volume and not (storage_class and storage_class.waits_for_pod):
            return f"PersistentVolumeClaim {name} is not bound to a volume"
        return ""

    def volume_of(self, namespace: str, name: str) -> Volume | None:
        claim = self.claims.get(f"{namespace}/{name}")
        return self.volumes.get(claim.volume) if claim else None

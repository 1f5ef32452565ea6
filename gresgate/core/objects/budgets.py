"""A PodDisruptionBudget, cut down to how many of which pods may be evicted now."""

from typing import Self

from msgspec import field

from gresgate.core.objects.constraints import PodSelector
from gresgate.core.objects.records import Metadata, Record
from gresgate.core.objects.selectors import LabelSelector


class _Spec(Record, frozen=True):
    selector: LabelSelector | None = None  # without one, it selects no pod


class _Status(Record, frozen=True):
    disruptions_allowed: int = 0


class BudgetManifest(Record, frozen=True):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = _Status()


class Budget(Record, frozen=True):
    key: str
    pods: PodSelector
    allowed: int
    version: int = 0

    @classmethod
    def of(cls, manifest: BudgetManifest) -> Self:
        meta, selector, pods = manifest.metadata, manifest.spec.selector, PodSelector(namespaces=())
        if selector is not None:
            pods = PodSelector((meta.namespace,), tuple(selector.match_labels.items()), selector.match_expressions)
        return cls(f"{meta.namespace}/{meta.name}", pods, manifest.status.disruptions_allowed, meta.version)

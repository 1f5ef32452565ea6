"""The fields of a pod's manifest that gresgate reads. Decoding skips all others."""

from msgspec import field

from gresgate.core import names
from gresgate.core.quantities import Quantity
from gresgate.core.records import Condition, Metadata, Record
from gresgate.core.selectors import NodeRules, Preference, Term, Toleration


class Named(Record, frozen=True):
    name: str = ""


class Resources(Record, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}

    @property
    def asked(self) -> dict[str, Quantity]:
        return self.limits | self.requests


class Container(Record, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str = ""


class ClaimReference(Record, frozen=True):
    name: str = ""
    resource_claim_name: str = ""


class _Required(Record, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class _NodeAffinity(Record, frozen=True):
    required: _Required = field(default=_Required(), name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[Preference, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class _Affinity(Record, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class PodSpec(Record, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    overhead: dict[str, Quantity] = {}
    resource_claims: tuple[ClaimReference, ...] = ()
    scheduler_name: str = ""
    scheduling_gates: tuple[Named, ...] = ()
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: _Affinity = _Affinity()
    tolerations: tuple[Toleration, ...] = ()
    priority: int = 0
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30

    @property
    def lasting(self) -> tuple[Container, ...]:
        """The containers that run side by side for the pod's whole life."""
        return (*(c for c in self.init_containers if c.restart_policy == "Always"), *self.containers)

    @property
    def claim(self) -> str:
        return next((c.resource_claim_name for c in self.resource_claims if c.name == names.CLAIM_REFERENCE), "")

    @property
    def node_rules(self) -> NodeRules:
        affinity = self.affinity.node_affinity
        selector = tuple(sorted(self.node_selector.items()))
        return NodeRules(selector, affinity.required.node_selector_terms, affinity.preferred, self.tolerations)


class _Terminated(Record, frozen=True):
    exit_code: int = 0


class _ContainerState(Record, frozen=True):
    terminated: _Terminated | None = None


class _ContainerStatus(Record, frozen=True):
    state: _ContainerState = _ContainerState()


class PodStatus(Record, frozen=True):
    phase: str = "Pending"
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()

    @property
    def exit_code(self) -> int:
        """That of the first container that failed, or 0. Init containers come last, for a sidecar ends by a signal."""
        ends = (status.state.terminated for status in (*self.container_statuses, *self.init_container_statuses))
        return next((end.exit_code for end in ends if end and end.exit_code), 0)

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((c for c in self.conditions if (c.type, c.status) == (kind, status)), None)


class PodManifest(Record, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = PodStatus()

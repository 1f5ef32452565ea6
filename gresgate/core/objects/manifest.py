"""The fields of a pod's manifest that gresgate reads. Decoding skips all others."""

import zlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import field
from msgspec.structs import astuple

from gresgate.core import names
from gresgate.core.objects.constraints import AntiAffinity, Constraints, PodSelector, Spread
from gresgate.core.objects.quantities import Quantity
from gresgate.core.objects.records import Condition, Metadata, Record
from gresgate.core.objects.selectors import LabelSelector, NodeRules, Preference, Term, Toleration

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_UNDERSTOOD = ("cpu", "memory", names.TPU, *names.WHOLE_GPUS)


class Named(Record, frozen=True):
    name: str = ""


class Resources(Record, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}

    @property
    def asked(self) -> dict[str, Quantity]:
        return self.limits | self.requests


class _Port(Record, frozen=True):
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(Record, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str = ""
    ports: tuple[_Port, ...] = ()


class ClaimReference(Record, frozen=True):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""

    @property
    def request(self) -> "DraRequest":
        if self.resource_claim_name:
            return DraRequest("ResourceClaim", self.resource_claim_name)
        return DraRequest("ResourceClaimTemplate", self.resource_claim_template_name)


class DraRequest(NamedTuple):
    """Something through which a pod asks a DRA driver other than ours for devices."""

    kind: Literal["ResourceClaim", "ResourceClaimTemplate", "DeviceClass"]
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


class _SchedulingGroup(Record, frozen=True):
    pod_group_name: str = ""


class _WorkloadReference(Record, frozen=True):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class _Required(Record, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class _NodeAffinity(Record, frozen=True):
    required: _Required = field(default=_Required(), name=_REQUIRED)
    preferred: tuple[Preference, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class _PodTerm(Record, frozen=True):
    """A pod affinity term. Without a selector, it matches no pod.

    The API server has merged any matchLabelKeys into the selector.
    """

    label_selector: LabelSelector | None = None
    topology_key: str = ""
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None

    def pods(self, own_namespace: str) -> PodSelector:
        """Returns the pods that the term selects.

        Namespaces are not watched, so those that are selected by label are left to kube-scheduler.
        """
        if self.label_selector is None:
            return PodSelector(namespaces=())
        namespaces: tuple[str, ...] | None = self.namespaces
        if self.namespace_selector is None:
            namespaces = self.namespaces or (own_namespace,)
        elif self.namespace_selector == LabelSelector():
            namespaces = None
        labels = tuple(sorted(self.label_selector.match_labels.items()))
        return PodSelector(namespaces, labels, self.label_selector.match_expressions)


class _PodAffinity(Record, frozen=True):
    required: tuple[_PodTerm, ...] = field(default=(), name=_REQUIRED)


class _Affinity(Record, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()
    pod_affinity: _PodAffinity = _PodAffinity()
    pod_anti_affinity: _PodAffinity = _PodAffinity()


class _Spread(_PodTerm, frozen=True):
    when_unsatisfiable: str = ""
    max_skew: int = 1
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"

    def constraint(self, namespace: str) -> Spread:
        honoured = self.node_affinity_policy == "Honor", self.node_taints_policy == "Honor"
        # To kube-scheduler an empty selector counts no pod here, unlike everywhere else.
        pods = PodSelector(namespaces=()) if self.label_selector == LabelSelector() else self.pods(namespace)
        return Spread(pods, self.topology_key, self.max_skew, self.min_domains, *honoured)


class _VolumeClaim(Record, frozen=True):
    claim_name: str = ""


class _Volume(Record, frozen=True):
    persistent_volume_claim: _VolumeClaim | None = None
    ephemeral: Any = None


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
    topology_spread_constraints: tuple[_Spread, ...] = ()
    volumes: tuple[_Volume, ...] = ()
    priority_class_name: str = ""
    preemption_policy: str = ""
    scheduling_group: _SchedulingGroup | None = None
    workload_ref: _WorkloadReference | None = None  # what Kubernetes 1.35 has in its place

    @property
    def gang_notes(self) -> dict[str, str]:
        """The group that it has joined through Kubernetes' own gang API."""
        if self.scheduling_group:
            return {names.SCHEDULING_GROUP: self.scheduling_group.pod_group_name}
        return {names.WORKLOAD_REF: "/".join(astuple(self.workload_ref))} if self.workload_ref else {}

    @property
    def dra_requests(self) -> list[DraRequest]:
        claims = (claim.request for claim in self.resource_claims if claim.name != names.CLAIM_REFERENCE)
        asked = (name for container in (*self.init_containers, *self.containers) for name in container.resources.asked)
        classes = (name.partition("/")[2] for name in asked if name.startswith(names.DEVICE_CLASS_PREFIX))
        return list(dict.fromkeys((*claims, *(DraRequest("DeviceClass", name) for name in classes))))

    @property
    def lasting(self) -> tuple[Container, ...]:
        """The containers that run side by side for the pod's whole life."""
        return (*(c for c in self.init_containers if c.restart_policy == "Always"), *self.containers)

    @property
    def claim(self) -> str:
        """The name of the pod's ResourceClaim for carved slices, if it has one."""
        for claim in self.resource_claims:
            if claim.name == names.CLAIM_REFERENCE:
                return claim.resource_claim_name
        return ""

    @property
    def node_rules(self) -> NodeRules:
        affinity = self.affinity.node_affinity
        selector = tuple(sorted(self.node_selector.items()))
        return NodeRules(selector, affinity.required.node_selector_terms, affinity.preferred, self.tolerations)

    def constraints(self, namespace: str) -> Constraints:
        spread = (each for each in self.topology_spread_constraints if each.when_unsatisfiable == "DoNotSchedule")
        volume_claims = (volume.persistent_volume_claim for volume in self.volumes)
        ports = (port for container in self.lasting for port in container.ports if port.host_port)
        others = list(self._left_to_the_scheduler())
        return Constraints(
            tuple(AntiAffinity(t.pods(namespace), t.topology_key) for t in self.affinity.pod_anti_affinity.required),
            tuple(each.constraint(namespace) for each in spread),
            tuple(claim.claim_name for claim in volume_claims if claim),
            tuple(f"{port.host_port}/{port.protocol}" for port in ports if not port.host_ip),
            zlib.crc32(msgspec.json.encode(others)) if others else 0,
        )

    def _left_to_the_scheduler(self) -> Iterator[object]:
        yield from self.affinity.pod_affinity.required
        yield from (term for term in self.affinity.pod_anti_affinity.required if term.namespace_selector)
        yield from (claim for claim in self.resource_claims if claim.name != names.CLAIM_REFERENCE)
        yield from (volume.ephemeral for volume in self.volumes if volume.ephemeral)
        for container in (*self.init_containers, *self.containers):
            yield from (port for port in container.ports if port.host_ip)
            for resource, quantity in container.resources.asked.items():
                if resource not in _UNDERSTOOD and not resource.startswith(names.MIG_PREFIX):
                    yield resource, quantity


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
    start_time: datetime | None = None

    @property
    def exit_code(self) -> int:
        """The exit code of the first container that failed, or 0.

        Init containers come last, for a sidecar ends by a signal.
        """
        ends = (status.state.terminated for status in (*self.container_statuses, *self.init_container_statuses))
        return next((end.exit_code for end in ends if end and end.exit_code), 0)

    def condition(self, kind: str, status: str) -> Condition | None:
        for condition in self.conditions:
            if condition.type == kind and condition.status == status:
                return condition
        return None


class PodManifest(Record, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = PodStatus()

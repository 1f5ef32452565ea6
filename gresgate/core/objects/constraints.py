"""What a pod asks of a node besides resources and labels: anti-affinity, spread, volumes and host ports."""

from gresgate.core.objects.records import Record
from gresgate.core.objects.selectors import Requirement

Labels = tuple[tuple[str, str], ...]  # sorted, so that the replicas of a workload can share one copy


class PodSelector(Record, frozen=True, cache_hash=True):
    """Selects pods by namespace and label. With `namespaces` None, it looks in all of them."""

    namespaces: tuple[str, ...] | None
    labels: Labels = ()
    expressions: tuple[Requirement, ...] = ()

    def selects(self, namespace: str, labels: Labels) -> bool:
        if self.namespaces is not None and namespace not in self.namespaces:
            return False
        has_labels = all(label in labels for label in self.labels)
        return has_labels and all(requirement.holds(dict(labels)) for requirement in self.expressions)


class AntiAffinity(Record, frozen=True, cache_hash=True):
    """A required pod anti-affinity term."""

    pods: PodSelector
    topology_key: str


class Spread(Record, frozen=True, cache_hash=True):
    """A topology spread constraint with `whenUnsatisfiable: DoNotSchedule`."""

    pods: PodSelector
    topology_key: str
    max_skew: int = 1
    min_domains: int = 1
    honours_affinity: bool = True
    honours_taints: bool = False


class Constraints(Record, frozen=True, cache_hash=True):
    anti_affinity: tuple[AntiAffinity, ...] = ()
    spread: tuple[Spread, ...] = ()
    volumes: tuple[str, ...] = ()  # the names of PersistentVolumeClaims
    host_ports: tuple[str, ...] = ()  # such as 80/TCP; only those that are bound on every address
    # A checksum of what only kube-scheduler understands, such as pod affinity and extended resources. Its refusal of
    # one pod says nothing about a pod that differs here.
    others: int = 0

    @property
    def concern_other_pods(self) -> bool:
        return bool(self.anti_affinity or self.spread)

    def refer_to(self, namespace: str, labels: Labels) -> bool:
        """Says whether such a pod counts for their anti-affinity or their spread."""
        selectors = [term.pods for term in self.anti_affinity] + [spread.pods for spread in self.spread]
        return any(selector.selects(namespace, labels) for selector in selectors)

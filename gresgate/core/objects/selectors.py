"""Which nodes a pod or a pool accepts: labels, affinity and tolerations, by Kubernetes' own rules."""

import re
from collections.abc import Mapping
from typing import Literal

from gresgate.core.objects.node import Node, Taint
from gresgate.core.objects.records import Record

_LABEL_INTEGER = re.compile(r"[+-]?[0-9]{1,63}")
_TAINT_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")  # stricter than a label's: no plus sign and no leading zero


class Requirement(Record, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value and len(self.values) == 1:
                return _compares(value, self.operator, self.values[0], _LABEL_INTEGER)
        return False


class LabelRequirement(Requirement, frozen=True):
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]


class LabelSelector(Record, frozen=True):
    """Selects nodes by label. An empty selector selects every node."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[LabelRequirement, ...] = ()

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(r.holds(labels) for r in self.match_expressions)


class Term(Record, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def selects(self, node: Node) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(requirement.holds(node.labels) for requirement in self.match_expressions)
            and all(requirement.holds({"metadata.name": node.name}) for requirement in self.match_fields)
        )


class Preference(Record, frozen=True):
    weight: int = 0
    preference: Term = Term()


class Toleration(Record, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.key not in ("", taint.key) or self.effect not in ("", taint.effect):
            return False
        if self.operator in ("Gt", "Lt"):
            return _compares(taint.value, self.operator, self.value, _TAINT_INTEGER)
        return self.operator == "Exists" or self.value == taint.value


class NodeRules(Record, frozen=True, cache_hash=True):
    selector: tuple[tuple[str, str], ...] = ()
    required: tuple[Term, ...] = ()
    preferred: tuple[Preference, ...] = ()
    tolerations: tuple[Toleration, ...] = ()

    def allow(self, node: Node) -> bool:
        return self.select(node) and not self.untolerated(node)

    def allow_once_healthy(self, node: Node) -> bool:
        """Says whether the pod may use the node but for a cordon or NotReady.

        Those may well be over before a queued job starts.
        """
        return self.select(node) and all(taint.passing for taint in self.untolerated(node))

    def untolerated(self, node: Node) -> list[Taint]:
        return [taint for taint in node.taints if not self._tolerate(taint)]

    def select(self, node: Node) -> bool:
        return all(node.labels.get(key) == value for key, value in self.selector) and (
            not self.required or any(term.selects(node) for term in self.required)
        )

    def liking(self, node: Node) -> int:
        """Scores the node by the pod's preferred affinity."""
        return sum(wish.weight for wish in self.preferred if wish.preference.selects(node))

    def _tolerate(self, taint: Taint) -> bool:
        return taint.effect == "PreferNoSchedule" or any(t.tolerates(taint) for t in self.tolerations)


def _compares(value: str, operator: str, bound: str, integer: re.Pattern[str]) -> bool:
    """Says whether the node's value is greater (Gt) or less (Lt) than the bound. Both must be 64-bit integers."""
    if not all(integer.fullmatch(text) and -(2**63) <= int(text) < 2**63 for text in (value, bound)):
        return False
    return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)

"""What kube-scheduler's refusal of one pod says about like pods."""

import re
from dataclasses import dataclass

# Starts each of the extender's refusals, by which they are known again in the scheduler's condition.
REFUSAL_PREFIX = "gresgate: "

_SAMPLE = 100  # kube-scheduler looks at every node until it has found at least this many


@dataclass(frozen=True)
class Refusal:
    """Nodes that passed our filter and not kube-scheduler's.

    The refused pods stay with kube-scheduler, which tries them again when the cluster changes. So they show when the
    cause has gone, and no other pod has to hold a slice or a job to find that out.
    """

    pods: frozenset[str]
    nodes: frozenset[str] | None  # None for all
    message: str
    expires: float

    def covers(self, node: str) -> bool:
        return self.nodes is None or node in self.nodes

    def is_outdated_by(self, message: str) -> bool:
        return nodes_passed(message) > nodes_passed(self.message)


def nodes_passed(message: str) -> int:
    """Reads how many nodes passed kube-scheduler's own filters, for those were then refused by the extender."""
    return sum(int(count) for count in re.findall(rf"(\d{{1,9}}) {REFUSAL_PREFIX}", message))


def nodes_tainted(message: str) -> int:
    """Reads how many nodes kube-scheduler turned down for a cordon or a taint."""
    pattern = r"(\d{1,9}) node\(s\) (?:were unschedulable|had untolerated taint)"
    return sum(int(count) for count in re.findall(pattern, message.partition(" preemption: ")[0]))


def saw_every_node(message: str) -> bool:
    return nodes_passed(message) < _SAMPLE

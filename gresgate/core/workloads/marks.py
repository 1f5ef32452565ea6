"""What a pod's own labels and annotations say of its workload. The webhook has nothing else to go by."""

from collections.abc import Mapping

from gresgate.core import names
from gresgate.core.workloads.declared import DeclaredKinds

# By these labels, a pod shows that its owner runs several together. The chart's match conditions list them too.
MEMBERSHIP = (names.LWS_GROUP, names.COMPLETION_INDEX, names.KUBEFLOW_INDEX, names.KUBEFLOW_ROLE, names.RAY_GROUP)
_EXCLUSIVE = (names.JOB_SET_EXCLUSIVE, names.LWS_EXCLUSIVE, names.LWS_SUBGROUP_EXCLUSIVE)


def is_in_a_group(labels: Mapping[str, str], declared: DeclaredKinds) -> bool:
    return any(key in labels for key in (*MEMBERSHIP, *(kind.label for kind in declared.values())))


def is_leader(labels: Mapping[str, str]) -> bool:
    """Says whether the pod is the first of its Job, or of its group in a LeaderWorkerSet."""
    return labels.get(names.LWS_WORKER, labels.get(names.COMPLETION_INDEX)) == "0"


def exclusive_domains(annotations: Mapping[str, str]) -> set[str]:
    """Returns the node labels by which the pod's controller keeps its group together, and to itself."""
    return {annotations[key] for key in _EXCLUSIVE if key in annotations}


def is_placed_by_kueue(annotations: Mapping[str, str]) -> bool:
    """Says whether Kueue's topology-aware scheduling chooses the pod's node, or its rack."""
    return any(key in annotations for key in names.KUEUE_TOPOLOGY)

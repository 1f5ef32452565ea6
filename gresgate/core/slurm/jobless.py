"""GPU pods that have no Slurm job, and so must stay off Slurm's nodes.

Slurm's nodes bear a label, and such a pod gets a required node affinity against it. The API server refuses the pod
without one, and every scheduler and the kubelet obey it, so the rule holds while gresgate is down.
"""

from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.selectors import Requirement
from gresgate.core.reasons import Reason, Verdict

OFF_SLURM = Requirement(names.SLURM_LABEL, "DoesNotExist")


def of_another_scheduler(manifest: PodManifest) -> Pod:
    """Reads a pod that gresgate does not schedule. Our annotations on it count for nothing: anyone can write them."""
    return replace(
        Pod.of(manifest), needs_job=False, needs_pool=False, claim="", controller=manifest.metadata.controller
    )


def is_slurms(node: Node | None) -> bool:
    return node is not None and names.SLURM_LABEL in node.labels


def is_jobless(pod: Pod) -> bool:
    """Says whether the pod asks for a GPU or a slice, and Slurm knows nothing of it."""
    return bool(pod.demand.wants_devices or pod.demand.shared_gpus) and not pod.needs_job and not pod.finished


def is_kept_off(pod: Pod) -> bool:
    terms = [term for term in pod.rules.required if term.match_expressions or term.match_fields]
    return bool(pod.rules.required) and all(OFF_SLURM in term.match_expressions for term in terms)


def why_no_job(pod: Pod, is_tenant: bool) -> Verdict:
    namespace = pod.ref.namespace
    if not is_tenant:
        why = f"namespace {namespace} is no Slurm tenant"
    elif pod.demand.shared_gpus:
        why = f"no job can stand for {names.SHARED_GPU}"
    elif pod.controller and pod.controller.kind == "DaemonSet":
        why = "a DaemonSet's pods get none"
    else:
        why = f"when it was created, namespace {namespace} was no tenant or lacked the label {names.MANAGED}=true"
    return Verdict(Reason.NO_SLURM_JOB, f"The pod may not use the GPUs of Slurm's nodes, for it has no job: {why}")

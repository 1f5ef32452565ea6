"""Checks, by dry runs, that a GPU pod either gets a Slurm job or is kept off Slurm's nodes."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence

import msgspec

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.questions import ask, dry_run
from gresgate.commands.terminal import some
from gresgate.config import SlurmSettings
from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Resource
from gresgate.core.reasons import Reason
from gresgate.core.report.explanation import Question
from gresgate.core.slurm.jobless import is_jobless, is_kept_off, is_slurms, of_another_scheduler
from gresgate.core.slurm.nodes import NodeMap
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import KubeError
from gresgate.slurm.api import SlurmError
from gresgate.slurm.rest import RestSlurm

_UPGRADE = "Run `helm upgrade` with this release's chart and observeOnly: false, and wait for its pods."
_IS_DOWN = "See the check `webhook`. If that is ok, wait until the roll-out of the Deployment gresgate is over."


def trial_pod(resource: str, image: str = "none") -> Json:
    """Returns a small pod that asks for one device, and that Pod Security's `restricted` level admits."""
    container = {
        "name": "doctor",
        "image": image,
        "resources": {"limits": {resource: "1", "cpu": "100m", "memory": "128Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": names.WHOLE_GPUS[0], "operator": "Exists"}],
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    return {"metadata": {"generateName": "gresgate-doctor-"}, "spec": spec}


async def tenants(kube: Kube, settings: SlurmSettings) -> AsyncIterator[Finding]:
    for namespace in settings.tenants:
        yield await _tenant(kube, namespace)


async def guard(kube: Kube, settings: SlurmSettings, nodes: Sequence[Node]) -> AsyncIterator[Finding]:
    yield await _keeps_pods_off(kube, settings)
    yield await _node_labels(settings, nodes)
    unfinished = await kube.all(paths.PODS, PodManifest, fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
    pods = (Pod.of(m) if m.spec.scheduler_name in names.SCHEDULERS else of_another_scheduler(m) for m in unfinished)
    for finding in _jobless(filter(is_jobless, pods), {node.name: node for node in nodes}, settings):
        yield finding


async def _tenant(kube: Kube, name: str) -> Finding:
    namespace = await kube.find(paths.named(paths.NAMESPACES, name), Resource)
    label = f"kubectl label namespace {name} {names.MANAGED}=true --overwrite"
    if namespace is None:
        return Finding("tenants", "warning", f"{name} has no namespace", f"kubectl create namespace {name} && {label}")
    if namespace.metadata.labels.get(names.MANAGED) != "true":
        return Finding("tenants", "failure", f"Namespace {name} is not managed, so its pods get no job", label)
    verdict = (await ask(kube, name, trial_pod(names.WHOLE_GPUS[0]), Question())).verdict
    if verdict is None or verdict.reason is not Reason.SLURM_PENDING:
        return Finding("tenants", "failure", f"A GPU pod in {name} would get no job", _IS_DOWN)
    return Finding("tenants", "ok", f"A GPU pod in {name} would wait for a job")


async def _keeps_pods_off(kube: Kube, settings: SlurmSettings) -> Finding:
    if await kube.find(paths.KEEP_OFF_SLURM, Json) is None:
        return Finding("slurm-guard", "failure", "No policy keeps pods without a job off Slurm's GPUs", _UPGRADE)
    refusal = "every namespace is a tenant or exempt"
    for namespace in await kube.all(paths.NAMESPACES, Resource):
        if namespace.key in (*settings.tenants, *settings.exempt_namespaces):
            continue
        try:
            stored = await dry_run(kube, namespace.key, trial_pod(names.WHOLE_GPUS[0]))
        except KubeError as error:
            if "gresgate-keep-off-slurm" in (refusal := str(error)):
                return Finding("slurm-guard", "failure", "GPU pods outside the tenants are all refused", _IS_DOWN)
            continue  # a quota or a policy of this namespace
        if is_kept_off(Pod.of(msgspec.json.decode(stored, type=PodManifest))):
            return Finding("slurm-guard", "ok", f"A GPU pod in {namespace.key} would be kept off Slurm's nodes")
        return Finding("slurm-guard", "failure", f"A GPU pod in {namespace.key} could take Slurm's GPUs", _UPGRADE)
    return Finding("slurm-guard", "skipped", f"No dry run was possible: {refusal}", "Run this as a cluster admin.")


async def _node_labels(settings: SlurmSettings, nodes: Sequence[Node]) -> Finding:
    try:
        async with RestSlurm(settings) as api:
            theirs = NodeMap(await api.nodes(), nodes).in_slurm
    except SlurmError as error:
        return Finding(
            "slurm-node-labels", "skipped", f"Slurm did not list its nodes: {error}", "See the check `slurm`."
        )
    if bare := [node.name for node in nodes if node.name in theirs and not is_slurms(node)]:
        fix = f"The leader sets it once it reaches Slurm. Meanwhile: kubectl label node NODE {names.SLURM_LABEL}=true"
        return Finding("slurm-node-labels", "failure", f"Pods without a job can use {some(bare)}", fix)
    return Finding("slurm-node-labels", "ok", f"{len(theirs)} node(s) are labelled as Slurm's")


def _jobless(pods: Iterable[Pod], nodes: Mapping[str, Node], settings: SlurmSettings) -> Iterator[Finding]:
    found = False
    for pod in pods:
        if not (is_slurms(nodes.get(pod.node)) if pod.node else not (pod.claim or is_kept_off(pod))):
            continue
        found, exempt = True, pod.ref.namespace in settings.exempt_namespaces
        message = f"{pod.ref} on {pod.node} has a GPU of Slurm's" if pod.node else f"{pod.ref} may get a GPU of Slurm's"
        fix = f"kubectl delete pod -n {pod.ref.namespace} {pod.ref.name}"
        if pod.node:
            fix = f"Drain the node in Slurm until the pod has finished, or: {fix}"
        yield Finding("jobless-pods", "warning" if exempt else "failure", f"{message}, and has no job", fix)
    if not found:
        yield Finding("jobless-pods", "ok", "Every GPU pod on a node that is labelled as Slurm's has a job")

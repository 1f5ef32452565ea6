"""Runs one real pod through each path that the installation offers, and deletes it again."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gresgate.commands.doctor.admission import trial_pod
from gresgate.commands.doctor.findings import Finding
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Resource
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.reasons import Reason
from gresgate.core.report.advice import ADVICE
from gresgate.core.report.explanation import verdict_of
from gresgate.core.slurm.jobless import is_slurms
from gresgate.core.slurm.people import NO_USER
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import BadRequest, Denied, NotFound

_POLL_SECONDS = 0.25
_BUSY = (Reason.SLURM_PENDING, Reason.NO_SLICE_FREE, Reason.NO_GPU_FREE, Reason.LOAN_PENDING, Reason.LOANS_AT_LIMIT)


class Trial(NamedTuple):
    image: str
    seconds: float


async def run_pods(kube: Kube, settings: Settings, nodes: Sequence[Node], trial: Trial) -> AsyncIterator[Finding]:
    managed = await kube.all(paths.NAMESPACES, Resource, labelSelector=f"{names.MANAGED}=true")
    records = await kube.all(paths.GPU_NODES, GpuNode)
    wanted = list(_paths(settings, [namespace.key for namespace in managed], nodes, records))
    if not wanted:
        yield Finding("trial-pod", "skipped", "No managed namespace has a GPU to ask for", "Add a tenant or a GpuPool.")
    for namespace, resource in wanted:
        yield await _run(kube, namespace, resource, trial)
    for pool in await kube.all(paths.GPU_POOLS, GpuPool):
        if pool.spec.provision:
            fix = "Create a pod that needs it, and watch `kubectl get nodepoolclaims`."
            yield Finding("trial-pod", "skipped", f"GpuPool {pool.key} would have to buy nodes", fix)


def _paths(
    settings: Settings, managed: Sequence[str], nodes: Sequence[Node], records: Sequence[GpuNode]
) -> Iterator[tuple[str, str]]:
    """Yields the namespace and the resource of each pod to try.

    Those are each tenant's whole GPUs and slices, and outside Slurm, the slices and the agent's whole GPUs for one
    namespace each.
    """
    in_slurm = [node for node in nodes if is_slurms(node)]
    whole = [name for node in in_slurm for name in names.WHOLE_GPUS if node.allocatable.get(name)][:1]
    static = [name for node in in_slurm for name, count in node.advertised_slices.items() if count][:1]
    for namespace in managed:
        if tenant := settings.tenant(namespace):
            slices = static if tenant.mig == "Static" else _smallest_slice(records, in_slurm=True)
            gpus = _agents_gpu(records, in_slurm=True) if tenant.whole_gpus == "Agent" else whole
            yield from ((namespace, resource) for resource in (*gpus, *slices))
    others = [name for name in managed if name != settings.namespace and not settings.tenant(name)]
    for namespace in others[:1]:
        yield from ((namespace, resource) for resource in _smallest_slice(records, in_slurm=False))
    for namespace in [name for name in others if name in settings.whole_gpu_namespaces][:1]:
        yield from ((namespace, resource) for resource in _agents_gpu(records, in_slurm=False))


def _agents_gpu(records: Sequence[GpuNode], in_slurm: bool) -> list[str]:
    return [names.NVIDIA_GPU for record in records if record.spec.whole_gpus and record.spec.in_slurm is in_slurm][:1]


def _smallest_slice(records: Sequence[GpuNode], in_slurm: bool) -> list[str]:
    carving = (record for record in records if record.spec.has_slices and record.spec.in_slurm is in_slurm)
    models = (model for record in carving for model in record.status.models)
    profiles = sorted((profile for model in models for profile in model.profiles), key=lambda p: (p.size, len(p.name)))
    return [names.MIG_PREFIX + profile.name for profile in profiles[:1]]


async def _run(kube: Kube, namespace: str, resource: str, trial: Trial) -> Finding:
    subject = f"A pod in {namespace} with {resource}"
    try:
        created = await kube.create(
            paths.namespaced("v1", namespace, "pods"), trial_pod(resource, trial.image), PodManifest
        )
    except (BadRequest, Denied) as refusal:
        if NO_USER in str(refusal):
            fix = f"To have it tried, add yourself to slurm.tenants.{namespace}.users."
            return Finding("trial-pod", "skipped", f"{subject} was not tried, for you have no Slurm user there", fix)
        return Finding("trial-pod", "failure", f"{subject} was refused: {refusal}", "Mend what the refusal names.")
    ref = Pod.of(created).ref
    try:
        manifest = await _until_started(kube, created, trial.seconds)
    finally:
        with suppress(NotFound):
            await kube.delete(paths.pod(ref), uid=ref.uid)
    pod = Pod.of(manifest)
    if not pod.ours:
        return Finding("trial-pod", "failure", f"{subject} passed gresgate by", "See the check `webhook`.")
    if _has_started(manifest):
        return Finding(
            "trial-pod", "ok", f"{subject} ran on {pod.node}" + (f", as Slurm job {pod.job}" * pod.needs_job)
        )
    verdict = verdict_of(manifest, ())
    message = f"{subject} did not start in {trial.seconds:g} s: {verdict.message}"
    if verdict.reason in _BUSY:
        return Finding("trial-pod", "skipped", message, "Try again when a GPU is free, or raise --timeout.")
    fix = f"See that the nodes can run the image {trial.image}." if pod.node else ADVICE[verdict.reason]
    return Finding("trial-pod", "failure", message, fix)


async def _until_started(kube: Kube, manifest: PodManifest, seconds: float) -> PodManifest:
    """Waits for the pod to start. Returns the last state that was seen, also when the time is up."""
    with suppress(TimeoutError, NotFound):
        async with asyncio.timeout(seconds):
            while manifest.status.phase == "Pending":
                await asyncio.sleep(_POLL_SECONDS)
                manifest = await kube.get(paths.pod(Pod.of(manifest).ref), PodManifest)
    return manifest


def _has_started(manifest: PodManifest) -> bool:
    """Says whether the container ran, whatever its command then did.

    From 126 on, an exit code means that the runtime could not run it.
    """
    return manifest.status.phase in ("Running", "Succeeded") or 0 < manifest.status.exit_code < 126

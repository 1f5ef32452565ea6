"""Runs every check. One that the user's rights do not allow is skipped, and the rest go on."""

from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from gresgate.commands.doctor import admission, cluster
from gresgate.commands.doctor.findings import Finding
from gresgate.commands.doctor.nodes import gpu_nodes
from gresgate.commands.doctor.sharing import sharing
from gresgate.commands.doctor.slurm import slurm
from gresgate.commands.doctor.trial import Trial, run_pods
from gresgate.commands.installed import installed_settings
from gresgate.commands.switches import SwitchClient, installed_in, not_installed
from gresgate.config import Settings, load_settings, settings_from
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Denied, NotServed

_RIGHTS = "Run this as a cluster admin."


async def examine(
    kube: Kube, namespace: str, config: Path | None, overrides: Mapping[str, str], trial: Trial | None = None
) -> list[Finding]:
    findings = await _collect("kubernetes", cluster.kubernetes(kube))
    with TemporaryDirectory() as scratch:
        try:
            nodes = [Node.of(manifest) for manifest in await kube.all(paths.NODES, NodeManifest)]
            installed = await installed_settings(kube, namespace, overrides, Path(scratch))
            running = installed if await SwitchClient(kube, namespace).is_installed() else None
        except Denied as error:
            return [*findings, Finding("nodes", "skipped", str(error), _RIGHTS)]
        if not running and await installed_in(kube) not in (None, namespace):
            raise await not_installed(kube, namespace)
        settings = load_settings(config, overrides) if config else installed
        findings += await _collect("gpu-nodes", gpu_nodes(kube, nodes))
        findings += await _collect("webhook", cluster.service(kube, namespace))
        if running:
            findings += await _of_installation(kube, running, nodes)
        settings = settings or settings_from({"installation": "none"}, overrides)
        findings += await _collect("whole-gpus", _of_sharing(kube, settings))
        findings += await _collect("slurm", _of_slurm(kube, settings, nodes))
        if trial and running:
            findings += await _collect("trial-pod", run_pods(kube, running, nodes, trial))
        elif trial:
            findings.append(Finding("trial-pod", "skipped", "gresgate is not installed", "Install the chart."))
    return findings


async def _of_installation(kube: Kube, settings: Settings, nodes: Sequence[Node]) -> list[Finding]:
    findings = await _collect("certificate", cluster.certificate(kube, settings.namespace, settings.webhook.secret))
    if settings.slurm:
        findings += await _collect("tenants", admission.tenants(kube, settings.slurm))
        findings += await _collect("slurm-guard", admission.guard(kube, settings.slurm, nodes))
    return findings


async def _of_sharing(kube: Kube, settings: Settings) -> AsyncIterator[Finding]:
    try:
        pools, records = await kube.all(paths.GPU_POOLS, GpuPool), await kube.all(paths.GPU_NODES, GpuNode)
    except NotServed:  # the chart is not installed yet
        return
    for finding in sharing(settings, pools, records):
        yield finding


async def _of_slurm(kube: Kube, settings: Settings, nodes: Sequence[Node]) -> AsyncIterator[Finding]:
    if settings.slurm is None:
        yield Finding("slurm", "skipped", "None is configured", "To check one, give --slurm-url.")
        return
    try:
        records = await kube.all(paths.GPU_NODES, GpuNode)
    except NotServed:
        records = []
    async for finding in slurm(settings.slurm, nodes, records):
        yield finding


async def _collect(name: str, check: AsyncIterator[Finding]) -> list[Finding]:
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except Denied as error:
        findings.append(Finding(name, "skipped", str(error), _RIGHTS))
    return findings

"""Runs every check. One that the user's rights do not allow is skipped, and the rest go on."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path

from gresgate.config import Settings, load_settings, settings_from
from gresgate.console.doctor import cluster
from gresgate.console.doctor.findings import Finding
from gresgate.console.doctor.nodes import gpu_nodes
from gresgate.console.doctor.slurm import slurm
from gresgate.core.gpu_node import GpuNode
from gresgate.core.node import Node, NodeManifest
from gresgate.documents import documents_in
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Denied, NotServed

_RIGHTS = "Run this as a cluster admin."


async def examine(kube: Kube, namespace: str, config: Path | None, overrides: Mapping[str, str]) -> list[Finding]:
    findings = await _collect("kubernetes", cluster.kubernetes(kube))
    installed = await _installed_configuration(kube, namespace)
    settings = _settings(config, installed, overrides)
    try:
        nodes = [Node.of(manifest) for manifest in await kube.all(paths.NODES, NodeManifest)]
    except Denied as error:
        return [*findings, Finding("nodes", "skipped", str(error), _RIGHTS)]
    findings += await _collect("gpu-nodes", gpu_nodes(kube, nodes))
    findings += await _collect("webhook", cluster.service(kube, namespace))
    if installed:
        findings += await _collect("certificate", cluster.certificate(kube, namespace, settings.webhook.secret))
    if settings.slurm is None:
        return [*findings, Finding("slurm", "skipped", "None is configured", "To check one, give --slurm-url.")]
    carved: set[str] = set()
    with suppress(Denied, NotServed):
        carved = {record.key for record in await kube.all(paths.GPU_NODES, GpuNode) if record.spec.carve}
    return findings + await _collect("slurm", slurm(settings.slurm, nodes, carved))


async def _collect(name: str, check: AsyncIterator[Finding]) -> list[Finding]:
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except Denied as error:
        findings.append(Finding(name, "skipped", str(error), _RIGHTS))
    return findings


async def _installed_configuration(kube: Kube, namespace: str) -> str:
    with suppress(Denied):
        if stored := await kube.find(paths.named(paths.namespaced("v1", namespace, "configmaps"), "gresgate"), Json):
            return str(stored.get("data", {}).get("gresgate.yaml", ""))
    return ""


def _settings(config: Path | None, installed: str, overrides: Mapping[str, str]) -> Settings:
    """The installed configuration names files in the service's pod, which may be missing here."""
    if config:
        return load_settings(config, overrides)
    stored: Json = documents_in(installed.encode())[0] if installed else {"installation": "none"}
    stored.pop("pools", None)
    slurm_section = stored.get("slurm", {})
    if not Path(slurm_section.get("caFile", "")).is_file():
        slurm_section.pop("caFile", None)
    if "GRESGATE__SLURM__TOKEN_FILE" in overrides:
        slurm_section.pop("keyFile", None)
    return settings_from(stored, overrides)

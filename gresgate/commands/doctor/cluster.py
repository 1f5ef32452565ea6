"""Checks of Kubernetes, and of an installation if there is one."""

import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from cryptography import x509

from gresgate.commands.doctor.findings import Finding
from gresgate.commands.installed import read_secret
from gresgate.commands.questions import PROBE, asking, dry_run
from gresgate.core import names
from gresgate.core.objects.records import Resource
from gresgate.core.report.explanation import ANSWER, Question
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Denied, KubeError, NotServed

_OLDEST = (1, 34)
_EXPIRY_WARNING_DAYS, _LEASE_SECONDS = 14, 60


async def kubernetes(kube: Kube) -> AsyncIterator[Finding]:
    version = (await kube.get("/version", Json))["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        yield Finding("kubernetes", "failure", f"{version} is too old", "Upgrade to 1.34 or later.")
    else:
        yield Finding("kubernetes", "ok", version)
    try:
        await kube.get("/apis/resource.k8s.io/v1", Json)
        yield Finding("dra", "ok", "resource.k8s.io/v1 is served")
    except NotServed:
        fix = "Turn the feature gate DynamicResourceAllocation on, and take resource.k8s.io out of --runtime-config."
        yield Finding("dra", "failure", "resource.k8s.io/v1 is not served", fix)


async def service(kube: Kube, namespace: str) -> AsyncIterator[Finding]:
    logs = f"Read its logs: kubectl -n {namespace} logs deploy/gresgate -c gresgate"
    if await kube.find(paths.named(paths.WEBHOOKS, "gresgate"), Json) is None:
        yield Finding("webhook", "skipped", "gresgate is not installed", "Install the chart.")
        return
    yield await _webhook(kube, f"See that the API server can reach port 9443 of gresgate's pods. {logs}")
    lease = await kube.find(
        paths.named(paths.namespaced("coordination.k8s.io/v1", namespace, "leases"), "gresgate"), Json
    )
    spec = lease["spec"] if lease else {}
    age = (datetime.now(UTC) - datetime.fromisoformat(spec["renewTime"])).total_seconds() if spec else _LEASE_SECONDS
    if spec.get("holderIdentity") and age < _LEASE_SECONDS:
        yield Finding("leader", "ok", f"{spec['holderIdentity']} leads")
    else:
        yield Finding("leader", "failure", "No replica leads, so no pod leaves the gate", logs)


async def certificate(kube: Kube, namespace: str, secret_name: str) -> AsyncIterator[Finding]:
    secret = await read_secret(kube, namespace, secret_name)
    fix = "gresgate renews its own while it runs. For another's Secret, look at what issues it."
    try:
        expiry = x509.load_pem_x509_certificate(secret.data.get("tls.crt", b"") if secret else b"").not_valid_after_utc
    except ValueError:
        yield Finding("certificate", "failure", f"Secret {secret_name} holds no certificate", fix)
        return
    days = (expiry - datetime.now(UTC)).days
    if days >= _EXPIRY_WARNING_DAYS:
        yield Finding("certificate", "ok", f"Valid until {expiry:%Y-%m-%d}")
    else:
        yield Finding("certificate", "failure" if days < 0 else "warning", f"Valid only until {expiry:%Y-%m-%d}", fix)


async def _webhook(kube: Kube, fix: str) -> Finding:
    managed = await kube.all(paths.NAMESPACES, Resource, labelSelector=f"{names.MANAGED}=true")
    if not managed:
        fix = f"kubectl label namespace NAMESPACE {names.MANAGED}=true"
        return Finding("webhook", "warning", "No namespace is managed", fix)
    said = "nothing"
    try:
        await dry_run(kube, managed[0].key, asking(PROBE, Question("none")))
    except KubeError as refusal:
        if isinstance(refusal, Denied):
            raise
        said = str(refusal)
    if ANSWER in said:
        return Finding("webhook", "ok", f"It answers, for {len(managed)} managed namespace(s)")
    return Finding("webhook", "failure", f"A dry run met {said}", fix)

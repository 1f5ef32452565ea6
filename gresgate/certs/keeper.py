"""Keeps the Secret, the webhook's caBundle and this replica's TLS context in step.

Every replica does this. Their writes are conditional, so replicas that start together agree on one CA.
"""

import asyncio
import os
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509

from gresgate import metrics
from gresgate.certs.renewal import BUNDLE, CERTIFICATE, KEY, Files, Lives, renewed
from gresgate.cluster.cache import Cache
from gresgate.config import WebhookSettings
from gresgate.core.objects.records import Record, Resource
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube, Patch
from gresgate.kube.errors import KubeError
from gresgate.runtime.work import Work, run_all


class _Secret(Resource, frozen=True):
    data: dict[str, bytes] = {}


class _ClientConfig(Record, frozen=True):
    ca_bundle: bytes = b""


class _Webhook(Record, frozen=True):
    name: str
    client_config: _ClientConfig


class _Configuration(Resource, frozen=True):
    webhooks: tuple[_Webhook, ...] = ()


class CertificateKeeper:
    def __init__(self, kube: Kube, namespace: str, settings: WebhookSettings) -> None:
        self._kube = kube
        self._settings = settings
        self._secrets = Cache.of_one(kube, paths.namespaced("v1", namespace, "secrets"), settings.secret, _Secret)
        self._configurations = Cache.of_one(kube, paths.WEBHOOKS, settings.configuration, _Configuration)
        self._work: Work[None] = Work("certificates", self._reconcile, workers=1)
        self._serving = b""
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.ready = asyncio.Event()

    async def run(self) -> None:
        def on_change(*_: object) -> None:
            self._work.add(None)

        async with self._secrets.watching(on_change), self._configurations.watching(on_change):
            on_change()
            await run_all(self._secrets, self._configurations, self._work)

    async def _reconcile(self, _: None) -> float:
        await self._secrets.synced.wait()
        await self._configurations.synced.wait()
        secret = self._secrets.get(self._settings.secret)
        configuration = self._configurations.get(self._settings.configuration)
        if secret is None:
            raise KubeError(f"Secret {self._settings.secret} does not exist; the chart makes it, so install that again")
        published = {webhook.client_config.ca_bundle for webhook in configuration.webhooks} if configuration else set()
        settings = self._settings
        seconds = (settings.authority_seconds, settings.certificate_seconds, settings.overlap_seconds)
        lives = Lives(*(timedelta(seconds=life) for life in seconds))
        files = renewed(secret.data, settings.server_names, min(published, default=b""), datetime.now(UTC), lives)
        if not files.items() <= secret.data.items():
            patch = {"metadata": {"resourceVersion": str(secret.version)}, "data": files}
            self._secrets.absorb(await self._kube.patch(paths.named(self._secrets.path, secret.key), patch, _Secret))
        if configuration and files.get(BUNDLE) and published - {files[BUNDLE]}:
            await self._publish(configuration, files[BUNDLE])
        self._serve(files)
        return settings.overlap_seconds / 10

    async def _publish(self, configuration: _Configuration, bundle: bytes) -> None:
        webhooks = [{"name": webhook.name, "clientConfig": {"caBundle": bundle}} for webhook in configuration.webhooks]
        patch = {"metadata": {"resourceVersion": str(configuration.version)}, "webhooks": webhooks}
        await self._kube.patch(paths.named(paths.WEBHOOKS, configuration.key), patch, Json, Patch.STRATEGIC)

    def _serve(self, files: Files) -> None:
        """Gives new connections this certificate. The key stays in memory, for the file system is read-only."""
        if files[CERTIFICATE] == self._serving:
            return
        with os.fdopen(os.memfd_create("tls"), "wb", buffering=0) as chain:
            chain.write(files[CERTIFICATE] + b"\n" + files[KEY])
            path = f"/proc/self/fd/{chain.fileno()}"
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path)  # a bad pair would spoil the live context
            self.context.load_cert_chain(path)
        self._serving = files[CERTIFICATE]
        metrics.CERTIFICATE_EXPIRY.set(x509.load_pem_x509_certificate(self._serving).not_valid_after_utc.timestamp())
        self.ready.set()

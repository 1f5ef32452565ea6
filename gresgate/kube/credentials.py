"""Where the API server is and how to prove who we are, as the official client finds them."""

import asyncio
import ssl
import time
from pathlib import Path

from kubernetes import config
from kubernetes.client import Configuration

from gresgate.core.errors import Invalid

_TOKEN_SECONDS = 30  # projected tokens are replaced minutes before they expire


class Credentials:
    """With no kubeconfig, those of the pod's service account. The user's own default is never picked up."""

    def __init__(self, kubeconfig: Path | None, context: str | None = None) -> None:
        self._source = Configuration()
        try:
            if kubeconfig:
                config.load_kube_config(str(kubeconfig), context, self._source, persist_config=False)
            else:
                config.load_incluster_config(client_configuration=self._source)
            self.tls = self._tls_context()
        except Exception as error:  # the loaders let YAML, type and file errors through
            where = f"kubeconfig {kubeconfig}" if kubeconfig else "no kubeconfig was given, and this is not a pod"
            raise Invalid(f"{where}: {error}") from None
        self.server: str = self._source.host.rstrip("/")
        self.server_name: str | None = self._source.tls_server_name
        self._headers: dict[str, str] = {}
        self._read_at = float("-inf")

    async def headers(self) -> dict[str, str]:
        if time.monotonic() - self._read_at > _TOKEN_SECONDS:
            bearer = (await asyncio.to_thread(self._source.auth_settings)).get("BearerToken")  # may run a plugin
            self._headers = {"Authorization": bearer["value"]} if bearer else {}
            self._read_at = time.monotonic()
        return self._headers

    def _tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._source.ssl_ca_cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' CAs lack extensions that 3.13 demands
        if not self._source.verify_ssl:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if self._source.cert_file:
            context.load_cert_chain(self._source.cert_file, self._source.key_file)
        return context


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """Of credentials that have been loaded, and so are known to be readable."""
    if kubeconfig is None:
        return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
    contexts, current = config.list_kube_config_contexts(str(kubeconfig))
    chosen = next((entry for entry in contexts if entry["name"] == context), current)
    return str(chosen["context"].get("namespace") or "default")

"""Where the API server is and how to prove who we are, as the official client finds them."""

import asyncio
import os
import ssl
import time
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.config.kube_config import FileOrData, KubeConfigLoader, KubeConfigMerger

from gresgate.core.errors import Invalid

_TOKEN_SECONDS = 30  # projected tokens are replaced minutes before they expire


class _Pems(NamedTuple):
    authority: bytes = b""
    certificate: bytes = b""
    key: bytes = b""


class _Kubeconfig(KubeConfigLoader):  # type: ignore[misc]
    """Keeps certificates in memory. The official loader writes them to a temporary folder, which a pod may lack."""

    def _load_cluster_info(self) -> None:
        cluster, user = self._cluster, self._user
        self.host, self.tls_server_name = cluster["server"], cluster.safe_get("tls-server-name")
        self.verify_ssl = not cluster.safe_get("insecure-skip-tls-verify")
        self.pems = _Pems(
            self._pem(cluster, "certificate-authority"),
            self._pem(user, "client-certificate"),
            self._pem(user, "client-key"),
        )

    def _pem(self, section: Any, key: str) -> bytes:
        folder = self._get_base_path(self._cluster.path)
        return b64decode(FileOrData(section, key, file_base_path=folder).as_data() or "")


class Credentials:
    """The credentials of a kubeconfig, or else of the pod's service account.

    The user's own default kubeconfig is never picked up.
    """

    def __init__(self, kubeconfig: Path | None, context: str | None = None) -> None:
        self._source = Configuration()
        try:
            self.tls = self._tls_context(self._load(kubeconfig, context))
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

    def _load(self, kubeconfig: Path | None, context: str | None) -> _Pems:
        if kubeconfig is None:
            config.load_incluster_config(client_configuration=self._source)
            return _Pems(Path(self._source.ssl_ca_cert).read_bytes())
        merged = KubeConfigMerger(str(kubeconfig)).config
        if merged is None:
            raise FileNotFoundError("No configuration found")
        loader = _Kubeconfig(merged, context, config_base_path=None)
        loader.load_and_set(self._source)
        return loader.pems

    def _tls_context(self, pems: _Pems) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=pems.authority.decode("ascii", "ignore") or None)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' CAs lack extensions that 3.13 demands
        if not self._source.verify_ssl:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if self._source.cert_file:  # from a credential plugin
            context.load_cert_chain(self._source.cert_file, self._source.key_file)
        elif pems.certificate:
            with _piped(pems.certificate) as certificate, _piped(pems.key) as key:
                context.load_cert_chain(certificate, key)
        return context


@contextmanager
def _piped(content: bytes) -> Iterator[str]:
    """Gives a path from which `content` can be read once, since `ssl` takes a key only by its path."""
    read, write = os.pipe()
    try:
        with os.fdopen(write, "wb") as pipe:
            os.set_blocking(write, False)  # what is too large for a pipe fails, where it would hang
            pipe.write(content)
        yield f"/dev/fd/{read}"
    finally:
        os.close(read)


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """Returns the context's namespace. Call it once the credentials have loaded, and so are known to be readable."""
    if kubeconfig is None:
        return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
    contexts, current = config.list_kube_config_contexts(str(kubeconfig))
    chosen = next((entry for entry in contexts if entry["name"] == context), current)
    return str(chosen["context"].get("namespace") or "default")

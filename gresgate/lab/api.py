"""A blocking client for the lab's API server, for set-up, the demo and tests."""

import json
import ssl
from base64 import b64decode
from pathlib import Path
from typing import Any

import httpx

from gresgate.core.objects.pod import PodRef
from gresgate.kube import paths
from gresgate.kube.client import Json, Patch
from gresgate.lab.errors import LabError

_TOKEN_SECONDS = 365 * 86400


class ApiError(LabError):
    def __init__(self, response: httpx.Response) -> None:
        super().__init__(response.json().get("message", response.text))
        self.status = response.status_code


class Api:
    def __init__(self, kubeconfig: Path) -> None:
        self._config = json.loads(kubeconfig.read_text())
        cluster, token = self._config["clusters"][0]["cluster"], self._config["users"][0]["user"]["token"]
        self.http = httpx.Client(
            base_url=cluster["server"],
            verify=ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode()),
            headers={"Authorization": f"Bearer {token}"},
            timeout=30,
            trust_env=False,
        )

    def answers(self, path: str) -> bool:
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False

    def find(self, path: str) -> Json | None:
        response = self.http.get(path)
        return None if response.status_code == 404 else _result(response)

    def get(self, path: str, **query: str) -> Json:
        return _result(self.http.get(path, params=query))

    def items(self, path: str, **query: str) -> list[Json]:
        return list(self.get(path, **query)["items"])

    def create(self, path: str, body: Json, **query: str) -> Json:
        return _result(self.http.post(path, json=body, params=query))

    def patch(self, path: str, body: Any, how: Patch = Patch.MERGE) -> Json:
        return _result(self.http.patch(path, json=body, headers={"Content-Type": how}))

    def delete(self, path: str, **query: str) -> None:
        if (response := self.http.delete(path, params=query)).status_code != 404:
            _result(response)

    def token_for(self, namespace: str, account: str, node: str = "") -> str:
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": node}} if node else {}
        path = paths.named(paths.namespaced("v1", namespace, "serviceaccounts"), account) + "/token"
        return str(self.create(path, {"spec": {"expirationSeconds": _TOKEN_SECONDS, **bound}})["status"]["token"])

    def write_kubeconfig(self, path: Path, token: str) -> Path:
        """Writes a kubeconfig for the same cluster, as someone else."""
        write_private(path, json.dumps(self._config | {"users": [{"name": "lab", "user": {"token": token}}]}))
        return path


def pods_path(namespace: str) -> str:
    return paths.namespaced("v1", namespace, "pods")


def pod_path(namespace: str, name: str) -> str:
    return paths.pod(PodRef(namespace, name, ""))


def write_private(path: Path, content: str | bytes) -> None:
    path.touch(0o600)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _result(response: httpx.Response) -> Json:
    if not response.is_success:
        raise ApiError(response)
    return dict(response.json())

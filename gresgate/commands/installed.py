"""The configuration of the installed service, made usable where a command runs."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gresgate.config import Settings, settings_from
from gresgate.core.objects.records import Resource
from gresgate.documents import documents_in
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Denied

# Where the chart mounts each Secret, and the ConfigMap's annotation that names it.
_MOUNTS = {"/etc/gresgate-slurm": "gresgate.io/slurm-secret", "/etc/gresgate-pools": "gresgate.io/pools-secret"}


class _ConfigMap(Resource, frozen=True):
    data: dict[str, str] = {}


class Secret(Resource, frozen=True):
    data: dict[str, bytes] = {}


async def read_secret(kube: Kube, namespace: str, name: str) -> Secret | None:
    return await kube.find(paths.named(paths.namespaced("v1", namespace, "secrets"), name), Secret)


async def installed_settings(
    kube: Kube, namespace: str, overrides: Mapping[str, str], scratch: Path
) -> Settings | None:
    """Reads the ConfigMap, which outlives the release. Files of the chart's Secrets are copied into `scratch`."""
    stored = await kube.find(paths.named(paths.namespaced("v1", namespace, "configmaps"), "gresgate"), _ConfigMap)
    if stored is None or not stored.data.get("gresgate.yaml"):
        return None
    given: Json = documents_in(stored.data["gresgate.yaml"].encode())[0]
    slurm, cluster_api = given.get("slurm") or {}, (given.get("pools") or {}).get("clusterApi") or {}
    if "GRESGATE__SLURM__TOKEN_FILE" in overrides:
        slurm.pop("keyFile", None)
    for section, key in ((slurm, "tokenFile"), (slurm, "keyFile"), (slurm, "caFile"), (cluster_api, "kubeconfig")):
        if section.get(key) and (content := await _mounted(kube, stored, PurePosixPath(section[key]))):
            (copy := scratch / key).write_bytes(content)
            section[key] = str(copy)
    if not Path(slurm.get("caFile") or "").is_file():
        slurm.pop("caFile", None)
    if cluster_api.get("kubeconfig") and not Path(cluster_api["kubeconfig"]).is_file():
        del given["pools"]["clusterApi"]
    return settings_from(given, overrides)


async def _mounted(kube: Kube, stored: _ConfigMap, path: PurePosixPath) -> bytes | None:
    if name := stored.metadata.annotations.get(_MOUNTS.get(str(path.parent), "")):
        with suppress(Denied):
            secret = await read_secret(kube, stored.metadata.namespace, name)
            return secret.data.get(path.name) if secret else None
    return None

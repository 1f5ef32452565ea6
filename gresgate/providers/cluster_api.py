"""Cluster API's MachineDeployments. A machine's type is the name of its infrastructure template."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from gresgate.config import ClusterApiSettings
from gresgate.core import names
from gresgate.core.objects.records import Condition, Record, Resource
from gresgate.core.pools.cloud import CloudPool, CloudState, Operation, PoolTags
from gresgate.core.pools.shapes import PoolShape
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Conflict, Denied, KubeError, NotFound
from gresgate.providers.api import CloudError, Rejected, as_labels, node_labels, tags_in

API_VERSION = "cluster.x-k8s.io/v1beta2"
_CLUSTER = "cluster.x-k8s.io/cluster-name"
_STATES = {
    "": CloudState.CREATING,
    "ScalingUp": CloudState.CREATING,
    "ScalingDown": CloudState.RUNNING,
    "Running": CloudState.RUNNING,
    "Failed": CloudState.FAILED,
}


class _Spec(Record, frozen=True):
    replicas: int = 1


class _Status(Record, frozen=True):
    phase: str = ""
    ready_replicas: int = 0
    conditions: tuple[Condition, ...] = ()


class _Deployment(Resource, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()


class ClusterApi:
    def __init__(self, kube: Kube, settings: ClusterApiSettings) -> None:
        self._kube = kube
        self._settings = settings
        self._path = paths.namespaced(API_VERSION, settings.namespace, "machinedeployments")

    async def pools(self) -> list[CloudPool]:
        with _translating():
            found = await self._kube.all(self._path, _Deployment, labelSelector=f"{_CLUSTER}={self._settings.cluster}")
        return [_pool(deployment) for deployment in found]

    async def pool(self, name: str) -> CloudPool | None:
        with _translating():
            found = await self._kube.find(paths.named(self._path, name), _Deployment)
        return _pool(found) if found else None

    async def create(self, name: str, shape: PoolShape, tags: PoolTags) -> str:
        with _translating(), suppress(Conflict):
            version = self._settings.version or await self._version_of_cluster()
            await self._kube.send("POST", self._path, self._deployment(name, shape, tags, version))
        return ""

    async def operation(self, name: str) -> Operation:
        return Operation(done=True)

    async def delete(self, pool: CloudPool) -> None:
        with _translating(), suppress(NotFound, Conflict):  # another UID means that this one has gone
            await self._kube.delete(paths.named(self._path, pool.name), uid=pool.uid)

    async def _version_of_cluster(self) -> str:
        """Returns the oldest version in the control plane, for no node may be newer, or else the one it should have."""
        name, clusters = self._settings.cluster, paths.namespaced(API_VERSION, self._settings.namespace, "clusters")
        if (cluster := await self._kube.find(paths.named(clusters, name), Json)) is None:
            raise Rejected(f"namespace {self._settings.namespace} has no Cluster {name}")
        spec = cluster.get("spec", {})
        running = await self._version_of(spec["controlPlaneRef"]) if "controlPlaneRef" in spec else None
        if not (version := running or spec.get("topology", {}).get("version")):
            raise Rejected(f"Cluster {name} does not say which version it runs; set pools.clusterApi.version")
        return str(version)

    async def _version_of(self, control_plane: Json) -> str | None:
        group = await self._kube.get(paths.named("/apis", control_plane["apiGroup"]), Json)
        api_version, plural = group["preferredVersion"]["groupVersion"], paths.plural(control_plane["kind"])
        path = paths.named(paths.namespaced(api_version, self._settings.namespace, plural), control_plane["name"])
        status: dict[str, str] = (await self._kube.get(path, Json)).get("status", {})
        return status.get("version")

    def _deployment(self, name: str, shape: PoolShape, tags: PoolTags, version: str) -> Json:
        settings = self._settings
        selector = {_CLUSTER: settings.cluster, names.POOL_LABELS["ClusterAPI"]: name}
        machine = {
            "clusterName": settings.cluster,
            "version": version,
            "bootstrap": {"configRef": settings.bootstrap.model_dump(by_alias=True)},
            "infrastructureRef": {**settings.infrastructure.model_dump(by_alias=True), "name": shape.machine_type},
            "failureDomain": shape.zone,
            "taints": [msgspec.to_builtins(taint) | {"propagation": "Always"} for taint in shape.taints],
        }
        template = {
            "metadata": {"labels": node_labels(shape) | selector},
            "spec": {k: v for k, v in machine.items() if v},
        }
        return {
            "apiVersion": API_VERSION,
            "kind": "MachineDeployment",
            "metadata": {"name": name, "labels": {_CLUSTER: settings.cluster, **as_labels(tags)}},
            "spec": {
                "clusterName": settings.cluster,
                "replicas": shape.nodes,
                "selector": {"matchLabels": selector},
                "template": template,
            },
        }


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except KubeError as error:
        raise (Rejected if isinstance(error, Denied) else CloudError)(str(error)) from None


def _pool(deployment: _Deployment) -> CloudPool:
    metadata, status = deployment.metadata, deployment.status
    state = CloudState.STOPPING if metadata.deletion_timestamp else _STATES.get(status.phase, CloudState.UNCLEAR)
    if state is CloudState.RUNNING and status.ready_replicas < deployment.spec.replicas:
        state = CloudState.CREATING  # the phase is Running as soon as the Machines exist as objects
    problem = "; ".join(c.message for c in status.conditions if (c.type, c.status) == ("Available", "False"))
    return CloudPool(metadata.name, state, tags_in(metadata.labels), problem, metadata.uid)

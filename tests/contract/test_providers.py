"""What every provider must do: GKE's client against the stand-in, and Cluster API against the real API server."""

import asyncio
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from gresgate.config import ClusterApiSettings, GkeSettings
from gresgate.core import names
from gresgate.core.pools.cloud import CloudState, PoolTags
from gresgate.core.pools.provision import NodeTaint
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.lab.cloud.server import GkeServer
from gresgate.lab.cloud.state import CLUSTER, ZONE
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import Shape
from gresgate.lab.ports import allot_ports, is_listening
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from gresgate.providers.api import Busy, CloudError, Rejected
from gresgate.providers.cluster_api import API_VERSION, ClusterApi
from gresgate.providers.gke import Gke
from tests.support.controllers import create
from tests.support.labs import running_lab

SHAPE = PoolShape("GPU", "a3-highgpu-8g", "nvidia-h100-80gb", 8, 2, taints=(NodeTaint("team", "NoSchedule", "a"),))
TAGS = PoolTags("test", "gpus", SHAPE.hash)
DEPLOYMENTS = paths.namespaced(API_VERSION, "default", "machinedeployments")
CLUSTERS = paths.namespaced(API_VERSION, "default", "clusters")
CLUSTER_API = {
    "cluster": "workload",
    "namespace": "default",
    "version": "v1.34.3",
    "bootstrap": {"apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfigTemplate", "name": "workers"},
    "infrastructure": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "AWSMachineTemplate"},
}


async def eventually(read):
    async with asyncio.timeout(20):
        while not (result := await read()):
            await asyncio.sleep(0.02)
    return result


class NoNodes:
    async def join(self, pool, with_devices): ...

    async def leave(self, pool): ...


class GkeCloud:
    def __init__(self, port):
        self.server = GkeServer(port, NoNodes())
        self.settings = GkeSettings(cluster=CLUSTER, zone=ZONE, endpoint=f"http://127.0.0.1:{port}", anonymous=True)
        self.provider = Gke(self.settings)
        self.elsewhere = Gke(self.settings.model_copy(update={"cluster": CLUSTER + "-typo"}))

    async def hold(self, name):
        await self.server.behave(held=True, quota=100, seconds=0)

    async def finish(self, name, fail=False):
        await self.server.behave(seconds=0, sold_out=[SHAPE.machine_type] if fail else [])

    async def invent_state(self, name):
        await self.server.put((await self.server.pools())[0] | {"status": 99})


class ClusterApiCloud:
    """Plays Cluster API's controller."""

    def __init__(self, lab, kube):
        self.api = lab.api
        self.provider = ClusterApi(kube, ClusterApiSettings(**CLUSTER_API))
        self.following = ClusterApi(kube, ClusterApiSettings(**CLUSTER_API | {"version": ""}))
        self.elsewhere = ClusterApi(kube, ClusterApiSettings(**CLUSTER_API))
        self.elsewhere._path = self.elsewhere._path.replace("v1beta2", "v9")

    async def hold(self, name):
        if self.api.find(f"{DEPLOYMENTS}/{name}"):
            self.api.patch(
                f"{DEPLOYMENTS}/{name}", {"metadata": {"finalizers": ["cluster.x-k8s.io/machinedeployment"]}}
            )

    async def finish(self, name, fail=False):
        unavailable = [{"type": "Available", "status": "False", "message": "not enough resources"}] if fail else []
        status = {
            "phase": "Failed" if fail else "Running",
            "readyReplicas": 0 if fail else SHAPE.nodes,
            "conditions": unavailable,
        }
        self.api.patch(f"{DEPLOYMENTS}/{name}/status", {"status": status})
        self.api.patch(f"{DEPLOYMENTS}/{name}", {"metadata": {"finalizers": None}})

    async def invent_state(self, name):
        self.api.patch(f"{DEPLOYMENTS}/{name}/status", {"status": {"phase": "Hibernating"}})


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    pools = {
        "clusterApi": CLUSTER_API | {"version": ""},
        "pollSeconds": 0.2,
        "deleteAfterSeconds": 0.5,
        "recheckSeconds": 0.2,
    }
    with running_lab(tmp_path_factory, Shape(mig_nodes=0, values={"pools": pools})) as lab:
        for definition in yaml.safe_load_all((Path(__file__).parents[1] / "support/cluster_api.yaml").read_text()):
            lab.api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        wait_for(lambda: lab.api.answers(DEPLOYMENTS) and lab.api.answers(CLUSTERS), "Cluster API's kinds to be served")
        yield lab


@pytest.fixture
async def gke():
    port = allot_ports(["gke"])["gke"]
    cloud = GkeCloud(port)
    serving = asyncio.create_task(cloud.server.run())
    await eventually(lambda: asyncio.to_thread(is_listening, port))
    yield cloud
    serving.cancel()
    await asyncio.wait([serving])


@pytest.fixture
async def cluster_api(lab):
    async with Kube(lab.plan.kubeconfig) as kube:
        yield ClusterApiCloud(lab, kube)
    lab.api.delete(DEPLOYMENTS)
    lab.api.delete(CLUSTERS)


def create_cluster(lab, wanted=None, running=None):
    user, spec = User(lab.api, "default"), {"topology": {"version": wanted}} if wanted else {}
    if running:
        group, kind = "controlplane.cluster.x-k8s.io", "KubeadmControlPlane"
        create(user, {"apiVersion": f"{group}/v1beta2", "kind": kind, "status": {"version": running}}, name=running)
        spec["controlPlaneRef"] = {"apiGroup": group, "kind": kind, "name": running}
    create(user, {"apiVersion": API_VERSION, "kind": "Cluster", "spec": spec}, name="workload")


@pytest.fixture(params=["gke", "cluster_api"])
def cloud(request):
    return request.getfixturevalue(request.param)


async def until_state(cloud, state):
    async def found():
        pool = await cloud.provider.pool("gg-pool")
        return (pool.state if pool else None) is state and [pool]

    return (await eventually(found))[0]


async def test_a_pool_is_created_listed_with_its_tags_and_deleted_without_waiting(cloud):
    provider = cloud.provider
    assert (await provider.pool("gg-pool"), await provider.pools()) == (None, [])
    await cloud.hold("gg-pool")
    await provider.create("gg-pool", SHAPE, TAGS)
    assert (await provider.pool("gg-pool"))[:3] == ("gg-pool", CloudState.CREATING, TAGS)
    await cloud.finish("gg-pool")
    pool = await until_state(cloud, CloudState.RUNNING)
    assert await provider.pools() == [pool]
    await cloud.hold("gg-pool")
    await provider.delete(pool)
    assert (await provider.pool("gg-pool")).state is CloudState.STOPPING
    await provider.create("gg-pool", SHAPE, TAGS)
    await cloud.finish("gg-pool")
    await until_state(cloud, None)
    await provider.delete(pool)


async def test_creating_twice_makes_one_pool_and_keeps_the_first(cloud):
    await cloud.provider.create("gg-pool", SHAPE, TAGS)
    await cloud.provider.create("gg-pool", replace(SHAPE, nodes=3), TAGS._replace(hash="other"))
    assert [pool.tags for pool in await cloud.provider.pools()] == [TAGS]


async def test_a_failure_shows_with_its_cause(cloud):
    await cloud.hold("gg-pool")
    await cloud.provider.create("gg-pool", SHAPE, TAGS)
    await cloud.finish("gg-pool", fail=True)
    assert "enough resources" in (await until_state(cloud, CloudState.FAILED)).problem


async def test_a_refusal_is_told_from_an_outage(cloud):
    await cloud.hold("gg-pool")
    with pytest.raises(Rejected, match=r"quota|100"):
        await cloud.provider.create("gg-pool", replace(SHAPE, nodes=101), TAGS)


@pytest.mark.filterwarnings("ignore:Unrecognized Status")
async def test_a_state_that_is_new_is_unclear(cloud):
    await cloud.hold("gg-pool")
    await cloud.provider.create("gg-pool", SHAPE, TAGS)
    await cloud.invent_state("gg-pool")
    assert (await cloud.provider.pool("gg-pool")).state is CloudState.UNCLEAR


async def test_a_404_for_the_wrong_reason_is_no_proof_that_a_pool_has_gone(cloud):
    with pytest.raises(CloudError):
        await cloud.elsewhere.pool("gg-pool")


async def test_cluster_api_does_not_delete_a_later_pool_of_the_same_name(cluster_api):
    provider = cluster_api.provider
    await provider.create("gg-pool", SHAPE, TAGS)
    await provider.delete(first := await provider.pool("gg-pool"))
    await provider.create("gg-pool", SHAPE, TAGS)
    await provider.delete(first)
    assert await provider.pool("gg-pool")


async def test_a_machine_deployment_that_calls_itself_running_is_not_until_its_machines_are_ready(cluster_api, lab):
    await cluster_api.provider.create("gg-pool", SHAPE, TAGS)
    lab.api.patch(f"{DEPLOYMENTS}/gg-pool/status", {"status": {"phase": "Running", "readyReplicas": SHAPE.nodes - 1}})
    assert (await cluster_api.provider.pool("gg-pool")).state is CloudState.CREATING


@pytest.mark.parametrize(("running", "version"), [(None, "v1.35.0"), ("v1.34.9", "v1.34.9")])
async def test_machines_are_never_newer_than_the_clusters_control_plane(cluster_api, lab, running, version):
    create_cluster(lab, "v1.35.0", running)
    await cluster_api.following.create("gg-pool", SHAPE, TAGS)
    assert lab.api.get(f"{DEPLOYMENTS}/gg-pool")["spec"]["template"]["spec"]["version"] == version


async def test_a_cluster_that_is_missing_or_has_no_version_is_a_refusal_with_the_fix(cluster_api, lab):
    with pytest.raises(Rejected, match="has no Cluster workload"):
        await cluster_api.following.create("gg-pool", SHAPE, TAGS)
    create_cluster(lab)
    with pytest.raises(Rejected, match=r"set pools\.clusterApi\.version"):
        await cluster_api.following.create("gg-pool", SHAPE, TAGS)


@pytest.mark.parametrize("outage", ["unavailable", "dropped", "garbage"])
async def test_gke_that_is_out_says_nothing_of_a_pool(gke, outage):
    await gke.server.behave(outage=outage)
    for call in (gke.provider.pool("gg-pool"), gke.provider.pools(), gke.provider.create("gg-pool", SHAPE, TAGS)):
        with pytest.raises(CloudError) as failure:
            await call
        assert not isinstance(failure.value, Rejected)


async def test_gke_that_is_busy_is_no_failure_and_an_operation_that_is_done_may_be(gke):
    await gke.server.behave(held=True, operations_at_once=1)
    operation = await gke.provider.create("gg-pool", SHAPE, TAGS)
    assert not (await gke.provider.operation(operation)).done
    with pytest.raises(Busy):
        await gke.provider.create("gg-other", SHAPE, TAGS)
    with pytest.raises(Busy):
        await gke.provider.delete(await gke.provider.pool("gg-pool"))
    await gke.finish("gg-pool", fail=True)
    await until_state(gke, CloudState.FAILED)
    assert "GCE_STOCKOUT" in (await gke.provider.operation(operation)).error


async def test_gke_is_told_the_whole_shape(gke):
    await gke.provider.create("gg-pool", replace(SHAPE, spot=True, reservation="lender/block", secure_boot=False), TAGS)
    ((pool, config),) = [(pool, pool["config"]) for pool in await gke.server.pools()]
    assert (pool["locations"], pool["initialNodeCount"], "placementPolicy" in pool) == ([ZONE], 2, False)
    assert config["reservationAffinity"]["values"] == ["projects/lender/reservations/block"]
    assert config["taints"] == [{"key": "team", "value": "a", "effect": "NO_SCHEDULE"}]
    assert config["accelerators"][0]["acceleratorCount"] == "8"
    assert (config["spot"], config["shieldedInstanceConfig"]) == (True, {"enableIntegrityMonitoring": True})


def test_the_service_takes_a_gang_through_cluster_api_under_the_charts_rbac(lab):
    create_cluster(lab, running="v1.34.3")
    machines, user = [{"type": "p5", "gpus": 8}], User(lab.api, "mig")
    provision = {"provider": "ClusterAPI", "namespaces": ["mig"], "machines": machines, "maxNodes": 1}
    lab.api.create(paths.GPU_POOLS, gpu_pool("machines", provision=provision))
    wait_for(lambda: "status" in lab.api.get(paths.named(paths.GPU_POOLS, "machines")), "the GpuPool to be seen")
    metadata = {"name": "pod", "labels": {names.GANG: "pair", names.GANG_SIZE: "2"}}
    lab.api.create(user.path("v1", "pods"), {"metadata": metadata, "spec": {"containers": [container({"gpu": 4})]}})
    user.until_waiting("pod", Reason.POOL_PROVISIONING)
    (deployment,) = wait_for(lambda: lab.api.items(DEPLOYMENTS), "a MachineDeployment")
    template = deployment["spec"]["template"]
    assert (deployment["spec"]["replicas"], template["spec"]["infrastructureRef"]["name"]) == (1, "p5")
    status = {"allocatable": {"nvidia.com/gpu": 8, "pods": 9}, "conditions": [{"type": "Ready", "status": "True"}]}
    lab.api.create(paths.NODES, {"metadata": {"name": "machine", **template["metadata"]}, "status": status})
    assert user.until("pod", "be bound", lambda: user.node_of("pod")) == "machine"
    user.delete("pod", gracePeriodSeconds="0")
    wait_for(lambda: not lab.api.items(DEPLOYMENTS) and not lab.api.items(paths.POOL_CLAIMS), "the pool to go")

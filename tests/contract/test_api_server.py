"""What gresgate's safety rests on in an API server: the real one, and the simulation's."""

import asyncio

import pytest
from msgspec.structs import replace

from gresgate.cluster.handles import Cluster
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec
from gresgate.core.objects.node import Taint
from gresgate.core.objects.pod import PodRef
from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Conflict, Throttled
from gresgate.lab.api import pods_path
from gresgate.lab.plan import Shape
from tests.simulation.api import Api, Client
from tests.support.labs import running_lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory, Shape(mig_nodes=0)) as lab:
        lab.stop("gresgate")
        yield lab


@pytest.fixture(params=["real", "simulated"])
async def cluster(request, lab):
    if request.param == "simulated":
        yield Cluster(Client(Api()))
    else:
        async with Kube(lab.plan.kubeconfig) as kube:
            yield Cluster(kube)


async def gated_pod(cluster, name):
    spec = {
        "containers": [{"name": "c", "image": "i"}],
        "schedulerName": "none",
        "schedulingGates": [{"name": names.GATE}],
    }
    created = await cluster.kube.create(pods_path("default"), {"metadata": {"name": name}, "spec": spec}, Json)
    return await cluster.pods.read(PodRef("default", name, created["metadata"]["uid"]))


async def test_a_write_to_a_pod_holds_only_for_the_version_that_was_read(cluster):
    pods, verdict = cluster.pods, Verdict(Reason.JOB_ENDED, "over")
    stale = await gated_pod(cluster, "versions")
    pod = await pods.touch(stale)
    for write in (
        pods.touch(stale),
        pods.ungate(stale),
        pods.set_condition(stale, verdict),
        pods.steer(stale, {"a": "b"}, ()),
    ):
        with pytest.raises(Conflict):
            await write
    pod = await pods.steer(await pods.set_condition(pod, verdict), {"a": "b"}, [Taint("t", "NoSchedule")])
    assert (pod.shown, pod.rules.selector, pod.rules.tolerations[-1].key) == (verdict, (("a", "b"),), "t")
    with pytest.raises(Conflict):
        await cluster.kube.delete(paths.pod(pod.ref), uid="another")
    await cluster.kube.delete(paths.pod(pod.ref), uid=pod.key, version=pod.version)
    assert await pods.read(pod.ref) is None


async def test_a_binding_needs_the_version_lands_with_its_annotations_and_makes_deletion_graceful(cluster):
    pods = cluster.pods
    await pods.ungate(gated := await gated_pod(cluster, "binding"))
    with pytest.raises(Conflict):
        await pods.bind(gated, "nowhere", {})
    await pods.bind(await pods.read(gated.ref), "nowhere", {names.GRANTED_NODE: "here"})
    pod = await pods.read(gated.ref)
    with pytest.raises(Conflict):
        await pods.bind(pod, "elsewhere", {})
    await pods.evict(pod, Verdict(Reason.JOB_ENDED, "over"), grace=7)
    pod = await pods.read(gated.ref)
    assert (pod.node, pod.granted_node, pod.grace, pod.disrupted) == ("nowhere", "here", 7, True)
    assert pod.kill_time


async def test_a_resource_is_swapped_by_version_has_a_status_of_its_own_and_is_watched_in_order(cluster):
    kube, path = cluster.kube, paths.named(paths.GPU_NODES, "node")
    await cluster.ledger.create("node", GpuNodeSpec("first"))
    with pytest.raises(Conflict):
        await cluster.ledger.create("node", GpuNodeSpec("second"))
    first = await kube.get(path, GpuNode)
    reported = await kube.swap(path, first.version, "status", {"bootId": "1"}, GpuNode)
    for write in (
        cluster.ledger.swap(first, pool="x"),
        cluster.ledger.delete(first),
        kube.swap(path, first.version, "spec", {}, Json),
    ):
        with pytest.raises(Conflict):
            await write
    assert await kube.patch(path, {"status": {"bootId": "2"}}, GpuNode) == reported
    await cluster.ledger.delete(reported)
    events = kube.watch(paths.GPU_NODES, {}, str(first.version))
    async with asyncio.timeout(10):
        assert [(await anext(events)).type for _ in range(2)] == ["MODIFIED", "DELETED"]
    await events.aclose()


async def test_a_pod_that_a_field_selector_stops_selecting_is_deleted_to_its_watch(cluster):
    pod = await gated_pod(cluster, "selected")
    query = {"fieldSelector": "metadata.name=selected,spec.schedulerName!=other,status.phase!=Failed"}
    await cluster.pods.touch(pod)
    await cluster.kube.patch(f"{paths.pod(pod.ref)}/status", {"status": {"phase": "Failed"}}, Json)
    events = cluster.kube.watch(paths.PODS, query, str(pod.version))
    async with asyncio.timeout(10):
        assert [(await anext(events)).type for _ in range(2)] == ["MODIFIED", "DELETED"]
    await events.aclose()


async def test_an_eviction_needs_the_uid_and_the_budget_and_gives_the_grace_period(cluster):
    pods, kube, why = cluster.pods, cluster.kube, Verdict(Reason.PREEMPTED, "for another")
    await pods.ungate(await pods.patch_metadata(gated := await gated_pod(cluster, "eviction"), {"app": "guarded"}))
    await pods.bind(await pods.read(gated.ref), "nowhere", {})
    running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    await kube.patch(paths.pod(gated.ref) + "/status", {"status": running}, Json)
    budgets = paths.namespaced("policy/v1", "default", "poddisruptionbudgets")
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    await kube.create(budgets, {"metadata": {"name": "guard"}, "spec": spec}, Json)
    pod = await pods.read(gated.ref)
    for dry_run in (True, False):
        with pytest.raises(Throttled):
            await pods.request_eviction(pod, why, dry_run)
    await kube.delete(
        paths.named(budgets, "guard"), uid=(await kube.find(paths.named(budgets, "guard"), Json))["metadata"]["uid"]
    )
    with pytest.raises(Conflict):
        await pods.request_eviction(replace(pod, ref=replace(pod.ref, uid="another")), why)
    await pods.request_eviction(pod, why, dry_run=True)
    assert (await pods.read(pod.ref)).kill_time is None
    await pods.request_eviction(pod, why)
    assert (await pods.read(pod.ref)).kill_time is not None
    assert (await pods.read(pod.ref)).grace == 30

"""Admission reviews, through the route."""

import json
from base64 import b64decode

import httpx
import jsonpatch
import msgspec
import pytest
from fastapi import FastAPI

from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.objects.demand import demand_of
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod
from gresgate.lab.user import container
from gresgate.webhook.needs import Needs, needs_of
from gresgate.webhook.routes import webhook_routes
from tests.support.records import manifest

SLURM = {
    "url": "http://slurm",
    "tokenFile": "token",
    "tenants": {
        "hpc": {"user": "alice"},
        "static": {"user": "bob", "mig": "Static"},
        "shared": {"user": "carol", "wholeGpus": "Agent"},
        "shared-static": {"user": "dave", "wholeGpus": "Agent", "mig": "Static"},
    },
}
SMALL = {"1g.10gb": 1}
AMD = {"amd.com/gpu": 1}


async def review(pod, namespace="mig", **settings):
    app = FastAPI()
    app.include_router(webhook_routes(Settings(installation="test", slurm=SLURM, **settings)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://webhook") as client:
        reply = await client.post("/mutate", json={"request": {"uid": "1", "namespace": namespace, "object": pod}})
    return reply.json()["response"]


async def admitted(pod, namespace="mig", **settings):
    return jsonpatch.apply_patch(pod, json.loads(b64decode((await review(pod, namespace, **settings))["patch"])))


async def test_fields_that_gresgate_does_not_know_survive():
    pod = manifest(SMALL, future={"a/b~c": [1]}, schedulingGates=[{"name": "other", "future": 2}])
    pod["spec"]["containers"][0]["resources"]["future"] = 3
    spec = (await admitted(pod))["spec"]
    assert (spec["future"], spec["containers"][0]["resources"]["future"]) == ({"a/b~c": [1]}, 3)
    assert spec["schedulingGates"] == [{"name": "other", "future": 2}, {"name": names.GATE}]
    assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/mig-1g.10gb": 1}


async def test_a_second_call_after_another_webhook_added_containers_leaves_one_of_everything():
    pod = await admitted(manifest(SMALL), "hpc")
    pod["spec"]["containers"].insert(0, container({"cpu": 1}, "istio-proxy"))
    pod["spec"]["initContainers"] = [container(SMALL, "warm-up")]
    spec = (await admitted(pod, "hpc"))["spec"]
    assert [len(spec[key]) for key in ("schedulingGates", "resourceClaims", "tolerations")] == [1, 1, 2]
    users = {c["name"]: c["resources"].get("claims") for c in spec["containers"] + spec["initContainers"]}
    assert users == {
        "istio-proxy": None,
        **{name: [{"name": names.CLAIM_REFERENCE, "request": name}] for name in ("main", "warm-up")},
    }


@pytest.mark.parametrize(
    ("asked", "namespace", "listed", "counted"),
    [
        ({"7g.79gb": 1}, "mig", ["7g.79gb", "7g.80gb"], {"7g.80gb": 1}),
        ({"7g.79gb": 1, "7g.80gb": 2}, "hpc", ["7g.80gb"], {"7g.80gb": 3}),
        ({"7g.79gb": 1}, "mig", ["7g.79gb"], {"7g.79gb": 1}),
        ({"7g.79gb": 1}, "static", ["7g.79gb", "7g.80gb"], {"7g.79gb": 1}),
    ],
)
async def test_a_carved_slice_is_counted_under_one_spelling_that_the_scheduler_knows(asked, namespace, listed, counted):
    pod = manifest(asked, initContainers=[container(asked, "warm-up")])
    spec = (await admitted(pod, namespace, mig={"profiles": listed}))["spec"]
    for resources in (c["resources"] for c in spec["containers"] + spec["initContainers"]):
        assert {name.removeprefix(names.MIG_PREFIX): int(n) for name, n in resources["limits"].items()} == counted


async def test_a_pod_that_needs_nothing_gets_no_patch():
    assert await review(manifest({"gpu": 1, "1g.10gb": 0})) == {"uid": "1", "allowed": True, "warnings": []}


async def test_a_preset_node_narrows_every_term_of_the_affinity():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    spec = (await admitted(manifest(SMALL, nodeName="n1", affinity=affinity)))["spec"]
    narrowed = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert narrowed == [
        t | {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]} for t in terms
    ]


@pytest.mark.parametrize(
    ("pod", "fix"),
    [
        (manifest(SMALL | {"gpu": 1}), "ask for your GPUs' largest profile instead"),
        (
            manifest(SMALL, nodeSelector={"nvidia.com/gpu.product": "H100-MIG-1g.10gb"}),
            "select 'H100' and ask for nvidia.com/mig-1g.10gb",
        ),
        (manifest({"1g.10gb": "0.5"}), "devices cannot be shared"),
        (manifest(SMALL, containers="none"), "not a valid pod: Expected `array`, got `str` - at `$.spec.containers`"),
        (None, "not a valid pod"),
    ],
)
async def test_a_pod_that_cannot_work_is_refused_with_what_to_write_instead(pod, fix):
    response = await review(pod)
    assert (response["allowed"], fix in response["status"]["message"]) == (False, True)


@pytest.mark.parametrize(("namespace", "has_job"), [("shared", True), ("outside", False)])
async def test_whole_gpus_from_the_agent_come_by_a_claim_and_are_still_asked_for(namespace, has_job):
    sidecar = container({"gpu": 1}, "sidecar") | {"restartPolicy": "Always"}
    pod = manifest({"gpu": 2}, initContainers=[sidecar, container({"gpu": 1}, "warm-up"), container({"cpu": 1}, "cpu")])
    once = await admitted(pod, namespace, wholeGpuNamespaces=["outside"])
    for stored in (once, await admitted(once, namespace, wholeGpuNamespaces=["outside"])):
        spec, record = stored["spec"], Pod.of(msgspec.convert(stored, PodManifest))
        assert (spec["schedulerName"], len(spec["resourceClaims"])) == (names.WHOLE_GPU_SCHEDULER, 1)
        assert (record.gated, record.needs_whole_gpus, record.needs_job) == (True, True, has_job)
        assert record.demand == demand_of(msgspec.convert(pod, PodManifest).spec)
        users = {c["name"]: c["resources"].get("claims") for c in spec["containers"] + spec["initContainers"]}
        assert users == {
            "cpu": None,
            **{name: [{"name": names.CLAIM_REFERENCE, "request": name}] for name in ("main", "sidecar", "warm-up")},
        }


@pytest.mark.parametrize(
    ("limits", "namespace", "has_claim"),
    [({"gpu": 1}, "hpc", False), (AMD, "shared", False), (SMALL, "shared-static", False), (SMALL, "shared", True)],
)
async def test_every_other_pod_keeps_the_profile_that_counts_whole_gpus(limits, namespace, has_claim):
    spec = (await admitted(manifest(limits, schedulerName=names.WHOLE_GPU_SCHEDULER), namespace))["spec"]
    assert (spec["schedulerName"], "resourceClaims" in spec) == (names.SCHEDULER, has_claim)


async def test_a_pod_cannot_give_itself_the_profile_that_ignores_whole_gpus_or_a_grant():
    forged = {"annotations": {names.GRANT: '{"gpus": [0]}'}}
    pod = await admitted(manifest({"gpu": 1}, metadata=forged, schedulerName=names.WHOLE_GPU_SCHEDULER))
    assert (pod["spec"]["schedulerName"], pod["metadata"]["annotations"]) == ("default-scheduler", {})


async def test_a_gang_whose_gpus_come_from_the_agent_asks_for_no_pool():
    pod = msgspec.convert(manifest({"gpu": 8}, metadata={"labels": {names.POD_GROUP: "gang"}}), PodManifest)
    settings = Settings(installation="test", wholeGpuNamespaces=["outside"])
    assert needs_of(pod, "outside", "", settings, pools=None) == Needs(whole_gpus_in=("main",))


@pytest.mark.parametrize(
    ("pod", "namespace", "saying"),
    [
        (manifest(SMALL | {"gpu": 1}), "shared", "only one of the two"),
        (manifest(SMALL | {"gpu": 1}), "shared-static", "only one of the two"),
        (manifest(AMD | {"gpu": 1}), "shared", "nvidia.com/gpu and amd.com/gpu"),
        (manifest({"gpu": 10**9}), "shared", "1000000000 GPUs, and no node holds more than 128"),
        (manifest({}, containers=[container({"gpu": 1}, f"c{n}") for n in range(33)]), "shared", "33 containers"),
        (manifest({"gpu": 1}, schedulerName="volcano"), "outside", "'volcano' would bind"),
    ],
)
async def test_whole_gpus_that_the_agent_cannot_hand_out_are_refused(pod, namespace, saying):
    response = await review(pod, namespace, wholeGpuNamespaces=["outside"])
    assert (response["allowed"], saying in response["status"]["message"]) == (False, True)


async def test_slurm_annotations_that_have_no_effect_get_a_warning():
    pod = manifest(SMALL, metadata={"annotations": {"slurm.gresgate.io/qos": "high"}})
    assert "mig is no Slurm tenant" in (await review(pod))["warnings"][0]


async def test_like_pods_of_a_kueue_pod_group_have_one_role_whatever_their_claims_are_called():
    group = {"labels": {"kueue.x-k8s.io/pod-group-name": "group"}}
    pods = [await admitted(manifest(SMALL, metadata=group, nodeSelector={"zone": zone})) for zone in "aab"]
    first, second, other = (pod["metadata"]["annotations"]["kueue.x-k8s.io/role-hash"] for pod in pods)
    assert first == second != other

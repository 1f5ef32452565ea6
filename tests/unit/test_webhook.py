"""Admission reviews, through the route."""

import json
from base64 import b64decode

import httpx
import jsonpatch
import pytest
from fastapi import FastAPI

from gresgate.config import Settings
from gresgate.core import names
from gresgate.lab.user import container
from gresgate.webhook.routes import webhook_routes
from tests.support.records import manifest

SLURM = {
    "url": "http://slurm",
    "tokenFile": "token",
    "tenants": {"hpc": {"user": "alice"}, "static": {"user": "bob", "mig": "Static"}},
}
SMALL = {"1g.10gb": 1}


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
    assert [len(spec[key]) for key in ("schedulingGates", "resourceClaims", "tolerations")] == [1, 1, 1]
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
        (manifest(SMALL | {"gpu": 1}), "ask for the largest profile instead"),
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


async def test_slurm_annotations_that_have_no_effect_get_a_warning():
    pod = manifest(SMALL, metadata={"annotations": {"slurm.gresgate.io/qos": "high"}})
    assert "mig is no Slurm tenant" in (await review(pod))["warnings"][0]

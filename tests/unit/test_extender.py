"""The extender's answers, from caches that a test fills."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI

from gresgate.cluster.snapshot import Snapshot
from gresgate.core import names
from gresgate.extender.chooser import Chooser
from gresgate.extender.routes import extender_routes
from tests.support.records import carved, manifest, put_in, ready_node, slice_pod


def whole(name):
    claims = [{"name": names.CLAIM_REFERENCE, "resourceClaimName": name}]
    return manifest({"7g.80gb": 1}, name, resourceClaims=claims)


@pytest.fixture
def snapshot():
    return Snapshot(None)


@pytest.fixture
async def ask(snapshot):
    chooser, app = Chooser(snapshot), FastAPI()
    app.include_router(extender_routes(chooser, None))
    running = asyncio.create_task(chooser.run())
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://extender") as client:

        async def ask(route, **arguments):
            await asyncio.sleep(0)
            return (await client.post(route, json=arguments)).json()

        yield ask
    running.cancel()


def sync(snapshot, *pods):
    contents = {snapshot.nodes: map(ready_node, "ab"), snapshot.gpu_nodes: map(carved, "ab"), snapshot.pods: pods}
    for cache in snapshot.caches:
        for record in contents.get(cache, ()):
            put_in(cache, record)
        cache.synced.set()


async def test_nothing_is_answered_from_caches_that_have_not_synced(ask):
    assert "not synced" in (await ask("/filter", Pod=whole("pod"), NodeNames=["a"]))["Error"]
    assert "not synced" in (await ask("/bind", PodName="a", PodNamespace="a", PodUID="a", Node="a"))["Error"]
    victims = {"a": {"Pods": [{"UID": "victim"}]}}
    assert await ask("/preempt", Pod=whole("pod"), NodeNameToMetaVictims=victims) == {"NodeNameToMetaVictims": {}}


async def test_filter_holds_its_choice_until_the_bind(ask, snapshot):
    sync(snapshot)
    answers = [await ask("/filter", Pod=whole(name), NodeNames=["a", "b"]) for name in ("1", "1", "2", "3")]
    assert [answer["NodeNames"] for answer in answers] == [["a"], ["a"], ["b"], []]
    assert answers[-1]["FailedAndUnresolvableNodes"] == dict.fromkeys("ab", "gresgate: no room for 7g.80gb")


async def test_a_pod_that_the_webhook_never_saw_gets_no_node(ask, snapshot):
    sync(snapshot)
    answer = await ask("/filter", Pod=manifest({"1g.10gb": 1}), NodeNames=["a"])
    assert (answer["NodeNames"], "not admitted" in answer["FailedAndUnresolvableNodes"]["a"]) == ([], True)


async def test_preemption_is_vetoed_where_it_would_not_help_or_would_evict_one_of_our_pods(ask, snapshot):
    sync(snapshot, slice_pod({"1g.10gb": 1}, "ours"))
    victims = {node: {"Pods": [{"UID": uid}]} for node, uid in (("a", "plain"), ("b", "ours"), ("no-gpus", "plain"))}
    answer = await ask("/preempt", Pod=whole("pod"), NodeNameToMetaVictims=victims)
    assert answer == {"NodeNameToMetaVictims": {"a": victims["a"]}}

"""Binding beside other writers, from caches that a test fills and an API server that it plays."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gresgate.cluster.snapshot import Snapshot
from gresgate.extender.allotter import Allotter
from gresgate.extender.binder import Binder
from gresgate.extender.choice import Unfit
from gresgate.extender.chooser import Chooser
from gresgate.kube.errors import Conflict
from tests.support.records import carved, put_in, ready_node, slice_pod

NODES = [f"node-{number}" for number in range(20)]


class Api:
    """Holds one pod and the GpuNodes, and refuses a Binding of an outdated version as the API server does."""

    def __init__(self, snapshot):
        self.snapshot, self.pod = snapshot, None

    async def read(self, _ref):
        return self.pod

    async def bind(self, pod, node, _annotations):
        if pod.version != self.pod.version:
            raise Conflict("the pod has changed")
        self.pod = replace(pod, node=node)

    async def swap(self, record, allocations):
        await asyncio.sleep(0)
        metadata = replace(record.metadata, resource_version=str(record.metadata.version + 1))
        spec = replace(record.spec, allocations=tuple(allocations))
        put_in(self.snapshot.gpu_nodes, replace(record, metadata=metadata, spec=spec))


@pytest.fixture
def cluster():
    snapshot = Snapshot(None)
    for node in NODES:
        put_in(snapshot.nodes, ready_node(node))
        put_in(snapshot.gpu_nodes, carved(node))
    for cache in snapshot.caches:
        cache.synced.set()
    api = Api(snapshot)
    return SimpleNamespace(snapshot=snapshot, pods=api, ledger=api)


@pytest.fixture
async def chooser(cluster):
    chooser = Chooser(cluster.snapshot)
    running = asyncio.create_task(chooser.run())
    await asyncio.sleep(0)
    yield chooser
    running.cancel()


async def test_a_pod_is_bound_with_one_slice_though_the_scheduler_has_just_nominated_it(cluster, chooser):
    """From 1.35, kube-scheduler writes nominatedNodeName right before it binds a pod that has a claim."""
    cached = slice_pod({"7g.80gb": 1})
    put_in(cluster.snapshot.pods, cached)
    cluster.pods.pod = replace(cached, version=cached.version + 1)
    await Binder(cluster, chooser, None, "ours").bind(cached.ref, "node-0")
    assert cluster.pods.pod.node == "node-0"
    assert [allocation.pod for allocation in cluster.snapshot.gpu_nodes.get("node-0").spec.allocations] == [cached.ref]


async def test_the_allotter_keeps_nothing_for_a_node_once_its_writes_are_over(cluster, chooser):
    async def allot(name, node):
        with suppress(Unfit):
            await allotter.allot(slice_pod({"7g.80gb": 1}, name), node)
            return node

    allotter = Allotter(cluster, chooser)
    burst = asyncio.gather(*(allot(f"{node}-{number}", node) for node in (*NODES, "gone") for number in range(3)))
    await asyncio.sleep(0)
    assert set(allotter._turns) >= set(NODES)
    assert list(filter(None, await burst)) == NODES
    assert (dict(allotter._turns), dict(allotter._next)) == ({}, {})

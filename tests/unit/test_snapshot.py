"""A pod and its allocation are cached with one copy of their names, whichever is read first."""

import pytest
from msgspec.structs import replace

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.mig.gpu_node import Place
from tests.support.records import allocations_for, carved, put_in, slice_pod


def bound():
    return slice_pod({"1g.10gb": 1}, nodeName="node")


def ledger_with(pod):
    return carved(allocations=allocations_for(pod, [Place("node/0", "1g.10gb", 0, 1)]))


def cached(pod, record, pod_first):
    snapshot = Snapshot(None)
    steps = [(snapshot.pods, pod), (snapshot.gpu_nodes, record)]
    for cache, each in steps if pod_first else reversed(steps):
        put_in(cache, each)
    return snapshot.pods.get(pod.key), snapshot.gpu_nodes.get(record.key)


@pytest.mark.parametrize("pod_first", [True, False])
def test_a_pod_and_its_allocation_share_their_names(pod_first):
    pod, record = cached(bound(), ledger_with(bound()), pod_first)
    assert (pod, record) == (bound(), ledger_with(bound()))
    (allocation,) = record.spec.allocations
    assert allocation.pod is pod.ref
    assert allocation.claim is pod.claim


@pytest.mark.parametrize("pod_first", [True, False])
@pytest.mark.parametrize("other", [{"claim": "other"}, {"ref": replace(bound().ref, name="other")}])
def test_names_that_differ_are_kept_as_they_were_read(pod_first, other):
    record = ledger_with(replace(bound(), **other))
    assert cached(bound(), record, pod_first) == (bound(), record)

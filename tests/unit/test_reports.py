"""What `explain` and `status` say of a pod and of a node."""

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import Place, Slice
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.explanation import verdict_of, why_deleted
from gresgate.core.report.overview import node_row
from gresgate.core.report.shortage import shortage
from tests.support.records import allocations_for, carved, inventory_of, manifest, ready_node, slice_pod

BOUND, DELETED = {"nodeName": "a"}, {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def condition(kind, status, reason=""):
    return {"conditions": [{"type": kind, "status": status, "reason": reason, "message": "why"}]}


@pytest.mark.parametrize(
    ("metadata", "spec", "status", "reason"),
    [
        (DELETED, BOUND, {"phase": "Failed"}, Reason.FINISHED),
        (DELETED, BOUND, {}, Reason.TERMINATING),
        (DELETED, BOUND, condition("DisruptionTarget", "True", Reason.JOB_ENDED), Reason.JOB_ENDED),
        (DELETED, BOUND, condition("DisruptionTarget", "True", "EvictionByEvictionAPI"), Reason.TERMINATING),
        ({}, BOUND, condition("Ready", "True"), Reason.RUNNING),
        ({}, BOUND, condition("Ready", "False"), Reason.STARTING),
        ({}, {}, condition(names.ADMITTED, "False", Reason.SLURM_PENDING), Reason.SLURM_PENDING),
        ({}, {}, condition(names.ADMITTED, "False", "OfALaterVersion"), Reason.UNSCHEDULABLE),
        ({}, {"schedulingGates": [{"name": names.GATE}]}, {}, Reason.NOT_SEEN),
        ({}, {"schedulingGates": [{"name": "example.com/quota"}]}, {}, Reason.OTHER_GATE),
        ({}, {}, condition("PodScheduled", "False", "Unschedulable"), Reason.UNSCHEDULABLE),
        ({}, {}, {}, Reason.ADMITTED),
    ],
)
def test_a_pod_has_one_reason(metadata, spec, status, reason):
    pod = manifest({"gpu": 1}, metadata=metadata, **spec) | {"status": status}
    assert verdict_of(msgspec.convert(pod, PodManifest), []).reason is reason


def test_a_pod_that_has_gone_is_explained_by_the_last_event_that_ends_a_pod():
    events = [(Reason.SLICE_LOST, "earlier"), (Reason.JOB_ENDED, "time limit"), ("Killing", "stopping")]
    assert why_deleted(events) == Verdict(Reason.JOB_ENDED, "The pod was deleted: time limit")
    assert why_deleted(events[2:]) is None


def holding(*starts):
    """A node with one GPU, of which a 1g slice is allotted at each of these slots."""
    places = [Place("node/0", "1g.10gb", start, 1) for start in starts]
    return carved(allocations=allocations_for(slice_pod({"1g.10gb": len(starts)}, "holder"), places))


@pytest.mark.parametrize(
    ("limits", "why"),
    [
        ({"1g.10gb": 1}, ""),
        ({"3g.40gb": 1}, "3g.40gb needs 4 slot(s) in a row, starting at slot 0 or 4; the emptiest GPU has 6 free"),
        ({"2g.20gb": 2}, "Each slice fits somewhere, but not all on one node"),
    ],
)
def test_a_shortage_says_what_is_free_and_why_that_is_not_enough(limits, why):
    free, said = shortage(slice_pod(limits), inventory_of(holding(0, 4)))
    assert (free["1g.10gb"], free["2g.20gb"], "3g.40gb" in free, said) == (5, 1, False, why)


def test_slices_on_nodes_that_the_pod_may_not_use_are_not_called_free():
    assert shortage(slice_pod({"1g.10gb": 1}, nodeSelector={"name": "other"}), inventory_of(carved())) == ({}, "")


def test_a_node_shows_each_slice_in_its_stage_of_life():
    def piece(start, **fields):
        return Slice("node/0", "1g.10gb", start, 1, **fields)

    record = holding(2, 1, 0)
    pieces = piece(1, pod_uid="holder"), piece(2, pod_uid="holder", prepared=True), piece(3, pod_uid="gone"), piece(4)
    (gpu,) = node_row(replace(record, status=replace(record.status, slices=pieces)), ready_node()).gpus
    assert [row.state for row in gpu.slices] == ["allotted", "carved", "in use", "leaving", "foreign"]
    assert [row.owner for row in gpu.slices] == ["team/holder"] * 3 + [""] * 2


@pytest.mark.parametrize(
    ("node", "problem"), [(ready_node(), ""), (None, "its Node is gone"), (ready_node(cordoned=True), "it is cordoned")]
)
def test_a_node_shows_why_it_takes_no_pods(node, problem):
    assert node_row(carved(), node).problem == problem

"""What `explain` and `status` say of a pod and of a node."""

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import LoanState, Place, Slice, SlurmGpus
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.explanation import verdict_of, why_deleted
from gresgate.core.report.loans import holdings_of, is_due_back
from gresgate.core.report.overview import loan_rows, node_row
from gresgate.core.report.shortage import most_free_gpus, shortage
from tests.support.records import allocations_for, carved, inventory_of, manifest, ready_node, slice_pod
from tests.support.sharing import SLURMD_STARTED, gpu_pod, loan_on, shared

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


def changed(record, gpu=None, spec=None, **status):
    """The record with these changes to its first GPU, its spec and its status."""
    gpus = replace(record.status.gpus[0], **gpu or {}), *record.status.gpus[1:]
    return replace(record, spec=replace(record.spec, **spec or {}), status=replace(record.status, gpus=gpus, **status))


def on_loan(slices):
    places = [Place("node/0", "1g.10gb", start, 1) for start in range(slices)]
    return tuple(replace(a, job=100) for a in allocations_for(slice_pod({"1g.10gb": slices}, "holder"), places))


@pytest.mark.parametrize(
    ("record", "problem", "lends", "saying"),
    [
        (shared("node"), "", True, "it lends GPUs"),
        (changed(shared("node"), epilog_ran_since=0), "", True, "once its Epilog has been seen to run"),
        (
            changed(shared("node"), spec={"epilog_tried_since": SLURMD_STARTED}, epilog_ran_since=0),
            *("", False, "the fence, does not run there"),
        ),
        (changed(shared("node"), spec={"slurm": SlurmGpus(4)}), "", False, "runs no slurmd"),
        (shared("node", minors=[1, 0, 2, 3]), "set gpuOrder", False, ""),
        (shared("node", on_demand=False), "", False, ""),
    ],
)
def test_a_node_shows_whether_it_lends_and_why_not(record, problem, lends, saying):
    row = node_row(record, ready_node())
    assert (problem in row.problem, row.lends, saying in row.lending) == (True, lends, True)
    assert (bool(row.problem), bool(row.lending)) == (bool(problem), bool(saying))


def test_a_gpu_shows_its_use_and_its_index_in_slurm():
    whole = tuple(replace(a, job=7) for a in allocations_for(gpu_pod("train"), [Place.whole("node/1")]))
    spec = {"allocations": on_loan(1) + whole, "loans": (loan_on("node/0"), loan_on("node/2", 101))}
    record = changed(shared("node", minors=[3, 2, 1, 0], order="DeviceFile"), {"whole": False}, spec)
    gpus = node_row(record, ready_node()).gpus
    assert [(gpu.use, gpu.job, gpu.slurm_index) for gpu in gpus] == [
        *(("Slices", 100, 3), ("Pod", 7, 2), ("Loan", 101, 1), ("Slurm", None, 0))
    ]
    assert [(row.owner, row.size) for row in gpus[1].slices] == [("team/train", 8)]


@pytest.mark.parametrize(
    ("loan", "slices", "gpu", "note", "is_due"),
    [
        ({"state": LoanState.GRANTED}, 0, {}, "waits for the agent's fence", False),
        ({}, 0, {"fixed": "in use"}, "waits for the agent to turn MIG on; in use", False),
        ({}, 2, {"whole": False}, "", False),
        ({}, 0, {"whole": False}, "is idle", False),
        ({}, 1, {"whole": False, "fixed": "it needs a reset"}, "it needs a reset", False),
        ({}, 0, {"whole": False, "fixed": "it needs a reset"}, "is idle; it needs a reset", True),
        ({"state": LoanState.RETURNING}, 0, {"whole": False}, "waits for the agent to turn MIG off", True),
        (
            {"state": LoanState.RETURNING, "ended": "is TIMEOUT"},
            *(1, {"whole": False}, "its job is TIMEOUT; waits for its pods to stop", True),
        ),
    ],
)
def test_a_loan_shows_what_it_waits_for(loan, slices, gpu, note, is_due):
    spec = {"loans": (loan := loan_on("node/0", **loan),), "allocations": on_loan(slices)}
    record = changed(shared("node"), gpu, spec, fenced=(loan.attempt,))
    (row,) = loan_rows(record)
    assert (row.gpu, row.slices, row.note, is_due_back(loan, record)) == (0, slices, note, is_due)


def test_a_pod_is_told_when_the_loan_under_its_slices_ends():
    record = changed(shared("node"), spec={"loans": (loan_on("node/0", end_time=86400),), "allocations": on_loan(2)})
    told = "2 x 1g.10gb on GPU 0, which Slurm job 100 has borrowed until 1970-01-02 00:00 UTC"
    assert (holdings_of("holder", record), holdings_of("other", record)) == ((told,), ())


def test_whole_gpus_are_called_free_only_on_one_node_that_the_pod_may_use():
    outside = (shared(name, gpus, in_slurm=False) for name, gpus in (("a", 2), ("b", 3)))
    assert most_free_gpus(gpu_pod("pod"), inventory_of(*outside, shared("slurms", 8))) == 3

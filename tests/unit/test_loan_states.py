"""A loan's way through its states, and the jobs that serve the plan's requests."""

import pytest
from msgspec.structs import replace

from gresgate.core.mig.gpu_node import LoanState as State
from gresgate.core.mig.gpu_node import Place
from gresgate.core.objects.pod import PodRef
from gresgate.core.scheduling.loan_requests import excluded_for, pair_up
from gresgate.core.scheduling.plan import LoanRequest
from gresgate.core.slurm.jobs import LOAN, Gone, Job, Tag, Unknown
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.loans import (
    advanced,
    granted_loan,
    is_handed_back,
    may_have_missed_the_epilog,
    why_cut_short,
    why_loan_is_lost,
    why_no_loan,
)
from gresgate.core.slurm.nodes import NodeMap, SlurmNode
from tests.support.records import allocations_for, ready_node, slice_pod
from tests.support.sharing import loan_on, shared

TAG = Tag("test", PodRef("gresgate", LOAN, "uid-100"))
RUNNING = Job(100, ("RUNNING",), tag=TAG, nodes=("a",), gpus={"a": (1,)})
POD = slice_pod({"1g.10gb": 1})
NODES = NodeMap({name: SlurmNode(name) for name in "abc"}, map(ready_node, "abc"))


def ledger(loan, fenced=True, slices=False, boot_id="boot"):
    record = shared("a")
    allocations = tuple(replace(a, job=loan.job) for a in allocations_for(POD, [Place(loan.gpu, "1g.10gb", 0, 1)]))
    spec = replace(record.spec, loans=(loan,), allocations=allocations * slices)
    return replace(record, spec=spec, status=replace(record.status, boot_id=boot_id, fenced=(loan.attempt,) * fenced))


@pytest.mark.parametrize(
    ("before", "node", "job", "unwanted", "after"),
    [
        (State.GRANTED, {}, RUNNING, False, State.OPEN),
        (State.GRANTED, {"fenced": False}, RUNNING, False, State.GRANTED),
        (State.GRANTED, {}, Unknown("down"), False, State.GRANTED),
        (State.GRANTED, {}, replace(RUNNING, states=("RUNNING", "CONFIGURING")), False, State.GRANTED),
        (State.OPEN, {}, Unknown("down"), False, State.OPEN),
        (State.OPEN, {}, RUNNING, True, State.RETURNING),
        (State.OPEN, {"slices": True}, RUNNING, True, State.OPEN),
        (State.OPEN, {"boot_id": "next"}, RUNNING, False, State.RETURNING),
        (State.RETURNING, {}, RUNNING, False, State.RETURNING),
    ],
)
def test_a_loan_opens_only_behind_its_fence_and_returns_only_when_empty(before, node, job, unwanted, after):
    loan = loan_on("a/1", state=before)
    assert advanced(loan, ledger(loan, **node), job, unwanted) == replace(loan, state=after)


@pytest.mark.parametrize(
    ("job", "how"),
    [
        (replace(RUNNING, states=("CANCELLED", "COMPLETING")), "is CANCELLED+COMPLETING"),
        (replace(RUNNING, states=("TIMEOUT",)), "is TIMEOUT"),
        (replace(RUNNING, states=("SUSPENDED",)), "is SUSPENDED"),
        (replace(RUNNING, preempted=True), "is being preempted"),
        (replace(RUNNING, restarts=1), "was requeued"),
        (replace(RUNNING, tag=None), "is no longer known to Slurm"),
        (Gone(), "is no longer known to Slurm"),
    ],
)
def test_a_loan_that_slurm_ends_takes_its_pods_with_it(job, how):
    loan = loan_on("a/1")
    assert why_loan_is_lost(POD, ledger(loan, slices=True)) is None
    loan = advanced(loan, ledger(loan, slices=True), job, False)
    assert loan.state is State.RETURNING
    assert why_loan_is_lost(POD, ledger(loan, slices=True)).message.endswith(f"the pod's GPU, {how}")
    assert may_have_missed_the_epilog(loan) == ("no longer known" in how)


@pytest.mark.parametrize(
    ("state", "fenced", "slices", "may_end"),
    [
        (State.RETURNING, False, False, True),
        (State.RETURNING, True, False, False),
        (State.RETURNING, False, True, False),
        (State.GRANTED, False, False, False),
    ],
)
def test_the_job_may_be_cancelled_only_once_the_fence_is_down(state, fenced, slices, may_end):
    loan = loan_on("a/1", state=state)
    assert is_handed_back(loan, ledger(loan, fenced, slices)) == may_end


def test_a_job_becomes_a_loan_only_if_its_gpu_is_certain():
    assert granted_loan(RUNNING, "loans", shared("a", minors=[3, 2, 1, 0], order="DeviceFile"), "new").gpu == "a/2"
    assert granted_loan(RUNNING, "loans", shared("a", minors=[3, 2, 1, 0]), "new") is None
    assert granted_loan(replace(RUNNING, gpus={}), "loans", shared("a"), "new") is None


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (replace(RUNNING, states=("PENDING",), nodes=()), ""),
        (replace(RUNNING, states=("SUSPENDED",)), "it is SUSPENDED"),
        (replace(RUNNING, gpus={}), "it is not certain which GPU of node a it has"),
    ],
)
def test_a_job_that_is_no_loan_is_given_up_unless_it_is_pending(job, why):
    assert granted_loan(job, "loans", shared("a"), "new") is None
    assert why_no_loan(job) == why


@pytest.mark.parametrize(
    ("asked", "seconds", "is_cut"),
    [(None, 365 * 86400, False), (None, 3600, True), ("2h", 3600, True), ("1h", 3600, False)],
)
def test_a_loan_that_is_shorter_than_was_asked_for_is_noticed(asked, seconds, is_cut):
    job = replace(RUNNING, start_time=1000, end_time=1000 + seconds)
    assert bool(why_cut_short(job, LoanSettings(user="loans", timeLimit=asked))) == is_cut


def pending(job_id, excluded, reason="Resources"):
    return Job(job_id, ("PENDING",), excluded=frozenset(excluded), reason=reason)


def test_a_job_tries_its_first_choice_until_slurm_has_looked_at_it():
    request = LoanRequest(frozenset("ab"), "b")
    assert excluded_for(request, None, NODES) == set("ac")
    assert excluded_for(request, pending(1, "ac", "None"), NODES) == set("ac")
    assert excluded_for(request, pending(1, "ac"), NODES) == set("c")


def test_jobs_keep_their_requests_and_the_youngest_is_left_over():
    on_a, on_b = LoanRequest(frozenset("a")), LoanRequest(frozenset("b"))
    jobs = pending(1, "ac"), pending(2, ""), pending(3, "")
    assert pair_up([on_a, on_b], jobs, NODES) == ([(on_a, jobs[1]), (on_b, jobs[0])], [jobs[2]])
    assert pair_up([on_a], [], NODES) == ([(on_a, None)], [])

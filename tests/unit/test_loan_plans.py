"""Stories of what the cycle borrows from Slurm, and what it gives back."""

import pytest
from msgspec.structs import replace

from gresgate.core.mig.gpu_node import LoanState, SlurmGpus
from gresgate.core.objects.pod import Grant
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.plan import LoanRequest
from gresgate.core.scheduling.queue import Borrower
from tests.support.records import carved
from tests.support.sharing import SLURMD_STARTED, SharedStory, in_tenant, shared
from tests.support.stories import MEDIUM, SMALL, WHOLE, pod

HOUR = 3600


def small_pods(count):
    return [pod(f"pod-{number:02}", SMALL) for number in range(count)]


def anywhere(*nodes):
    return LoanRequest(frozenset(nodes))


@pytest.mark.parametrize(("pods", "loans"), [(1, 1), (7, 1), (8, 2), (15, 3)])
def test_slices_are_packed_onto_as_few_loans_as_hold_them(pods, loans):
    story = SharedStory(shared("a"), shared("b"))
    story.borrow(*small_pods(pods))
    assert set(story.cycle().values()) == {Reason.LOAN_PENDING}
    assert story.plan.borrow == [anywhere("a", "b")] * loans


def test_a_pod_whose_job_has_not_started_has_nothing_borrowed():
    story = SharedStory(shared("a"))
    story.borrow(waiting := pod("held", SMALL))
    story.state.report(waiting.key, Verdict(Reason.SLURM_PENDING, "Slurm job 7 is PENDING (AssocGrpGRES)"))
    assert story.cycle() == {"held": Reason.SLURM_PENDING}
    assert story.plan.borrow == []


def test_a_loan_is_tried_first_where_the_pods_job_runs():
    story = SharedStory(shared("a"), shared("b"))
    story.borrow(pod("one", SMALL), node="b")
    story.cycle()
    assert story.plan.borrow == [LoanRequest(frozenset("ab"), "b")]


def test_a_loan_that_is_switching_counts_and_takes_pods_once_mig_is_on():
    story = SharedStory(shared("a"), shared("b"))
    story.borrow(*small_pods(8))
    story.lend("b", 2, switched=False)
    story.cycle()
    assert (len(story.plan.borrow), story.plan.room) == (1, {})
    assert "MIG is being turned on" in story.verdict("pod-00").message
    story.change_gpu("b", 2, whole=False)
    story.cycle()
    assert story.plan.room == {f"pod-{number:02}": "b" for number in range(7)}
    assert len(story.plan.borrow) == 1


def test_a_pod_that_may_not_move_borrows_on_its_own_node_though_another_has_room():
    story = SharedStory(shared("a"), shared("b"))
    story.lend("b", 0)
    story.borrow(pod("stays", SMALL), node="a", may_move=False)
    story.borrow(pod("moves", SMALL), node="a")
    story.cycle()
    assert (story.plan.borrow, story.plan.room) == ([LoanRequest(frozenset("a"), "a")], {"moves": "b"})


def test_room_on_a_carved_node_outside_slurm_is_none_for_a_pod_that_needs_a_job():
    story = SharedStory(shared("a"), carved("outside", 1))
    story.borrow(pod("one", SMALL), node="a")
    story.cycle()
    assert (story.plan.borrow, story.plan.room) == ([LoanRequest(frozenset("a"), "a")], {})


def test_a_pod_that_can_borrow_nowhere_is_told_of_the_node_that_came_closest():
    story = SharedStory(shared("a"), shared("b"))
    story.change_ledger("b", slurm=SlurmGpus(4))
    story.borrow(pod("one", SMALL, nodeSelector={"kubernetes.io/hostname": "b"}))
    assert story.cycle() == {"one": Reason.NO_LOAN_POSSIBLE}
    assert "Node b cannot: it lends no GPU" in story.verdict("one").message


def test_the_gpus_of_one_pod_are_borrowed_on_one_node_and_the_first_is_kept_meanwhile():
    story = SharedStory(shared("a"), shared("b"), idleSeconds=5)
    story.borrow(pod("two", {"7g.80gb": 2}))
    story.cycle()
    assert story.plan.borrow == [anywhere("a")] * 2
    story.lend("a", 0)
    story.cycle()
    story.cycle(after=60)
    assert (story.plan.borrow, story.plan.give_back) == ([anywhere("a")], {})


def test_max_gpus_counts_loans_that_run_that_wait_and_that_are_being_returned():
    story = SharedStory(shared("a"), maxGpus=3)
    story.lend("a", 0)
    story.lend("a", 1, state=LoanState.RETURNING)
    story.borrow(*(pod(name, WHOLE) for name in "xyz"))
    assert story.cycle() == {"x": Reason.LOAN_PENDING, "y": Reason.LOAN_PENDING, "z": Reason.LOANS_AT_LIMIT}
    assert len(story.plan.borrow) == 1
    assert "maxGpus, 3" in story.verdict("z").message


def test_nothing_is_borrowed_for_a_pod_that_needs_more_than_max_gpus():
    story = SharedStory(shared("a"), maxGpus=1)
    story.borrow(pod("two", {"7g.80gb": 2}))
    assert (story.cycle(), story.plan.borrow) == ({"two": Reason.LOANS_AT_LIMIT}, [])


def test_no_more_loans_are_asked_for_than_there_are_gpus():
    story = SharedStory(shared("a", gpus=2))
    story.borrow(*(pod(name, WHOLE) for name in "xyz"))
    assert (story.cycle()["z"], len(story.plan.borrow)) == (Reason.LOANS_AT_LIMIT, 2)


def test_a_loan_goes_back_idle_seconds_after_its_last_slice():
    story = SharedStory(shared("a"), idleSeconds=5)
    attempt = story.lend("a", 0)
    story.start(in_tenant(pod("one", SMALL), "a", Grant()))
    story.cycle(after=100)
    assert story.plan.idle_since == {}
    story.delete("one")
    story.cycle()
    story.cycle(after=4.9)
    assert (story.plan.give_back, story.state.last.again_at) == ({}, 105)
    story.cycle(after=0.1)
    assert story.plan.give_back == {attempt: "a"}


def test_a_loan_is_kept_for_a_pod_whose_next_job_is_on_its_way():
    story = SharedStory(shared("a"), idleSeconds=5)
    story.lend("a", 0)
    story.borrow(pod("one", SMALL))
    story.cycle()
    story.cycle(after=60)
    assert (story.plan.room, story.plan.give_back) == ({"one": "a"}, {})


def test_a_slice_goes_beside_others_so_that_an_empty_loan_can_end():
    story = SharedStory(shared("a"))
    story.lend("a", 3)
    story.start(in_tenant(pod("first", MEDIUM), "a", Grant()))
    story.lend("a", 0)
    story.create(in_tenant(pod("second", SMALL), "a", Grant()))
    story.cycle()
    assert story.gpus_of("second") == ["a/3"]


@pytest.mark.parametrize(
    ("grant", "fits"), [(Grant((), HOUR, 2 * HOUR), True), (Grant((), HOUR, 2 * HOUR + 1), False), (Grant(), False)]
)
def test_a_pod_goes_only_onto_a_loan_that_outlasts_its_job(grant, fits):
    story = SharedStory(shared("a"))
    story.lend("a", 0, end_time=2 * HOUR)
    story.create(in_tenant(pod("one", SMALL), "a", grant))
    assert story.cycle() == {"one": Reason.ADMITTED if fits else Reason.GRANTED_NODE_UNFIT}


def test_a_pod_without_a_job_counts_its_time_limit_from_now():
    story = SharedStory(shared("a"), timeLimit="4h")
    story.lend("a", 0, end_time=2 * HOUR)
    story.borrow(pod("one", SMALL), grant=Grant((), HOUR, HOUR))
    story.cycle()
    assert (story.plan.room, story.plan.borrow) == ({"one": "a"}, [])
    story.cycle(after=HOUR)
    assert (story.plan.room, story.plan.borrow) == ({}, [anywhere("a")])


@pytest.mark.parametrize(("grant", "spelled"), [(Grant((), HOUR, HOUR), "60 minutes"), (Grant(), "UNLIMITED")])
def test_nothing_is_borrowed_for_a_pod_that_would_outlast_any_loan(grant, spelled):
    story = SharedStory(shared("a"), timeLimit="1h")
    story.borrow(pod("long", SMALL), grant=grant)
    assert (story.cycle(), story.plan.borrow) == ({"long": Reason.NO_LOAN_POSSIBLE}, [])
    assert f"the pod's time limit, {spelled}" in story.verdict("long").message


def test_a_gpu_that_does_not_switch_is_named_and_goes_back_while_another_is_borrowed():
    story = SharedStory(shared("a"), idleSeconds=600)
    attempt = story.lend("a", 1, switched=False)
    story.change_gpu("a", 1, fixed="it is in use")
    story.borrow(pod("one", SMALL))
    story.cycle()
    assert story.verdict("one") == (
        Reason.LOAN_FAILED,
        "GPU 1 of node a was borrowed, but cannot be carved: it is in use",
    )
    story.cycle(after=10)
    assert (story.plan.borrow, story.plan.give_back) == ([anywhere("a")], {attempt: "a"})


def test_a_gpu_that_cannot_leave_mig_mode_is_not_given_back_to_slurm():
    story = SharedStory(shared("a"), idleSeconds=5)
    story.lend("a", 0)
    story.change_gpu("a", 0, fixed="it needs a reset")
    story.cycle()
    story.cycle(after=60)
    assert story.plan.give_back == {}


def test_a_node_gets_one_loan_to_try_its_epilog_and_then_lends_nothing_until_that_has_run():
    story = SharedStory(shared("a"))
    story.change_report("a", epilog_ran_since=0)
    story.borrow(pod("one", SMALL))
    assert story.cycle() == {"one": Reason.LOAN_PENDING}
    story.change_ledger("a", epilog_tried_since=SLURMD_STARTED)
    assert (story.cycle(), story.plan.borrow) == ({"one": Reason.NO_LOAN_POSSIBLE}, [])
    assert "Epilog" in story.verdict("one").message
    story.change_report("a", epilog_ran_since=SLURMD_STARTED)
    assert (story.cycle(), story.plan.borrow) == ({"one": Reason.LOAN_PENDING}, [anywhere("a")])


def test_an_external_node_lends_nothing():
    story = SharedStory(shared("a"), shared("b"))
    story.change_ledger("a", slurm=SlurmGpus(4, "PCI"))
    story.borrow(pod("one", SMALL))
    story.cycle()
    assert story.plan.borrow == [anywhere("b")]


def test_without_the_settings_for_loans_the_pod_is_told_so():
    story = SharedStory(shared("a"), user=None)
    story.borrow(pod("one", SMALL))
    assert story.cycle() == {"one": Reason.NO_LOAN_POSSIBLE}
    assert "slurm.loans" in story.verdict("one").message


def test_a_pod_hears_how_the_job_of_its_loan_fares():
    story = SharedStory(shared("a"))
    story.borrow(pod("one", SMALL))
    story.state.queue.loan_news[frozenset("a")] = news = Verdict(Reason.LOAN_PENDING, "Slurm job 9 is PENDING")
    story.cycle()
    assert story.verdict("one") == news


def test_the_request_goes_with_its_last_pod():
    story = SharedStory(shared("a"))
    story.borrow(pod("one", SMALL))
    story.cycle()
    story.delete("one")
    story.settle()
    assert (story.plan.borrow, story.state.is_idle) == ([], True)


def test_late_word_of_a_job_that_the_pod_has_lost_does_not_tie_it_to_that_node():
    story = SharedStory(shared("a"))
    story.create(jobless := in_tenant(pod("late", SMALL)))
    assert not story.state.await_loan(Borrower(replace(jobless, job=7), Grant(), "a", may_move=False))
    assert story.state.queue.borrowers == {}


def test_a_pod_whose_job_another_leader_gave_back_may_borrow_on_any_node():
    story = SharedStory(shared("a"), shared("b"))
    story.create(tied := replace(in_tenant(pod("tied", SMALL)), job=7))
    story.state.await_loan(Borrower(tied, Grant(), "a", may_move=False))
    story.cycle()
    assert [request.nodes for request in story.plan.borrow] == [{"a"}]
    story.change("tied", job=None)
    story.cycle()
    assert story.plan.borrow == [anywhere("a", "b")]

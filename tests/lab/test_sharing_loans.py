"""Loans on real Slurm with accounting: how they are taken, filled and given back, and each way in which one fails."""

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.lab.plan import SHARED_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container
from tests.support.labs import gpu_node, gresgate, let_slurm_be_polled, ready_pods_of
from tests.support.shared_nodes import (
    GPU,
    HALF,
    HURRIED,
    LARGE,
    NODE,
    SMALL,
    carved,
    failing,
    gpus_of,
    granted,
    is_whole_and_unused,
    loans,
    run,
    running_sbatch,
    settings,
    until_state,
)

pytestmark = pytest.mark.long

LOANS = {"idleSeconds": 2, "maxGpus": 2, "timeLimit": "4:00:00"}
VALUES = {"slurm": HURRIED | {"loans": LOANS, "tenants": {"shared": {"timeLimit": "1:00:00"}}}}
SHAPE = Shape(mig_nodes=0, slurm_nodes=0, shared_nodes=1, gpus=3, slurm="real", accounting=True, values=VALUES)


def until_loan(slurm):
    (loan,) = wait_for(lambda: loans(slurm), "a loan")
    return loan


def assert_no_gpu_is_lost(lab, slurm):
    running_sbatch(slurm, 3)
    assert is_whole_and_unused(lab)


def test_a_loan_waits_in_slurms_queue_and_one_serves_all_the_pods_that_fit_on_it(lab, shared, slurm):
    batch = running_sbatch(slurm, 3)
    pods = {"a": HALF, "b": SMALL, "c": SMALL}
    for name, limits in pods.items():
        shared.create(name, limits)
    for name in pods:
        shared.until_waiting(name, Reason.LOAN_PENDING)
    loan = until_loan(slurm)
    assert (slurm.state(loan), carved(lab)) == ("PENDING", [])
    slurm.scancel(batch)
    for name in pods:
        shared.until_ready(name)
    assert loans(slurm) == [loan]
    assert carved(lab) == granted(slurm, loan)


def test_a_loan_that_no_pod_waits_for_any_more_leaves_the_queue(shared, slurm):
    running_sbatch(slurm, 3)
    shared.create("pod", SMALL)
    loan = until_loan(slurm)
    shared.delete("pod")
    until_state(slurm, loan, "CANCELLED")


def test_max_gpus_bounds_the_loans_and_an_idle_one_goes_back_while_the_other_stays(lab, shared, slurm):
    run(shared, {"first": LARGE, "second": HALF})
    shared.create("third", LARGE)
    shared.until_waiting("third", Reason.LOANS_AT_LIMIT)
    both = loans(slurm)
    assert len(both) == len(carved(lab)) == 2
    shared.delete("first")
    shared.until_ready("third")
    assert loans(slurm) == both

    shared.delete("third")
    run(shared, {"small": SMALL})
    assert gpus_of(lab, shared, "small") == gpus_of(lab, shared, "second"), "or neither loan could end"
    wait_for(lambda: len(loans(slurm)) == 1, "the idle loan to end")
    assert carved(lab) == granted(slurm, until_loan(slurm)) == gpus_of(lab, shared, "second")


def test_a_pod_goes_only_onto_a_loan_that_outlasts_it(lab, shared, slurm):
    run(shared, {"first": SMALL}, annotations=settings(timelimit="10"))
    short = until_loan(slurm)
    assert slurm.job(short)["time_limit"]["number"] == 240
    lab.real_slurm.command("scontrol", "update", f"job={short}", "TimeLimit=30")
    ends = slurm.job(short)["end_time"]["number"]
    wait_for(lambda: gpu_node(lab, NODE)["spec"]["loans"][0]["endTime"] == ends, "the new end to be seen", 90)
    run(shared, {"brief": SMALL}, annotations=settings(timelimit="10"))
    run(shared, {"long": SMALL}, annotations=settings(timelimit="60"))
    assert gpus_of(lab, shared, "brief") == granted(slurm, short) != gpus_of(lab, shared, "long")

    shared.create("too-long", SMALL, annotations=settings(timelimit="5:00:00"))
    shared.until_waiting("too-long", Reason.NO_LOAN_POSSIBLE, "must outlast")


def test_a_tenant_that_a_slurm_limit_holds_borrows_nothing(lab, shared, slurm):
    def allow(slices):
        lab.real_slurm.command("sacctmgr", "-i", "modify", "user", SHARED_USER, "set", f"GrpTRES=gres/mig={slices}")

    allow(7)
    try:
        run(shared, {"first": LARGE})
        shared.create("held", SMALL)
        shared.until_waiting("held", Reason.SLURM_PENDING, "AssocGrp")
        let_slurm_be_polled(lab)
        assert len(loans(slurm)) == 1
    finally:
        allow(-1)
    shared.until_ready("held")
    assert len(loans(slurm)) == 2


@pytest.mark.parametrize("ending", ["cancelled", "preempted", "timed-out"])
def test_a_loan_that_slurm_ends_takes_its_pods_and_comes_back_whole(lab, shared, slurm, ending):
    run(shared, {"a": SMALL, "b": HALF})
    loan = until_loan(slurm)
    lent = granted(slurm, loan)
    running_sbatch(slurm, 2, partition="high")
    successor = slurm.sbatch_gpus(1, NODE, partition="high" if ending == "preempted" else "k8s")
    if ending == "cancelled":
        slurm.scancel(loan)
    elif ending == "timed-out":
        lab.real_slurm.command("scontrol", "update", f"job={loan}", "EndTime=now+1")
    until_state(slurm, successor, "RUNNING", seconds=90)
    assert (granted(slurm, successor), is_whole_and_unused(lab)) == (lent, True)
    for name in "ab":
        shared.until_gone(name)
        assert f"job {loan}" in shared.events(name)[Reason.LOAN_ENDED]


def test_a_switch_that_hangs_keeps_the_gpu_from_slurm_until_it_returns(lab, shared, slurm):
    lab.order(NODE, "set_switches", how="hangs")
    try:
        shared.create("pod", SMALL)
        loan = until_loan(slurm)
        wait_for(lambda: [lent["state"] for lent in gpu_node(lab, NODE)["spec"].get("loans", ())] == ["Open"], "it")
        shared.until_waiting("pod", Reason.LOAN_PENDING)
        everything = slurm.sbatch_gpus(3, NODE)
        shared.delete("pod")
        wait_for(lambda: gpu_node(lab, NODE)["spec"]["loans"][0]["state"] == "Returning", "the loan to be idle", 90)
        let_slurm_be_polled(lab)
        assert (slurm.state(loan), slurm.state(everything)) == ("RUNNING", "PENDING")
    finally:
        lab.order(NODE, "set_switches", how="works")
    until_state(slurm, everything, "RUNNING")
    assert is_whole_and_unused(lab)


def test_a_gpu_that_stays_in_mig_mode_is_not_given_back_until_the_switch_works(lab, shared, slurm):
    run(shared, {"pod": SMALL})
    loan = until_loan(slurm)
    with failing(lab, "disable"):
        shared.delete("pod")
        wait_for(lambda: any(gpu.get("fixed") for gpu in gpu_node(lab, NODE)["status"]["gpus"]), "the switch to fail")
        let_slurm_be_polled(lab)
        assert carved(lab) == granted(slurm, loan)
    assert_no_gpu_is_lost(lab, slurm)


def test_status_and_explain_show_loans_and_whole_gpus(lab, shared, slurm):
    run(shared, {"train": GPU, "notebook": SMALL})
    loan = until_loan(slurm)
    status = gresgate(lab, "status").stdout
    assert all(word in status for word in ("train", "notebook", str(loan))), status
    assert f"all of GPU {gpus_of(lab, shared, 'train')[0]}" in gresgate(lab, "explain", "-n", "shared", "train").stdout
    assert f"job {loan}" in gresgate(lab, "explain", "-n", "shared", "notebook").stdout


@pytest.fixture
def fresh_gpus_afterwards(lab):
    """A GPU whose switch has failed is left alone for a while, which a reboot cuts short."""
    yield
    lab.power_off(NODE)
    lab.order(NODE, "replace_gpus", count=3)
    lab.power_on(NODE)
    lab.prove_fences(NODE)


def test_a_switch_that_fails_is_told_to_the_pod_and_the_gpu_goes_back_whole(lab, shared, slurm, fresh_gpus_afterwards):
    with failing(lab, "enable"):
        shared.create("pod", SMALL)
        shared.until_waiting("pod", Reason.LOAN_FAILED, "Insufficient Permissions")
        shared.delete("pod")
        assert_no_gpu_is_lost(lab, slurm)


def test_gpus_that_need_a_reset_are_never_switched_and_still_serve_whole(lab, shared, slurm, fresh_gpus_afterwards):
    lab.power_off(NODE)
    lab.order(NODE, "replace_gpus", count=3, model="a100-80gb")
    lab.power_on(NODE)
    lab.prove_fences(NODE)
    shared.create("slice", SMALL)
    shared.until_waiting("slice", Reason.NO_SLURM_NODE, "needs a reset")
    run(shared, {"whole": {"gpu": 3}})
    assert (loans(slurm), carved(lab)) == ([], [])


def test_a_movable_pod_joins_another_loan_so_that_its_own_can_end(lab, shared, slurm):
    for name in ("fixed", "filler"):
        shared.create(name, HALF)
        shared.until_ready(name)
    kept = until_loan(slurm)
    shared.create_deployment("web", {"containers": [container(SMALL)]}, annotations={names.MOVABLE: "true"})
    (first,) = wait_for(lambda: ready_pods_of(shared, "web"), "the movable pod")
    assert len(loans(slurm)) == 2
    shared.delete("filler")
    wait_for(lambda: set(ready_pods_of(shared, "web")) - {first}, "its replacement")
    wait_for(lambda: loans(slurm) == [kept], "the second loan to end")
    assert "can go back to Slurm" in shared.events(first)["Moved"]

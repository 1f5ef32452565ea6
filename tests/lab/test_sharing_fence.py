"""Real Slurm, with the shipped Epilog, hands on no GPU that a pod still has or that is still carved."""

import pytest

from gresgate.agent.host import Host
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import on
from tests.support.shared_nodes import (
    GPU,
    HURRIED,
    NODE,
    SMALL,
    carved,
    is_whole_and_unused,
    loans,
    run,
    stopped,
    until_state,
    waiting_epilogs,
)

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=0, slurm_nodes=0, shared_nodes=2, gpus=2, slurm="real", values={"slurm": HURRIED})
OTHER = "shared-1"


def use_both_gpus(shared, slurm):
    """Returns the jobs that hold them: a pod's, and a loan."""
    run(shared, {"whole": GPU, "slice": SMALL}, **on(NODE))
    return [shared.job_of("whole"), *loans(slurm)]


def until_epilogs_wait(lab, jobs):
    wait_for(lambda: waiting_epilogs(lab) >= set(jobs), "the Epilogs to wait")


@pytest.mark.parametrize("part", ["gresgate", "agent"])
def test_cancelled_jobs_keep_their_gpus_while_gresgate_cannot_take_them_back(lab, shared, slurm, part):
    jobs = use_both_gpus(shared, slurm)
    successor = slurm.sbatch_gpus(1, NODE)
    with stopped(lab, part):
        for job in jobs:
            slurm.scancel(job)
        until_epilogs_wait(lab, jobs)
        slurm.run_trivial_job(OTHER)  # Slurm has scheduled since, and other nodes go on
        assert [slurm.state(job) for job in (*jobs, successor)] == [*["CANCELLED+COMPLETING"] * 2, "PENDING"]
        assert len(carved(lab)) == 1
    until_state(slurm, successor, "RUNNING")
    assert is_whole_and_unused(lab)


def test_a_preempting_job_waits_for_the_gpus_while_the_service_is_down(lab, shared, slurm):
    jobs = use_both_gpus(shared, slurm)
    with stopped(lab, "gresgate"):
        urgent = slurm.sbatch_gpus(2, NODE, partition="high")
        until_epilogs_wait(lab, jobs)
        slurm.run_trivial_job(OTHER)
        assert slurm.state(urgent) == "PENDING"
    until_state(slurm, urgent, "RUNNING")
    assert is_whole_and_unused(lab)


def test_another_jobs_epilog_does_not_wait_for_a_fence(lab, shared, slurm):
    jobs = use_both_gpus(shared, slurm)
    with stopped(lab, "gresgate"), stopped(lab, "agent"):
        slurm.run_trivial_job(NODE)
        assert {path.name for path in Host(lab.plan.root_of(NODE)).fences.iterdir()} >= set(map(str, jobs))


def test_a_fence_that_outlasts_the_bound_drains_the_node(lab, shared, slurm):
    run(shared, {"slice": SMALL}, **on(NODE))
    (loan,) = loans(slurm)
    successor = slurm.sbatch_gpus(2, NODE)
    (bound := lab.plan.root_of(NODE) / "fence-seconds").write_text("1\n")
    try:
        with stopped(lab, "agent"):
            slurm.scancel(loan)
            wait_for(lambda: "DRAIN" in slurm.node(NODE)["state"], "the drain")
            until_state(slurm, loan, "CANCELLED")
            assert (slurm.node(NODE)["reason"], slurm.state(successor)) == ("Epilog error", "PENDING")
        wait_for(lambda: is_whole_and_unused(lab), "the agent to turn MIG off")
        assert "DRAIN" in slurm.node(NODE)["state"], "only a person may resume it"
    finally:
        bound.unlink()
        slurm.set_drain(NODE, "")
    until_state(slurm, successor, "RUNNING")


def test_after_a_reboot_no_old_pod_gets_a_gpu_and_slurm_has_them_all_whole(lab, shared, slurm):
    use_both_gpus(shared, slurm)
    successor = slurm.sbatch_gpus(2, NODE)
    with stopped(lab, "gresgate"):
        lab.reboot(NODE)
        wait_for(lambda: all(shared.condition(n, "Ready")["status"] == "False" for n in ("whole", "slice")), "both")
        assert is_whole_and_unused(lab)

    def successor_runs():
        assert is_whole_and_unused(lab)
        return slurm.state(successor) == "RUNNING"

    wait_for(successor_runs, "Slurm to hand the GPUs on", 60)
    shared.until_gone("whole"), shared.until_gone("slice")
    slurm.scancel(successor)
    run(shared, {"afterwards": SMALL}, **on(NODE))


def test_a_node_without_the_fence_lends_nothing_until_it_has_one(lab, shared, slurm):
    (without := lab.plan.root_of(OTHER) / "no-epilog").touch()
    try:
        lab.reboot(OTHER)
        shared.create("pod", SMALL, **on(OTHER))

        def is_refused():
            assert carved(lab, OTHER) == []
            return "Epilog" in shared.condition("pod").get("message", "") and not loans(slurm)

        shared.until("pod", "be refused a loan", is_refused)
    finally:
        without.unlink()
    slurm.run_trivial_job(OTHER)
    shared.until_ready("pod")

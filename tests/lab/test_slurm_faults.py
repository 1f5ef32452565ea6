"""Faults that real Slurm cannot be made to show, and numbers that it would be slow to reach."""

import pytest

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.api import pod_path
from gresgate.lab.plan import TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import NEVER_READY, is_untouched, let_slurm_be_polled, namespace, on

pytestmark = pytest.mark.long

SLURM = {
    "pollSeconds": 0.1,
    "timeoutSeconds": 2,
    "taintNodes": True,
    "tenants": {"all": {"user": TENANT_USER, "allPods": True}},
}
SHAPE = Shape(mig_nodes=0, slurm_nodes=3, gpus=16, values={"slurm": SLURM})
GPU = {"gpu": 1}
STATES = {
    "stuck-in-init": {"lab.gresgate.io/stuck-in-init": "true"},
    "crash-looping": {"lab.gresgate.io/crash-loop": "true"},
    "never-ready": NEVER_READY,
    "ready": {},
    "terminating": {"lab.gresgate.io/stop-seconds": "600"},
}
ENDINGS = {
    **{state: {"state": state} for state in ("COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "SUSPENDED")},
    "requeued-and-running-again": {"restarts": 1},
    "moved": {"nodes": ["hpc-2"]},
    "purged": None,
}


def start(user, pods, limits=GPU, **options):
    for name, annotations in pods.items():
        user.create(name, limits, annotations=annotations, terminationGracePeriodSeconds=600, **options)
    for name in pods:
        user.until(name, "start", lambda name=name: user.pod(name)["status"].get("containerStatuses"))
    return {name: user.job_of(name) for name in pods}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_bound_pod_goes_in_every_state_and_unbound_and_finished_ones_stay(lab, hpc, ending):
    jobs = start(hpc, STATES | {"neighbour": {}}, **on("hpc-0"))
    hpc.create("queued", {"gpu": 16}, **on("hpc-0"))
    jobs["queued"] = hpc.until("queued", "get a job", lambda: hpc.job_of("queued"))
    hpc.delete("terminating")
    lab.order("slurm", "fail", fault="no-cancel")  # so that the finished pod still has a job to lose
    jobs |= start(hpc, {"finished": {"lab.gresgate.io/run-seconds": "0.01"}}, **on("hpc-0"))
    hpc.until("finished", "finish", lambda: hpc.pod("finished")["status"]["phase"] == "Succeeded")
    del jobs["neighbour"]
    for job in jobs.values():
        lab.order("slurm", "alter", job=job, **ENDINGS[ending]) if ENDINGS[ending] else lab.order(
            "slurm", "purge", jobs=[job]
        )
    for name in STATES:
        hpc.until_gone(name)
        assert {"JobEnded", "JobVanished"} & hpc.events(name).keys()
    assert all(is_untouched(hpc, name) for name in ("neighbour", "queued", "finished"))
    lab.order("slurm", "fail", fault="")


@pytest.mark.parametrize("fault", ["slow", "error-in-200", "empty", "garbage", "endless"])
def test_an_answer_that_cannot_be_trusted_deletes_nothing_and_admits_nothing(lab, hpc, slurm, fault):
    start(hpc, {"running": NEVER_READY})
    lab.order("slurm", "fail", fault=fault)
    hpc.create("new", GPU)
    hpc.until_waiting("new", "SlurmUnreachable")
    if fault != "garbage":  # to which no API version is found, and so nothing is polled
        let_slurm_be_polled(lab, 2)
    assert is_untouched(hpc, "running")
    assert not hpc.node_of("new")
    lab.order("slurm", "fail", fault="")
    hpc.until_ready("new")
    assert is_untouched(hpc, "running")


def test_an_unknown_state_name_deletes_nothing_and_admits_nothing(lab, hpc):
    jobs = start(hpc, {"running": {}}, {"gpu": 16}, **on("hpc-0"))
    hpc.create("waiting", GPU, **on("hpc-0"))
    for job in (hpc.until("waiting", "get a job", lambda: hpc.job_of("waiting")), jobs["running"]):
        lab.order("slurm", "alter", job=job, state="HIBERNATING")
    hpc.until_waiting("waiting", "SlurmPending", "HIBERNATING")
    let_slurm_be_polled(lab)
    assert is_untouched(hpc, "running")
    assert not hpc.node_of("waiting")


def test_a_job_whose_submit_reply_was_lost_is_cancelled_and_the_pod_ends_with_one(lab, hpc, slurm):
    lab.order("slurm", "fail", fault="lost-submit-reply")
    hpc.create("pod", GPU)
    hpc.until_waiting("pod", "SlurmUnreachable", "504")
    lab.order("slurm", "fail", fault="")
    hpc.until_ready("pod")
    wait_for(lambda: slurm.live_jobs() == [hpc.job_of("pod")], "the strays to be cancelled")


def test_the_brake_holds_a_mass_deletion_across_a_restart_until_an_admin_confirms(lab, hpc):
    jobs = start(hpc, {f"pod-{n}": {} for n in range(12)})
    lab.start("slurmctld", wipe=True)
    for name in jobs:
        assert "kubectl label" in hpc.until(name, "be held", lambda name=name: hpc.events(name).get("DeletionHeld"))
    start(hpc, {"heir": {}})  # takes an id that a held pod still names
    lab.stop("gresgate")
    lab.start("gresgate")
    let_slurm_be_polled(lab)
    assert all(is_untouched(hpc, name) for name in jobs)
    for pod in lab.api.items(paths.PODS, labelSelector=f"{names.BRAKE}=held"):
        lab.api.patch(pod_path("hpc", pod["metadata"]["name"]), {"metadata": {"labels": {names.BRAKE: "confirmed"}}})
    wait_for(lambda: [pod["metadata"]["name"] for pod in hpc.pods()] == ["heir"], "the held pods to go")


def test_many_jobs_that_end_with_a_state_need_no_confirmation(lab, hpc, slurm):
    for job in start(hpc, {f"pod-{n}": {} for n in range(12)}).values():
        slurm.scancel(job)
    wait_for(lambda: not hpc.pods(), "the pods to go")


def test_the_taint_keeps_other_pods_off_and_a_tenant_may_give_every_pod_a_job(lab, hpc):
    hpc.create("plain", {"cpu": 1})
    hpc.until("plain", "be refused", lambda: "taint" in hpc.condition("plain", "PodScheduled").get("message", ""))
    assert start(namespace(lab, "all"), {"plain": {}}, {"cpu": 1})["plain"]


def test_a_small_pod_binds_while_a_thousand_wait_and_polling_stays_bounded(lab, hpc, slurm):
    for n in range(1000):
        hpc.create(f"large-{n}", {"gpu": 16}, **on("hpc-0"))
    wait_for(lambda: len(slurm.live_jobs()) == 1000, "a job for each", 120)
    start(hpc, {"small": {}})
    assert sum("nodeName" in pod["spec"] for pod in hpc.pods()) == 2
    wait_for(lambda: lab.metric("gresgate_waiting_pods", reason="SlurmPending") == 999, "each to say why", 120)
    before = [lab.metric("gresgate_slurm_calls_total", call=call) for call in ("states", "job")]
    let_slurm_be_polled(lab, 10)
    polls, reads = (
        lab.metric("gresgate_slurm_calls_total", call=c) - n for c, n in zip(("states", "job"), before, strict=True)
    )
    assert reads <= 10 * (polls + 2)

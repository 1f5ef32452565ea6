"""Pods and their jobs, on real Slurm."""

import json

import pytest

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.api import ApiError, pod_path
from gresgate.lab.plan import TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.inventory import token
from gresgate.lab.user import container
from tests.support.labs import NEVER_READY, is_untouched, let_slurm_be_polled, namespace, on, patch_node

TENANTS = {
    "static": {"user": TENANT_USER, "mig": "Static"},
    "bounded": {"user": TENANT_USER, "partitions": ["grace", "k8s"], "timeLimit": "2:00:00", "maxTimeLimit": "1d"},
}
SHAPE = Shape(
    mig_nodes=0,
    slurm_nodes=2,
    slurm_static_nodes=1,
    gpus=2,
    slurm="real",
    values={"slurm": {"tenants": TENANTS, "deadNodeSeconds": 2}},
)
GPU, NODE = {"gpu": 1}, {"gpu": 2}
HERE = on("hpc-0")
ONLY_HERE = {"excluded_nodes": ["hpc-1", "hpc-static-0"]}
CRASH_LOOP = {"lab.gresgate.io/crash-loop": "true"}


def settings(**values):
    return {names.SETTINGS_PREFIX + key: value for key, value in values.items()}


def bound(user, name, limits=GPU, **options):
    user.create(name, limits, **options)
    user.until(name, "start", lambda: user.pod(name)["status"].get("containerStatuses"))
    return user.job_of(name)


def until_state(slurm, job, *states):
    wait_for(lambda: slurm.state(job) in states, f"job {job} to be {states}")


def test_a_pod_binds_only_when_its_job_runs_and_the_job_ends_with_the_pod(hpc, slurm):
    until_state(slurm, batch := slurm.sbatch("gpu:2", time_limit={"set": True, "number": 60}, **ONLY_HERE), "RUNNING")
    hpc.create("pod", GPU, **HERE)
    hpc.until_waiting("pod", "SlurmPending", "PENDING (Resources); Slurm expects it to start by 20")
    assert not hpc.node_of("pod")
    slurm.scancel(batch)
    hpc.until_ready("pod")
    job = slurm.job(hpc.job_of("pod"))
    assert (job["job_state"], job["nodes"], job["user_name"], job["name"]) == (
        ["RUNNING"],
        "hpc-0",
        TENANT_USER,
        "hpc/pod",
    )
    hpc.delete("pod")
    until_state(slurm, job["job_id"], "CANCELLED")


def test_a_pod_without_gpus_and_a_daemon_sets_pod_get_no_job(lab, hpc, slurm):
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [container(GPU)], **HERE}}
    spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
    lab.api.create(paths.namespaced("apps/v1", "hpc", "daemonsets"), {"metadata": {"name": "agent"}, "spec": spec})
    hpc.create("plain", {"cpu": 1})
    hpc.until_ready("plain")
    (daemon,) = wait_for(lambda: {pod["metadata"]["name"] for pod in hpc.pods()} - {"plain"}, "the DaemonSet's pod")
    hpc.until_waiting(daemon, "NoSlurmJob")
    assert (hpc.node_of(daemon), slurm.live_jobs()) == ("", [])


def test_the_job_is_sized_from_the_final_pod(hpc, slurm):
    sidecar = container({"cpu": "500m", "memory": "1Gi"}, "proxy") | {"restartPolicy": "Always"}
    inits = [sidecar, container({"cpu": 4, "memory": "1G"}, "unpack")]
    job = slurm.job(
        bound(hpc, "pod", GPU | {"cpu": "1.5", "memory": "16Gi"}, initContainers=inits, activeDeadlineSeconds=3601)
    )
    sizes = [job[field]["number"] for field in ("cpus_per_task", "memory_per_node", "time_limit")]
    assert (sizes, job["tres_per_node"]) == ([5, 17 * 1024, 61], "gres/gpu:1")


@pytest.mark.parametrize("ending", ["cancelled", "requeued", "suspended", "preempted", "timed-out", "node-failed"])
def test_a_crash_looping_pod_goes_with_its_job_and_its_neighbour_stays(lab, hpc, slurm, ending):
    job = bound(hpc, "doomed", NODE, annotations=CRASH_LOOP | settings(timelimit="60", exclusive="true"), **HERE)
    bound(hpc, "neighbour", **on("hpc-1"))
    command = lab.real_slurm.command
    match ending:
        case "cancelled":
            command("scancel", job)
        case "requeued":
            command("scontrol", "requeue", job)
        case "suspended":
            command("scontrol", "suspend", job)
        case "preempted":
            slurm.sbatch("gpu:2", partition="high", **ONLY_HERE)
        case "timed-out":
            command("scontrol", "update", f"job={job}", "EndTime=now+1")
        case "node-failed":
            command("scontrol", "update", "node=hpc-0", "state=down", "reason=test")
    hpc.until("doomed", "go", lambda: not hpc.pod("doomed"), seconds=90)
    events = hpc.events("doomed")
    # A limit that gresgate sees before Slurm enforces it stops the pod first.
    reason = "TimeLimitReached" if ending == "timed-out" and "JobEnded" not in events else "JobEnded"
    assert f"Slurm job {job}" in events[reason]
    assert is_untouched(hpc, "neighbour")
    if ending == "node-failed":
        wait_for(lambda: slurm.node("hpc-0")["state"] == ["IDLE"], "the node to return to service")


def test_a_preemption_with_grace_time_ends_the_pod_before_the_job(hpc, slurm):
    job = bound(
        hpc, "pod", NODE, annotations=settings(partition="grace") | {"lab.gresgate.io/stop-seconds": "1"}, **HERE
    )
    urgent = slurm.sbatch("gpu:2", TENANT_USER, partition="high", **ONLY_HERE)
    hpc.until_gone("pod")
    assert hpc.events("pod")["JobEnded"] == f"Slurm job {job} is being preempted"
    until_state(slurm, urgent, "RUNNING")


@pytest.mark.parametrize("successor", ["pod", "sbatch"])
def test_the_successor_gets_the_gpus_only_after_the_old_pod_has_gone(hpc, slurm, successor):
    stubborn = NEVER_READY | {"lab.gresgate.io/stop-seconds": "600"}
    job = bound(hpc, "old", NODE, annotations=stubborn, terminationGracePeriodSeconds=600, **HERE)
    if successor == "pod":
        hpc.create("new", NODE, **HERE)
    waiting = (
        slurm.sbatch("gpu:2", **ONLY_HERE)
        if successor == "sbatch"
        else hpc.until("new", "get a job", lambda: hpc.job_of("new"))
    )
    slurm.scancel(job)
    hpc.until("old", "be disrupted", lambda: hpc.condition("old", "DisruptionTarget").get("reason") == "JobEnded")
    until_state(slurm, waiting, "RUNNING")
    assert hpc.pod("old") == {}


def test_a_disruption_budget_does_not_keep_an_orphan(lab, hpc, slurm):
    budget = {"metadata": {"name": "all"}, "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"keep": "me"}}}}
    lab.api.create(paths.namespaced("policy/v1", "hpc", "poddisruptionbudgets"), budget)
    slurm.scancel(bound(hpc, "pod", labels={"keep": "me"}))
    hpc.until_gone("pod")


def test_a_job_runs_until_its_terminating_pod_has_gone_and_a_cancel_cuts_the_grace_short(lab, hpc, slurm):
    job = bound(hpc, "pod", annotations={"lab.gresgate.io/stop-seconds": "600"}, terminationGracePeriodSeconds=600)
    hpc.delete("pod")
    let_slurm_be_polled(lab)
    assert slurm.state(job) == "RUNNING"
    slurm.scancel(job)
    hpc.until_gone("pod")


def test_a_pod_that_succeeded_completes_its_job_and_stays(lab, hpc, slurm):
    until_state(slurm, bound(hpc, "pod", annotations={"lab.gresgate.io/run-seconds": "0.3"}), "COMPLETED")
    let_slurm_be_polled(lab, 2)
    assert is_untouched(hpc, "pod")


def test_an_unbound_pod_whose_job_is_cancelled_gets_a_new_one(hpc, slurm):
    bound(hpc, "holder", NODE, **HERE)
    hpc.create("pod", GPU, **HERE)
    slurm.scancel(first := hpc.until("pod", "get a job", lambda: hpc.job_of("pod")))
    hpc.until("pod", "get another", lambda: hpc.job_of("pod") > first)
    assert "CANCELLED" in hpc.events("pod")["JobGivenBack"]
    hpc.delete("holder")
    hpc.until_ready("pod")


def test_a_pod_that_lost_its_job_label_is_deleted_before_its_job_is_cancelled(lab, hpc, slurm):
    job = bound(hpc, "pod", annotations={"lab.gresgate.io/stop-seconds": "1"})
    lab.api.patch(pod_path("hpc", "pod"), {"metadata": {"labels": {names.JOB: None}}})
    wait_for(lambda: slurm.state(job) != "RUNNING", "the job to end")
    assert (hpc.pod("pod"), "JobLabelLost" in hpc.events("pod")) == ({}, True)


def test_the_job_of_a_pod_deleted_on_a_dead_node_is_released_within_a_bound(lab, hpc, slurm):
    job = bound(hpc, "pod", terminationGracePeriodSeconds=1, **HERE)
    lab.order("hpc-0", "crash")
    hpc.delete("pod")
    until_state(slurm, job, "CANCELLED")
    assert hpc.pod("pod")
    lab.order("hpc-0", "boot")


def test_leaked_and_duplicate_placeholders_are_cancelled_after_a_restart_and_others_jobs_are_not(lab, hpc, slurm):
    job = bound(hpc, "stays")
    leaked = bound(hpc, "leaves")
    comment = slurm.job(job)["comment"]
    lab.stop("gresgate")
    hpc.delete("leaves")
    duplicate = slurm.sbatch("", TENANT_USER, comment=comment)
    others = [
        slurm.sbatch("", TENANT_USER),
        slurm.sbatch("", TENANT_USER, comment=json.dumps(json.loads(comment) | {"gresgate": "elsewhere"})),
        slurm.sbatch("", comment=comment),
    ]
    lab.start("gresgate")
    for ended in (leaked, duplicate):
        wait_for(lambda ended=ended: slurm.state(ended).startswith(("CANCELLED", "FAILED")), "the leak to be cancelled")
    let_slurm_be_polled(lab)
    assert [slurm.state(kept) for kept in (job, *others)] == ["RUNNING"] * 4
    slurm.scancel(others[-1])


@pytest.mark.parametrize("outage", ["slurmctld", "slurmrestd", "token"])
def test_an_outage_deletes_nothing_and_admits_nothing_and_work_resumes(lab, hpc, slurm, outage):
    bound(hpc, "running")
    job = bound(hpc, "leaving")
    if outage == "token":
        lab.plan.slurm_token.write_text(token(lab.plan, seconds=-60))
    else:
        lab.stop(outage)
    hpc.create("new", GPU)
    hpc.delete("leaving")
    hpc.until_waiting("new", "SlurmUnreachable")
    assert is_untouched(hpc, "running")
    assert not hpc.node_of("new")
    if outage == "token":
        lab.plan.slurm_token.write_text(token(lab.plan))
    else:
        lab.start(outage)
    hpc.until_ready("new")
    until_state(slurm, job, "CANCELLED")
    assert is_untouched(hpc, "running")


def test_a_cancel_that_failed_in_an_outage_is_made_after_a_restart(lab, hpc, slurm):
    job = bound(hpc, "pod")
    lab.stop("slurmrestd")
    hpc.delete("pod")
    hpc.until_gone("pod")
    lab.stop("gresgate")
    lab.start("slurmrestd")
    assert slurm.state(job) == "RUNNING"
    lab.start("gresgate")
    until_state(slurm, job, "CANCELLED")


def test_settings_come_from_the_root_owner_in_either_spelling_within_the_tenants_bounds(lab, slurm):
    user = namespace(lab, "bounded")
    template = {
        "metadata": {"labels": {"app": "a"}, "annotations": settings(**{"job-name": "a; b"})},
        "spec": {"containers": [container(GPU)]},
    }
    metadata = {"name": "app", "annotations": {"slurmjob.slinky.slurm.net/timelimit": "90"}}
    spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
    lab.api.create(paths.namespaced("apps/v1", "bounded", "deployments"), {"metadata": metadata, "spec": spec})
    name = wait_for(user.pods, "a pod")[0]["metadata"]["name"]
    user.until_ready(name)
    job, default = slurm.job(user.job_of(name)), slurm.job(bound(user, "default"))
    assert (job["name"], job["partition"], job["time_limit"]["number"]) == ("a; b", "grace", 90)
    assert default["time_limit"]["number"] == 120
    refusals = {
        "partition": ("high", "not allowed"),
        "timelimit": ("2d", "above"),
        "user-id": ("0", "cannot choose"),
        "partiton": ("k8s", "did you mean"),
    }
    for key, (value, words) in refusals.items():
        with pytest.raises(ApiError, match=words):
            user.create("refused", GPU, annotations=settings(**{key: value}))


def test_what_slurm_refuses_is_shown_in_its_words_and_can_be_corrected(lab, hpc):
    before = lab.metric("gresgate_slurm_calls_total", call="submit")
    hpc.create("pod", GPU, annotations=settings(partition="nowhere"))
    hpc.until_waiting("pod", "SlurmRefused", "Invalid partition name specified")
    let_slurm_be_polled(lab, 6)
    assert lab.metric("gresgate_slurm_calls_total", call="submit") - before <= 4
    lab.api.patch(pod_path("hpc", "pod"), {"metadata": {"annotations": settings(partition="k8s")}})
    hpc.until_ready("pod")


def test_a_running_pod_is_warned_before_its_time_limit(hpc):
    bound(hpc, "pod", annotations=settings(timelimit="3"))
    assert "time limit at" in hpc.until("pod", "be warned", lambda: hpc.events("pod").get("TimeLimitNear"))


def test_a_job_is_offered_only_nodes_that_the_pod_tolerates_and_more_when_that_changes(lab, hpc, slurm):
    patch_node(lab, "hpc-0", {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    assert slurm.job(bound(hpc, "first", NODE))["nodes"] == "hpc-1"
    hpc.create("second", NODE)
    hpc.until_waiting("second", "SlurmPending")
    job = hpc.job_of("second")
    hpc.create("nowhere", GPU, **on("elsewhere"))
    hpc.until_waiting("nowhere", "NoSlurmNode")
    patch_node(lab, "hpc-0", {"spec": {"taints": None}})
    assert (hpc.until_ready("second")["spec"]["nodeName"], hpc.job_of("second")) == ("hpc-0", job)


def test_static_slices_pass_through_as_typed_gres(lab, slurm):
    user = namespace(lab, "static")
    jobs = [bound(user, f"pod-{n}", {"1g.10gb": 1}) for n in range(2)]
    assert {slurm.job(job)["tres_per_node"] for job in jobs} == {"gres/gpu:nvidia_h100_80gb_hbm3_1g.10gb:1"}
    assert "resourceClaims" not in user.pod("pod-0")["spec"]
    user.create("third", {"1g.10gb": 1})
    user.until_waiting("third", "SlurmPending")
    user.delete("pod-0")
    assert user.until_ready("third")["spec"]["nodeName"] == "hpc-static-0"


def test_a_cordon_becomes_a_drain_and_back_but_an_admins_drain_stays(lab, slurm):
    slurm.set_drain("hpc-1", "bad fan")
    for node in ("hpc-1", "hpc-0"):
        patch_node(lab, node, {"spec": {"unschedulable": True}})
    wait_for(lambda: slurm.node("hpc-0")["reason"].startswith("gresgate/lab:"), "the drain")
    for node in ("hpc-1", "hpc-0"):
        patch_node(lab, node, {"spec": {"unschedulable": False}})
    wait_for(lambda: "DRAIN" not in slurm.node("hpc-0")["state"], "the undrain")
    assert ("DRAIN" in slurm.node("hpc-1")["state"], slurm.node("hpc-1")["reason"]) == (True, "bad fan")
    slurm.set_drain("hpc-1", "")


def test_a_node_that_slurm_does_not_know_causes_no_calls_and_no_errors(lab):
    counters = [("gresgate_reconcile_errors_total", {}), ("gresgate_slurm_calls_total", {"call": "node"})]
    before = [lab.metric(name, **labels) for name, labels in counters]
    lab.api.create(paths.NODES, {"metadata": {"name": "stranger"}, "spec": {"unschedulable": True}})
    let_slurm_be_polled(lab)
    assert [lab.metric(name, **labels) for name, labels in counters] == before


def test_a_label_maps_a_node_to_another_slurm_name(lab, hpc, slurm):
    for node, name in (("hpc-0", "hpc-1"), ("hpc-1", "hpc-0")):
        patch_node(lab, node, {"metadata": {"labels": {"slinky.slurm.net/slurm-nodename": name}}})
    assert slurm.job(bound(hpc, "pod", **HERE))["nodes"] == "hpc-1"
    for node in ("hpc-0", "hpc-1"):
        patch_node(lab, node, {"metadata": {"labels": {"slinky.slurm.net/slurm-nodename": None}}})


def test_gresgate_never_asks_slurmctld_for_all_jobs(lab, hpc):
    bound(hpc, "pod")
    lab.real_slurm.command("sdiag", "--reset")
    let_slurm_be_polled(lab)
    requests = lab.real_slurm.command("sdiag").split()
    assert ("REQUEST_JOB_STATE" in requests, "REQUEST_JOB_INFO" in requests) == (True, False)


def test_a_job_id_that_is_reused_after_slurm_lost_its_state_keeps_no_pod_alive(lab, hpc, slurm):
    job = bound(hpc, "pod")
    lab.stop("gresgate")
    lab.start("slurmctld", wipe=True)
    while (newest := slurm.sbatch("", TENANT_USER, hold=True)) < job:
        slurm.scancel(newest)
    lab.start("gresgate")
    hpc.until_gone("pod")
    assert (list(hpc.events("pod"))[-1], slurm.state(job)) == ("JobVanished", "PENDING")

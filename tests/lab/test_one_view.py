"""An operator's daily questions, on shared nodes with real accounting. Slurm's own commands check the answers."""

import csv
import json
import time
from collections import Counter

import pytest
from playwright.sync_api import expect

from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.plan import LOAN_USER, NAMESPACE, SHARED_USER, Shape
from gresgate.lab.ports import allot_ports
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container
from tests.lab.test_page import page  # noqa: F401
from tests.support.labs import gpu_node, gresgate, patch_node, ready_pods_of, running_lab
from tests.support.prometheus import prometheus_of
from tests.support.shared_nodes import (
    GPU,
    HALF,
    HURRIED,
    NODE,
    SMALL,
    gpus_of,
    granted,
    run,
    running_sbatch,
    settings,
    until_state,
)

pytestmark = pytest.mark.long

RBAC = "rbac.authorization.k8s.io/v1"


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    port = allot_ports(["prometheus"])["prometheus"]
    values = {"slurm": HURRIED, "prometheusUrl": f"http://127.0.0.1:{port}"}
    shape = Shape(slurm_nodes=0, shared_nodes=1, gpus=4, slurm="real", accounting=True, replicas=2, values=values)
    with running_lab(tmp_path_factory, shape) as lab, prometheus_of(lab, port):
        yield lab


def report(lab, *words, **options):
    done = gresgate(lab, *words, "-o", "json", **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def gpus_in_status(lab, *words, node=NODE, **options):
    return report(lab, "status", "--node", node, *words, **options)["nodes"][0]["gpus"]


def squeue(lab, columns, *options):
    return [line.split("|") for line in lab.real_slurm.command("squeue", "-h", "-o", columns, *options).splitlines()]


@pytest.fixture
def everybody(lab, shared, slurm):
    """An sbatch job, a pod and a slice each have a GPU, one is free, and another sbatch job waits for all four."""
    running = running_sbatch(slurm, 1, user="alice", name="simulate", time_limit={"set": True, "number": 60})
    run(shared, {"train": GPU, "notebook": SMALL}, annotations=settings(timelimit="30"))
    return running, slurm.sbatch_gpus(4, user="bob", name="large")


def test_who_has_each_gpu_agrees_with_squeue_and_the_hardware(lab, shared, slurm, everybody):
    running, pending = everybody
    gpus = wait_for(lambda: (seen := gpus_in_status(lab)) and "Slurm" not in [g["use"] for g in seen] and seen, "jobs")
    assert {gpu["slurmIndex"]: gpu["job"] for gpu in gpus if gpu["job"]} == slurm.gpu_holders(NODE)
    assert [[piece["owner"] for piece in gpu["slices"]] for gpu in gpus] == [gpu["pods"] for gpu in lab.devices(NODE)]
    assert Counter(gpu["use"] for gpu in gpus) == {"Job": 1, "Pod": 1, "Slices": 1, "Free": 1}
    assert f"job {running} of alice: simulate" in gresgate(lab, "status", "--node", NODE).stdout
    (queued,) = report(lab, "status")["pendingJobs"]
    assert [queued["job"], queued["user"], queued["name"]] in squeue(lab, "%i|%u|%j", "-t", "PD")
    assert (queued["job"], queued["gpus"]) == (str(pending), 4)
    assert [node["name"] for node in report(lab, "status", "--user", "alice")["nodes"]] == [NODE]
    assert [len(report(lab, "status", "--user", "bob")[part]) for part in ("nodes", "pendingJobs")] == [0, 1]
    assert [node["name"] for node in report(lab, "status", "--pool", "mig")["nodes"]] == ["mig-0"]
    assert "mig-0" not in gresgate(lab, "status", "-n", "shared").stdout


def test_a_pending_sbatch_job_shows_the_start_that_slurm_expects(lab, slurm, page):  # noqa: F811
    running_sbatch(slurm, 4, time_limit={"set": True, "number": 60})
    pending = slurm.sbatch_gpus(4)
    start = wait_for(
        lambda: [job["expectedStart"] for job in report(lab, "status")["pendingJobs"] if job["expectedStart"]],
        "an estimate",
        60,  # a job that was read before Slurm had one is read again after 30 s
    )[0]
    assert squeue(lab, "%S", "-j", pending) == [[time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start))]]
    said = time.strftime("Slurm expects it to start at %Y-%m-%d %H:%M UTC", time.gmtime(start))
    assert said in " ".join(gresgate(lab, "status").stdout.split())
    assert said in report(lab, "explain", pending)["message"]
    page.goto(lab.page_address())
    expect(page.locator("#waiting")).to_contain_text("Slurm expects it to start in")


def test_explain_takes_a_slurm_job_or_a_node_and_shows_the_time_left(lab, shared, everybody):
    running, pending = everybody
    by_job = report(lab, "explain", "-n", "shared", shared.job_of("train"))
    assert (by_job["name"], 1500 < by_job["evidence"]["secondsLeft"] < 1800) == ("train", True)
    assert "of alice: simulate" in report(lab, "explain", running)["evidence"]["holds"][0]
    assert "The job of bob is PENDING" in report(lab, "explain", pending)["message"]
    node = report(lab, "explain", f"node/{NODE}")
    assert (node["reason"], len(node["evidence"]["holds"])) == (Reason.IN_SERVICE, 4)


def test_a_viewer_sees_every_gpu_and_no_name_that_kubernetes_or_private_data_hides(lab, everybody):
    api, subject = lab.api, {"kind": "ServiceAccount", "namespace": "mig", "name": "default"}
    for path, role in (
        (f"/apis/{RBAC}/clusterrolebindings", "gresgate-viewer"),
        (paths.namespaced(RBAC, "mig", "rolebindings"), "view"),
    ):
        api.create(
            path, {"metadata": {"name": role}, "roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]}
        )
    viewer = api.write_kubeconfig(lab.plan.home / "viewer", api.token_for("mig", "default"))

    def seen():
        return gresgate(lab, "status", "-o", "json", kubeconfig=viewer).stdout

    assert "train" not in wait_for(lambda: "simulate" in (text := seen()) and text, "the role to count")
    config = lab.real_slurm.folder / "slurm.conf"
    config.write_text((before := config.read_text()) + "PrivateData=jobs\n")
    try:
        lab.real_slurm.reconfigure()
        private = wait_for(lambda: "a Slurm job" in (text := seen()) and text, "PrivateData to count")
        assert [
            name for name in ("alice", "bob", "simulate", "large", "train", "notebook", SHARED_USER) if name in private
        ] == []
        assert Counter(gpu["use"] for gpu in gpus_in_status(lab, kubeconfig=viewer))["Free"] == 1
        assert "simulate" in gresgate(lab, "status").stdout
    finally:
        config.write_text(before)
        lab.real_slurm.reconfigure()
    wait_for(lambda: lab.metric("gresgate_slurm_state_age_seconds") < 2, "Slurm to answer")
    lab.prove_fences(NODE)


def test_why_a_pod_was_ended_and_by_whom_outlasts_its_events_and_a_restart(lab, shared, slurm):
    job = {"containers": [container(GPU)]}
    shared.create_job("nightly", job)
    (name,) = wait_for(lambda: ready_pods_of(shared, "nightly", "job-name"), "its pod")
    lab.api.patch(shared.path("batch/v1", "jobs", "nightly"), {"spec": {"backoffLimit": 0}})
    run(shared, {"mine": GPU})
    slurm.scancel(job_id := shared.job_of(name), user=SHARED_USER)
    shared.delete("mine")
    shared.until_gone(name), shared.until_gone("mine")
    history = paths.named(paths.namespaced("v1", NAMESPACE, "configmaps"), "gresgate-history")
    wait_for(
        lambda: all(each in str(lab.api.get(history).get("data")) for each in (name, '"mine"', "admin")),
        "the history",
    )
    lab.api.delete(shared.path("v1", "events"))
    lab.stop("gresgate"), lab.start("gresgate")
    for target in (name, job_id):
        told = report(lab, "explain", "-n", "shared", target)
        assert (told["name"], told["reason"], "CANCELLED" in told["message"]) == (name, Reason.JOB_ENDED, True)
    assert told["evidence"]["endedBy"] == f"Slurm user {SHARED_USER}"
    assert name in gresgate(lab, "explain", "-n", "shared", "job/nightly").stdout
    mine = report(lab, "explain", "-n", "shared", "mine")
    assert (mine["reason"], mine["evidence"]["endedBy"]) == (Reason.DELETED, "admin")
    assert gresgate(lab, "explain", "-n", "hpc", "mine").returncode == 1


def hours_by_sacct(lab):
    columns = "-a", "-X", "-D", "-n", "-P", "-S", "now-1days", "-o", "User,JobName,ElapsedRaw,AllocTRES,End"
    jobs = [line.split("|") for line in lab.real_slurm.command("sacct", *columns).splitlines()]
    hours = Counter()
    for user, _, seconds, allocated, _ in jobs:
        tres = dict(each.split("=") for each in allocated.split(",") if each)
        for gres, measure in (("gres/gpu", "gpuHours"), ("gres/mig", "sliceHours")):
            hours[user, measure] += int(tres.get(gres, 0)) * int(seconds) / 3600
    return None if any(job[-1] == "Unknown" for job in jobs) else +hours


def test_usage_agrees_with_sacct_and_a_restart_neither_loses_nor_doubles_hours(lab, shared, mig, slurm, page):  # noqa: F811
    batch = running_sbatch(slurm, 2, user="alice")
    run(shared, {"train": GPU, "notebook": HALF})
    run(mig, {"outside": HALF})
    began = time.time()
    wait_for(lambda: time.time() > began + 10, "some use")
    lab.stop("gresgate"), lab.start("gresgate")
    wait_for(lambda: time.time() > began + 40, "more use", 60)
    mig.delete("outside")
    mig.until_gone("outside")
    lasted = time.time() - began
    slurm.scancel(batch), shared.delete("train"), shared.delete("notebook")
    wait_for(lambda: not slurm.live_jobs(), "the jobs to end", 60)
    expected = wait_for(lambda: hours_by_sacct(lab), "sacct to show every end", 90)

    rows = report(lab, "usage", "--by", "user", "--since", "1h")["rows"]
    hours = {
        (row["group"]["user"], key): row[key]
        for row in rows
        for key in ("gpuHours", "sliceHours")
        if row["group"]["user"] and row[key]
    }
    assert hours == pytest.approx(expected, rel=0.01)
    assert {("alice", "gpuHours"), (SHARED_USER, "sliceHours"), (LOAN_USER, "gpuHours")} <= hours.keys()
    assert next(row["idleLoanHours"] for row in rows if row["group"]["user"] == LOAN_USER) > 0
    table = csv.DictReader(
        gresgate(lab, "usage", "--by=namespace,pool,profile", "--since=1h", "-ocsv").stdout.splitlines()
    )
    slices = {(row["namespace"], row["pool"], row["profile"]): float(row["slice-hours"]) for row in table}
    assert slices["mig", "mig", "3g"] * 3600 / 3 == pytest.approx(lasted, abs=6)
    assert slices["shared", "shared", "3g"] > 0

    page.goto(lab.page_address())
    page.get_by_role("button", name="Last 7 days").click()
    expect(page.locator("#plot .day")).to_have_count(7)
    expect(page.locator("#usage")).to_contain_text("shared")


def test_one_gpu_is_drained_for_pods_and_for_slurm_through_a_reboot_while_the_others_work(lab, shared, slurm):
    running = running_sbatch(slurm, 2, user="alice")
    bad = granted(slurm, running)[1]
    waiting = gresgate(lab, "gpu", "drain", NODE, bad, "--reason", "ECC errors", "--timeout=4")
    assert (waiting.returncode, f"job {running} of alice" in waiting.stderr, slurm.state(running)) == (
        1,
        True,
        "RUNNING",
    )
    slurm.scancel(running)
    assert gresgate(lab, "gpu", "drain", NODE, bad).stdout == f"GPU {bad} of node {NODE} is drained.\n"

    def check_that_only_the_others_are_used():
        wait_for(lambda: list(slurm.gpu_holders(NODE)) == [bad], "one job to hold the GPU", 90)
        jobs = [slurm.sbatch_gpus(1, user="alice") for _ in range(4)]
        wait_for(lambda: sorted(map(slurm.state, jobs)) == ["PENDING", "RUNNING", "RUNNING", "RUNNING"], "three to run")
        assert slurm.job(slurm.gpu_holders(NODE)[bad])["name"] == "gresgate-cordon"
        for job in jobs[::-1]:
            slurm.scancel(job)

    check_that_only_the_others_are_used()
    row = gpus_in_status(lab)[bad]
    assert (row["use"], "cordoned: ECC errors" in row["note"]) == ("OutOfService", True)
    lab.reboot(NODE)
    check_that_only_the_others_are_used()
    lab.prove_fences(NODE)
    run(shared, {"a": GPU, "b": GPU, "c": SMALL})
    assert sorted(gpu for name in "abc" for gpu in gpus_of(lab, shared, name)) == sorted({0, 1, 2, 3} - {bad})
    shared.create("d", GPU)
    shared.until_waiting("d", Reason.SLURM_PENDING)
    assert gresgate(lab, "gpu", "uncordon", NODE, bad).returncode == 0
    shared.until_ready("d")
    assert gpus_of(lab, shared, "d") == [bad]


def test_draining_a_gpu_moves_its_pods_and_spares_one_that_nothing_would_make_again(lab, mig):
    mig.create_deployment("serve", {"containers": [container(SMALL)]})
    (first,) = wait_for(lambda: ready_pods_of(mig, "serve"), "its pod")
    run(mig, {"bare": SMALL})
    (bad,) = gpus_of(lab, mig, first)
    assert gpus_of(lab, mig, "bare") == [bad]
    assert "pod mig/bare to end" in gresgate(lab, "gpu", "drain", "mig-0", bad, "--timeout=3").stderr
    assert gresgate(lab, "gpu", "drain", "mig-0", bad, "--force").returncode == 0
    (second,) = wait_for(lambda: ready_pods_of(mig, "serve"), "its next pod")
    assert (gpus_of(lab, mig, second) != [bad], lab.devices("mig-0")[bad]["pods"]) == (True, [])
    assert report(lab, "explain", "-n", "mig", "bare")["evidence"]["endedBy"] == "admin"
    assert "has no GPU '9'" in gresgate(lab, "gpu", "cordon", "mig-0", 9).stderr
    assert gresgate(lab, "gpu", "uncordon", "mig-0", bad).returncode == 0


def test_a_gpu_with_a_fatal_error_is_cordoned_by_itself_until_it_is_sound(lab, slurm):
    lab.order(NODE, "ask_for_reset", gpu=2)
    wait_for(lambda: list(slurm.gpu_holders(NODE)) == [2], "a job to hold the GPU", 60)
    assert lab.metric("gresgate_cordoned_gpu", node=NODE, gpu="2", cause="fault") == 1
    (event,) = lab.api.items("/api/v1/events", fieldSelector=f"reason={Reason.GPU_CORDONED}")
    assert "GPU 2 is cordoned: after a fatal error" in event["message"]
    assert "still faulty" in gresgate(lab, "gpu", "uncordon", NODE, 2).stderr
    assert gresgate(lab, "drain", NODE).stdout == f"Node {NODE} is drained.\n"
    lab.reboot(NODE)
    wait_for(lambda: not gpu_node(lab, NODE)["spec"].get("cordons"), "the cordon to be lifted")
    patch_node(lab, NODE, {"spec": {"unschedulable": None}})
    lab.prove_fences(NODE)


def test_a_node_is_not_called_drained_while_an_sbatch_job_runs(lab, shared, slurm):
    shared.create_deployment("serve", {"containers": [container(GPU)]})
    wait_for(lambda: ready_pods_of(shared, "serve"), "its pod")
    until_state(slurm, without_gpus := slurm.sbatch("", user="alice"), "RUNNING")
    try:
        waiting = gresgate(lab, "drain", NODE, "--timeout=12")
        assert (waiting.returncode, waiting.stdout, waiting.stderr.endswith("waiting for Slurm's jobs\n")) == (
            1,
            "",
            True,
        )
        assert (ready_pods_of(shared, "serve"), slurm.state(without_gpus)) == ({}, "RUNNING")
        slurm.scancel(without_gpus)
        assert gresgate(lab, "drain", NODE).stdout == f"Node {NODE} is drained.\n"
        assert squeue(lab, "%i", "-w", NODE) == []
        assert {gpu["use"] for gpu in gpus_in_status(lab)} == {"OutOfService"}
    finally:
        patch_node(lab, NODE, {"spec": {"unschedulable": None}})
    wait_for(lambda: ready_pods_of(shared, "serve"), "its next pod", 60)


def test_a_maintenance_reservation_keeps_off_the_pods_that_would_outlast_it(lab, shared):
    window = "reservationname=window", "starttime=now+1hour", "duration=60", "users=root", "flags=maint", "nodes=ALL"
    lab.real_slurm.command("scontrol", "create", "reservation", *window)
    try:
        shared.create("long", GPU, annotations=settings(timelimit="2h"))
        assert "maintenance" in shared.until_waiting("long", Reason.SLURM_PENDING, "ReqNodeNotAvail")
        run(shared, {"short": GPU}, annotations=settings(timelimit="10"))
        assert not shared.node_of("long")
    finally:
        lab.real_slurm.command("scontrol", "delete", "reservation", "window")

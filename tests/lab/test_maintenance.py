"""The pause, observe-only mode and the way out. The last test takes gresgate out of this module's lab."""

import json

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import pods_path
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container, tpu_pod
from tests.support.labs import gresgate, is_untouched, let_slurm_be_polled, patch_node

pytestmark = pytest.mark.long

SHAPE = Shape(slurm_nodes=2, cloud=True, values={"slurm": {"taintNodes": True}, "pools": {"deleteAfterSeconds": 0.5}})


@pytest.fixture
def tpu(lab):
    return User(lab.api, "tpu")


def create_tpu_pod(tpu):
    tpu.api.create(pods_path("tpu"), {"metadata": {"name": "pod"}, "spec": tpu_pod("2x2")})


def test_a_pause_holds_deletions_of_pods_and_pools_until_it_ends(lab, hpc, tpu, slurm):
    hpc.create("pod", {"gpu": 1})
    create_tpu_pod(tpu)
    hpc.until_ready("pod"), tpu.until_ready("pod")
    assert "no time at all" in gresgate(lab, "pause", "--for", "0").stderr
    assert "paused until 20" in gresgate(lab, "pause", "--for", "2h").stdout
    slurm.scancel(hpc.job_of("pod"))
    tpu.delete("pod")
    hpc.until("pod", "be told", lambda: "paused deletions" in hpc.events("pod").get(Reason.DELETION_HELD, ""))
    wait_for(lambda: "paused deletions" in lab.api.items(paths.POOL_CLAIMS)[0]["status"]["message"], "the pool to stay")
    assert is_untouched(hpc, "pod")
    assert "resume" in gresgate(lab, "uninstall", "--end-pods").stderr
    gresgate(lab, "resume")
    hpc.until_gone("pod")
    wait_for(lambda: not lab.cloud_pools(), "the pool to go")


def test_an_observer_says_what_it_would_do_and_does_none_of_it(lab, mig, hpc, slurm):
    hpc.create("orphan", {"gpu": 1})
    hpc.until_ready("orphan")
    config = lab.plan.home / "gresgate.yaml"
    usual = config.read_text()
    lab.stop("gresgate")
    config.write_text(usual.replace("observeOnly: false", "observeOnly: true"))
    lab.api.patch(paths.KEEP_OFF_SLURM, {"spec": {"validationActions": ["Audit"]}})  # the chart would leave it out
    lab.start("gresgate")
    try:
        slurm.scancel(hpc.job_of("orphan"))
        patch_node(lab, "hpc-1", {"spec": {"unschedulable": True}})
        pod = {"metadata": {"name": "pod"}, "spec": {"containers": [container({"1g.10gb": 1})]}}
        reply = lab.api.http.post(pods_path("mig"), json=pod)
        assert "would hold this pod" in reply.headers["Warning"]
        assert reply.json()["spec"]["schedulerName"] == "default-scheduler"
        log = lab.processes.logs / "gresgate-0.log"
        wait_for(lambda: all(s in log.read_text() for s in ("would drain hpc-1", "DisruptionTarget")), "the reports")
        let_slurm_be_polled(lab)
        assert is_untouched(hpc, "orphan")
        assert lab.metric("gresgate_slurm_calls_total", call="drain") == 0
    finally:
        patch_node(lab, "hpc-1", {"spec": {"unschedulable": False}})
        lab.stop("gresgate")
        config.write_text(usual)
        lab.api.patch(paths.KEEP_OFF_SLURM, {"spec": {"validationActions": ["Deny"]}})
        lab.start("gresgate")


def test_uninstall_asks_before_it_ends_pods_can_be_resumed_and_leaves_nothing(lab, mig, hpc, tpu, slurm):
    mig.create("plain", {})
    mig.create("slice", {"7g.80gb": 1})
    mig.create("waiting", {"7g.80gb": 1})
    hpc.create("job", {"gpu": 1})
    create_tpu_pod(tpu)
    for user, name in ((mig, "plain"), (mig, "slice"), (hpc, "job"), (tpu, "pod")):
        user.until_ready(name)
    patch_node(lab, "hpc-1", {"spec": {"unschedulable": True}})
    wait_for(lambda: slurm.node("hpc-1")["reason"], "the drain")
    webhook = paths.named(paths.WEBHOOKS, "gresgate")

    planned = json.loads(gresgate(lab, "uninstall", "--dry-run", "--end-pods", "-o", "json").stdout)
    assert sorted(planned["pods"]) == ["hpc/job", "mig/slice", "mig/waiting", "tpu/pod"]
    refused = gresgate(lab, "uninstall")
    assert (refused.returncode, "--end-pods" in refused.stderr) == (1, True)
    assert lab.api.find(webhook) and is_untouched(mig, "waiting")

    lab.stop("gresgate")
    interrupted = gresgate(lab, "uninstall", "--end-pods", "--timeout=3")
    assert (interrupted.returncode, "must be running" in interrupted.stderr) == (1, True)
    lab.start("gresgate")
    assert gresgate(lab, "uninstall", "--end-pods").returncode == 0

    lab.stop("gresgate")
    assert [pod["metadata"]["name"] for pod in lab.api.items(paths.PODS)] == ["plain"]
    assert not (lab.api.find(webhook) or slurm.live_jobs() or lab.gpus("mig-0") or lab.cloud_pools())
    assert not slurm.node("hpc-1")["reason"]
    assert names.SLURM_TAINT not in json.dumps(
        [(n["spec"], n["metadata"]["labels"]) for n in lab.api.items(paths.NODES)]
    )
    assert not lab.api.find(paths.KEEP_OFF_SLURM)

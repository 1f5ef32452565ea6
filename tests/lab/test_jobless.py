"""GPU pods that have no Slurm job stay off Slurm's nodes, whatever their namespace and whether or not gresgate runs."""

import json

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import ApiError, pods_path
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support.labs import gresgate, is_untouched, namespace, on

TENANTS = {name: {"user": "bin"} for name in ("hpc", "unlabelled")}
SHAPE = Shape(mig_nodes=0, slurm_static_nodes=1, values={"slurm": {"tenants": TENANTS}})
GPU, SLICE = {"gpu": 1}, {"1g.10gb": 1}
OFF_SLURM = {"matchExpressions": [{"key": names.SLURM_LABEL, "operator": "DoesNotExist"}]}
AFFINITY = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [OFF_SLURM]}}}


@pytest.fixture(autouse=True)
def labelled(lab):
    namespace(lab, "unlabelled", managed=False)
    wait_for(lambda: len(lab.api.items(paths.NODES, labelSelector=names.SLURM_LABEL)) == 2, "the labels")


def refusal(user, limits, **spec):
    try:
        user.api.create(
            pods_path(user.namespace),
            {"metadata": {"name": "probe"}, "spec": {"containers": [container(limits)], **spec}},
            dryRun="All",
        )
    except ApiError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("name", "managed", "limits", "saying"),
    [
        ("default", False, GPU, "namespace default is no Slurm tenant"),
        ("default", False, SLICE, "namespace default is no Slurm tenant"),
        ("mig", True, GPU, "namespace mig is no Slurm tenant"),
        ("unlabelled", False, GPU, "lacked the label gresgate.io/managed=true"),
    ],
)
def test_a_gpu_pod_without_a_job_waits_and_says_why(lab, name, managed, limits, saying):
    user = namespace(lab, name, managed=managed)
    user.create("pod", limits, {}, {names.NEEDS_JOB: "true"})
    user.until_waiting("pod", Reason.NO_SLURM_JOB, saying)
    assert not user.node_of("pod")
    assert saying in gresgate(lab, "explain", "-n", name, "pod").stdout


def test_it_runs_on_a_gpu_outside_slurm(lab):
    user = User(lab.api, "default")
    user.create("pod", GPU, tolerations=[{"operator": "Exists"}])
    user.until_waiting("pod", Reason.NO_SLURM_JOB)
    resources = {"cpu": "1", "pods": "9", "nvidia.com/gpu": "1"}
    lab.api.create(paths.NODES, {"metadata": {"name": "own"}, "status": {"allocatable": resources}})
    try:
        user.until_waiting("pod", Reason.ADMITTED, "bound to own")
    finally:
        user.delete("pod", gracePeriodSeconds="0")
        lab.api.delete(paths.named(paths.NODES, "own"))


def test_naming_the_node_or_using_a_daemon_set_does_not_get_round_it(lab, hpc):
    assert "spec.nodeName is hpc-0" in refusal(User(lab.api, "default"), GPU, nodeName="hpc-0", affinity=AFFINITY)
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [container(GPU)], **on("hpc-0")}}
    spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
    lab.api.create(hpc.path("apps/v1", "daemonsets"), {"metadata": {"name": "greedy"}, "spec": spec})
    (pod,) = wait_for(hpc.pods, "its pod")
    hpc.until_waiting(pod["metadata"]["name"], Reason.NO_SLURM_JOB, "a DaemonSet's pods get none")


def test_while_gresgate_is_down_only_gpu_pods_are_kept_off(lab):
    user = User(lab.api, "default")
    lab.stop("gresgate")
    try:
        assert "must stay off Slurm's nodes" in refusal(user, GPU)
        assert "must stay off Slurm's nodes" in refusal(user, {"nvidia.com/gpu.shared": 1})
        assert not refusal(user, GPU, affinity=AFFINITY)
        user.create("cpu", {"cpu": 1, "gpu": 0}, **on("hpc-0"))
        (system := namespace(lab, "kube-system", managed=False)).create("validator", GPU)
        assert user.until_ready("cpu")["spec"]["nodeName"] == system.until_ready("validator")["spec"]["nodeName"]
    finally:
        lab.start("gresgate")


def test_a_replica_that_does_not_know_a_tenant_yet_lets_none_of_its_pods_through(lab, hpc):
    config = lab.plan.home / "gresgate.yaml"
    usual = config.read_text()
    lab.stop("gresgate")
    config.write_text(usual.replace('"hpc"', '"former"'))
    lab.start("gresgate")
    try:
        assert "has given the pod no job; try again" in refusal(hpc, GPU)
    finally:
        lab.stop("gresgate")
        config.write_text(usual)
        lab.start("gresgate")


def test_a_manifest_that_was_copied_into_a_tenant_gets_its_job_and_runs(hpc):
    hpc.create("pod", GPU, affinity=AFFINITY)
    assert hpc.until_ready("pod")["spec"]["nodeName"] == "hpc-0"


def test_a_pod_from_before_the_upgrade_runs_on_and_is_named(lab):
    user, binding = User(lab.api, "default"), lab.api.get(paths.KEEP_OFF_SLURM)
    lab.stop("gresgate")
    lab.api.delete(paths.KEEP_OFF_SLURM)
    try:
        wait_for(lambda: not refusal(user, GPU), "the policy to go")
        user.create("old", GPU)
        user.create("next", GPU)
        user.until_ready("old")
    finally:
        lab.api.create(
            paths.KEEP_OFF_SLURM.rpartition("/")[0], binding | {"metadata": {"name": binding["metadata"]["name"]}}
        )
        lab.start("gresgate")
    assert lab.metric("gresgate_pod_without_job", pod_namespace="default", pod_name="old", node="hpc-0") == 1
    done = gresgate(lab, "doctor", "-o", "json")
    told = [f"{f['result']}: {f['message']}" for f in json.loads(done.stdout)["findings"] if f["result"] != "ok"]
    assert done.returncode == 1 and is_untouched(user, "old")
    for saying in ("default/old on hpc-0", "default/next", "unlabelled"):
        assert any(line.startswith("failure") and saying in line for line in told), told


def test_uninstall_cleans_up_after_the_chart_has_gone(lab, hpc, slurm):
    """The last test, for it takes gresgate out of this module's lab."""
    for name in ("running", "gated"):
        hpc.create(name, GPU)
    hpc.until_ready("running"), hpc.until_waiting("gated", Reason.SLURM_PENDING)
    lab.stop("gresgate")
    switches = paths.named(paths.namespaced("v1", names.NAMESPACE, "configmaps"), "gresgate-switches")
    for path in (switches, paths.named(paths.WEBHOOKS, "gresgate"), paths.KEEP_OFF_SLURM):
        lab.api.delete(path)
    assert "--end-pods" in gresgate(lab, "uninstall").stderr
    assert len(slurm.live_jobs()) == 2
    done = gresgate(lab, "uninstall", "--end-pods", "--timeout=60")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, "Nothing is left.")
    assert not (hpc.pods() or lab.api.find(switches) or lab.api.items(paths.NODES, labelSelector=names.SLURM_LABEL))
    assert not any("RUNNING" in slurm.state(job) or "PENDING" in slurm.state(job) for job in slurm.live_jobs())

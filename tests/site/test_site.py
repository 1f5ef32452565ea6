"""The image and the chart on a real kubelet, with Slurm's accounting, run by the commands that the manual prints.

The tests share one site, and the last one uninstalls it.
"""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import jwt
import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import Api, ApiError, pod_path, pods_path
from gresgate.lab.plan import NAMESPACE, REAL_NODE, SLURM_USER, TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.site import cgroups
from gresgate.lab.site.guide import as_administrator, example
from gresgate.lab.site.images import BUSYBOX
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.startup import admits_slices
from gresgate.lab.user import User, container
from tests.site.prometheus import Prometheus
from tests.support.labs import is_untouched, namespace, on

pytestmark = pytest.mark.long

SHAPE = Shape(slurm_mig_nodes=1, slurm="real", accounting=True, site=True, replicas=2)
DOCS = Path(__file__).parents[2] / "docs"
SMALL = {"1g.10gb": 1}


@pytest.fixture
def research(lab):
    """The tenant of the install guide."""
    return User(lab.api, "research")


def manual(page, holding):
    return example(DOCS / page, "sh", holding)


def line_of(page, holding):
    return next(line for line in manual(page, holding).splitlines() if holding in line)


def run(user, name, limits, **spec):
    user.create(name, {}, containers=[container(limits) | {"image": BUSYBOX}], **spec)


def inside(lab, user, pod, command):
    return as_administrator(lab.plan, f"kubectl -n {user.namespace} exec {pod} -- sh -c '{command}'").split()


def own_pods(lab, name="gresgate"):
    pods = lab.api.items(paths.namespaced("v1", NAMESPACE, "pods"), labelSelector=f"app.kubernetes.io/name={name}")
    return {pod["metadata"]["name"]: pod for pod in pods}


def roll_out(lab, commands):
    old = set(own_pods(lab))
    as_administrator(lab.plan, commands)
    wait_for(lambda: not old & set(own_pods(lab)), "every replica to be replaced", 150)
    lab.wait_for_replicas()


def sacct(lab, name):
    """The words of the pod's row in the manual's report."""
    report = as_administrator(lab.plan, f"user={TENANT_USER}\n" + manual("slurm-setup.md", "sacct -X"))
    return next((row.split() for row in report.splitlines() if row.split()[0] == name), [])


@contextmanager
def under_load(user):
    """Runs one slice pod after another, and fails if one is refused or does not start. Yields those that ran.

    Dry runs keep the webhook busy in between, so that a replica that ends has requests on their way to it.
    """
    ran, over = [], threading.Event()

    def work():
        for name in itertools.takewhile(lambda _: not over.is_set(), (f"load-{n}" for n in itertools.count())):
            run(user, name, SMALL)
            user.until_ready(name)
            user.delete(name)
            ran.append(name)

    def ask():
        pod = {"metadata": {"name": "dry-run"}, "spec": {"containers": [container(SMALL)]}}
        while not over.wait(0.005):
            user.api.create(pods_path(user.namespace), pod, dryRun="All")

    with ThreadPoolExecutor(2) as pool:
        working, asking = pool.submit(work), pool.submit(ask)
        try:
            yield ran
        finally:
            over.set()
        working.result()
        asking.result()


def test_the_charts_pods_run_confined_and_have_not_been_restarted(lab):
    replicas, agents = own_pods(lab), own_pods(lab, "gresgate-agent")
    statuses = [status for pod in (replicas | agents).values() for status in pod["status"]["containerStatuses"]]
    assert [(s["ready"], s["restartCount"], s["containerID"].split(":")[0]) for s in statuses] == [
        (True, 0, "containerd")
    ] * 5
    look = "id -u; grep CapEff /proc/self/status; touch /tmp/file 2>&1 | grep -o Read-only"
    ours, replica = User(lab.api, NAMESPACE), min(replicas)
    assert inside(lab, ours, replica, look) == ["65532", "CapEff:", "0" * 16, "Read-only"]
    if cgroups.own_cgroups():
        assert inside(lab, ours, replica, "cat /sys/fs/cgroup/memory/memory.limit_in_bytes") == [str(2 * 2**30)]


def test_a_slice_pod_waits_for_its_job_runs_shows_in_sacct_and_is_gone_after_scancel(lab, research):
    run(research, "whole", {"7g.80gb": 1})
    research.until_ready("whole")
    run(research, "notebook", {"3g.40gb": 1})
    research.until_waiting("notebook", Reason.SLURM_PENDING)
    job = wait_for(lambda: research.job_of("notebook"), "the job's id")
    assert research.pod("notebook")["spec"]["schedulingGates"]
    assert as_administrator(lab.plan, f"squeue -h -j {job} -o %T").split() == ["PENDING"]

    research.delete("whole")
    assert research.until_ready("notebook")["spec"]["nodeName"] == REAL_NODE
    (piece,) = lab.order(REAL_NODE, "instances")
    assert piece["profile"] == "3g.40gb"
    devices = inside(lab, research, "notebook", 'find /dev -type c -name "nvidia*"')
    assert set(devices) == {"/dev/nvidiactl", *piece["devices"]}
    wait_for(lambda: "RUNNING" in sacct(lab, "research/notebook"), "the pod to show in sacct")
    assert "gres/mig=3" in sacct(lab, "research/notebook")[1].split(",")

    as_administrator(lab.plan, f"scancel {job}")
    research.until_gone("notebook")
    wait_for(lambda: not lab.gpus(REAL_NODE), "the slice to be destroyed")
    wait_for(lambda: "CANCELLED" in " ".join(sacct(lab, "research/notebook")), "sacct to show the end")


def test_a_gpu_pod_with_no_job_is_kept_off_slurms_nodes_also_while_gresgate_is_down(lab):
    stranger = namespace(lab, "stranger", managed=False)
    run(stranger, "scheduled", {"gpu": 1})
    why = wait_for(lambda: stranger.condition("scheduled", "PodScheduled").get("message"), "the scheduler's answer")
    assert "2 node(s) didn't match Pod's node affinity" in why
    for node in ("hpc-0", REAL_NODE):  # a played kubelet and the real one
        with pytest.raises(ApiError, match="it has no job"):
            run(stranger, node, {"gpu": 1}, nodeName=node)
        run(stranger, node, {"gpu": 1}, schedulerName="careless")
        lab.api.create(pod_path("stranger", node) + "/binding", {"metadata": {"name": node}, "target": {"name": node}})
        stranger.until(node, "be rejected", lambda node=node: stranger.pod(node)["status"]["phase"] == "Failed")
        assert stranger.pod(node)["status"]["reason"] == "NodeAffinity"
    lab.stop("gresgate")
    try:
        with pytest.raises(ApiError, match="must stay off Slurm's nodes"):
            run(stranger, "meanwhile", {"gpu": 1})
    finally:
        lab.start("gresgate")
    assert not stranger.node_of("scheduled")


def test_doctor_runs_a_real_pod_through_each_path(lab):
    command = line_of("install.md", "--run-pods").replace("busybox", BUSYBOX)
    findings = json.loads(as_administrator(lab.plan, f"{command} -o json || true"))["findings"]
    assert [finding for finding in findings if finding["result"] == "failure"] == []
    trials = [finding for finding in findings if finding["check"] == "trial-pod"]
    untried = [finding["message"] for finding in trials if finding["result"] != "ok"]
    assert len(trials) - len(untried) == 5
    assert len(untried) == 2 and all("you have no Slurm user there" in message for message in untried)
    assert sum(f"ran on {REAL_NODE}, as Slurm job" in finding["message"] for finding in trials) == 2


def test_a_token_is_renewed_in_seconds_and_a_bad_one_is_refused(lab, research):
    replicas, expiry = set(own_pods(lab)), lab.metric("gresgate_token_expiry_timestamp_seconds")
    secret = paths.named(paths.namespaced("v1", NAMESPACE, "secrets"), "slurm-token")
    forged = jwt.encode({"sun": SLURM_USER, "exp": 2**31}, "another key" * 4)
    lab.api.patch(secret, {"stringData": {"token": forged}})
    wait_for(lambda: lab.metric("gresgate_edit_refused", part="token"), "the refusal", 15)
    run(research, "meanwhile", SMALL)
    research.until_ready("meanwhile")

    as_administrator(lab.plan, manual("slurm-setup.md", "scontrol token"))
    wait_for(lambda: lab.metric("gresgate_token_expiry_timestamp_seconds") > expiry, "the new token", 15)
    run(research, "afterwards", SMALL)
    research.until_ready("afterwards")
    assert set(own_pods(lab)) == replicas


def test_a_tenant_is_added_by_helm_with_no_restart_and_by_nobody_but_an_admin(lab, research):
    replicas, newcomer = set(own_pods(lab)), namespace(lab, "newcomer")
    upgrade = manual("operations.md", "helm upgrade").rstrip()
    as_administrator(lab.plan, f"{upgrade} --set slurm.tenants.newcomer.user={TENANT_USER}")

    def admitted():
        with suppress(ApiError):
            return newcomer.create("pod", {}, containers=[container(SMALL) | {"image": BUSYBOX}])

    assert names.NEEDS_JOB in wait_for(admitted, "the new tenant", 10)["metadata"]["annotations"]
    newcomer.until_ready("pod")

    config = paths.named(paths.namespaced("v1", NAMESPACE, "configmaps"), "gresgate")
    spoilt = {"data": {"gresgate.yaml": "slurm: [}"}}
    role = {"roleRef": {"kind": "ClusterRole", "name": "edit"}, "subjects": [{"kind": "User", "name": "alice"}]}
    bindings = paths.namespaced("rbac.authorization.k8s.io/v1", NAMESPACE, "rolebindings")
    lab.api.create(bindings, {"metadata": {"name": "helper"}, **role})
    helper = Api(lab.plan.kubeconfig_of("alice"))
    wait_for(lambda: helper.answers(config), "her role")
    with pytest.raises(ApiError, match="only a cluster administrator"):
        helper.patch(config, spoilt)
    lab.api.patch(config, spoilt)
    wait_for(lambda: "EditRefused" in User(lab.api, NAMESPACE).events("gresgate"), "the refusal", 10)
    run(research, "meanwhile", SMALL)
    research.until_ready("meanwhile")
    as_administrator(lab.plan, f"helm rollback gresgate -n {NAMESPACE} --force-conflicts")
    wait_for(lambda: not lab.metric("gresgate_edit_refused", part="tenants"), "the chart's tenants", 10)
    assert set(own_pods(lab)) == replicas


def test_an_upgrade_and_a_rollback_under_load_refuse_no_pod_and_end_none(lab, research):
    run(research, "steady", {"3g.40gb": 1})
    before, job = research.until_ready("steady")["status"]["containerStatuses"], research.job_of("steady")
    changes = " --set mig.reserveAfterSeconds=90 --set agent.podAnnotations.release=next"
    agents = set(own_pods(lab, "gresgate-agent"))
    with under_load(research) as ran:
        roll_out(lab, manual("operations.md", "helm upgrade").rstrip() + changes)
        assert not agents & set(own_pods(lab, "gresgate-agent"))
        during_upgrade = len(ran)
        roll_out(lab, f"helm rollback gresgate -n {NAMESPACE}")
    assert 0 < during_upgrade < len(ran)
    assert is_untouched(research, "steady")
    assert research.pod("steady")["status"]["containerStatuses"] == before
    assert Operator(lab.plan).state(job) == "RUNNING"


def test_prometheus_scrapes_every_pod_and_alerts_on_one_that_had_its_gpu_before_the_guard(lab):
    legacy, firing = namespace(lab, "legacy", managed=False), 'ALERTS{alertstate="firing"}'
    exempt = " --set 'slurm.exemptNamespaces={kube-system,legacy}'"
    roll_out(lab, manual("operations.md", "helm upgrade").rstrip() + exempt)
    run(legacy, "old", {"gpu": 1}, **on("hpc-0"))
    legacy.until_ready("old")
    prometheus, pods = Prometheus(lab), {*own_pods(lab), *own_pods(lab, "gresgate-agent")}
    wait_for(lambda: {series["instance"] for series in prometheus.series("up == 1")} == pods, "each pod's scrape")
    assert prometheus.series(firing) == []

    roll_out(lab, f"helm rollback gresgate -n {NAMESPACE}")
    (alert,) = wait_for(lambda: prometheus.series(firing), "an alert")
    assert (alert["alertname"], alert["pod_name"], alert["node"]) == ("GresgatePodHasNoJob", "old", "hpc-0")
    assert is_untouched(legacy, "old")


def test_a_failed_pod_fails_its_job_and_gives_its_slice_back(lab, research):
    run(research, "doomed", SMALL, restartPolicy="Never")
    research.until_ready("doomed")
    lab.fail_pod("research", "doomed")
    wait_for(lambda: "FAILED" in sacct(lab, "research/doomed"), "sacct to show the failure")
    assert research.pod("doomed")["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 137
    wait_for(lambda: not lab.gpus(REAL_NODE), "the slice to be destroyed")


def test_a_broken_gpu_ends_its_pod_and_the_node_serves_again_once_repaired(lab, research):
    run(research, "unlucky", SMALL)
    research.until_ready("unlucky")
    lab.fail_gpu(REAL_NODE, 0)
    research.until("unlucky", "go", lambda: not research.pod("unlucky"), 150)
    lab.repair(REAL_NODE)
    wait_for(lambda: admits_slices(lab), "gresgate, which went down with the node, to be back", 150)
    run(research, "next", SMALL)
    research.until("next", "run", lambda: research.pod("next")["status"]["phase"] == "Running", 90)


def test_helm_uninstall_under_load_leaves_no_job_slice_or_gated_pod(module_lab):
    site = module_lab  # with nothing installed, there is nothing to clear afterwards
    research, slurm = User(site.api, "research"), Operator(site.plan)
    run(research, "running", {"4g.40gb": 1})
    research.until_ready("running")
    run(research, "waiting", {"7g.80gb": 1})
    research.until_waiting("waiting", Reason.SLURM_PENDING)
    research.create_set("comes-back", {"containers": [container(SMALL) | {"image": BUSYBOX}]})
    wait_for(lambda: len(slurm.live_jobs()) == 3, "a job for each pod")

    as_administrator(site.plan, line_of("operations.md", "helm uninstall"))
    assert slurm.live_jobs() == []
    assert site.gpus(REAL_NODE) == []
    assert [pod for pod in site.api.items(paths.PODS) if pod["spec"].get("schedulingGates")] == []
    assert not research.pod("running") and not research.pod("waiting")
    assert site.api.items(paths.NODES, labelSelector=names.SLURM_LABEL) == []
    wait_for(lambda: not User(site.api, NAMESPACE).pods(), "the chart's pods to go", 60)
    as_administrator(site.plan, line_of("operations.md", "kubectl delete -f deploy/chart/crds"))

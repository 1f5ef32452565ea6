"""explain, status, doctor, the metrics and the examples, as users meet them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.plan import Shape
from gresgate.lab.ports import allot_ports, is_listening
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.inventory import token
from gresgate.lab.user import User, container
from tests.support.controllers import EXAMPLES, example
from tests.support.labs import gresgate, namespace

SHAPE = Shape(slurm_nodes=2, slurm="real", cloud=True)


def shell(lab, script):
    command = ["sh", "-ec", f'. "$1/env"; {script}', "sh", lab.plan.home]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HOME": str(lab.plan.home)})


def report(lab, *words, **options):
    return json.loads(gresgate(lab, *words, "-o", "json", **options).stdout)


@pytest.fixture(scope="module")
def rights(module_lab):
    """A kubeconfig for each of Kubernetes' own roles, in namespace mig alone."""
    api, kubeconfigs = module_lab.api, {}
    for role in ("edit", "view"):
        subject = {"kind": "ServiceAccount", "namespace": "mig", "name": role}
        binding = {"metadata": {"name": role}, "roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]}
        api.create(paths.namespaced("v1", "mig", "serviceaccounts"), {"metadata": {"name": role}})
        api.create(paths.namespaced("rbac.authorization.k8s.io/v1", "mig", "rolebindings"), binding)
        kubeconfigs[role] = path = api.write_kubeconfig(module_lab.plan.home / role, api.token_for("mig", role))
        config = json.loads(path.read_text())
        config["contexts"][0]["context"]["namespace"] = "mig"
        path.write_text(json.dumps(config))
    return kubeconfigs


@pytest.fixture
def crowd(lab, mig):
    """One tenant has a slice, another has a pod in the queue, and mig/mine waits behind it."""
    holder, other = namespace(lab, "secretive"), namespace(lab, "secretive-too")
    holder.create("hidden-holder", {"4g.40gb": 1})
    holder.until_ready("hidden-holder")
    other.create("hidden-waiter", {"7g.80gb": 1})
    other.until_waiting("hidden-waiter", Reason.NO_SLICE_FREE)
    mig.create("mine", {"4g.40gb": 1})
    mig.until_waiting("mine", Reason.NO_SLICE_FREE)


def test_a_tenant_learns_why_and_what_is_free_and_nothing_of_other_tenants(lab, crowd, rights):
    told = report(lab, "explain", "mine", kubeconfig=rights["edit"])
    assert (told["reason"], told["evidence"]["placeInQueue"]) == (Reason.NO_SLICE_FREE, 2)
    assert told["evidence"]["freeSlices"]["3g.40gb"] == 1
    assert "starting at slot 0" in told["evidence"]["whyItDoesNotFit"]
    seen = json.dumps(told) + gresgate(lab, "status", kubeconfig=rights["edit"]).stdout
    assert "mig/mine" in seen and "hidden" not in seen and "secretive" not in seen
    assert report(lab, "explain", "mine", kubeconfig=rights["view"])["message"] == told["message"]
    foreign = gresgate(lab, "explain", "-n", "secretive-too", "hidden-waiter", kubeconfig=rights["edit"])
    assert (foreign.returncode, "forbidden" in foreign.stderr) == (1, True)
    assert {item["name"] for item in report(lab, "explain", "-A")["items"]} == {"mine", "hidden-waiter"}


def test_explain_follows_a_slurm_pod_from_the_queue_to_its_end(lab, hpc, slurm):
    for name in ("first", "second"):
        hpc.create(name, {"gpu": 1})
        hpc.until_ready(name)
    hpc.create("third", {"gpu": 1})
    hpc.until_waiting("third", Reason.SLURM_PENDING, "(Resources)")
    told = yaml.safe_load(shell(lab, "kubectl gresgate explain -n hpc pod/third -o yaml").stdout)
    assert (told["reason"], told["evidence"]["slurmJob"]) == (Reason.SLURM_PENDING, hpc.job_of("third"))
    assert report(lab, "explain", "-n", "hpc", "first")["reason"] == Reason.RUNNING
    slurm.scancel(hpc.job_of("first"))
    hpc.until_gone("first")
    assert report(lab, "explain", "-n", "hpc", "first")["reason"] == Reason.JOB_ENDED
    missing = gresgate(lab, "explain", "-n", "hpc", "fourth")
    assert (missing.returncode, missing.stderr) == (1, "gresgate: there is no pod fourth in namespace hpc\n")


def test_explain_says_what_manifests_would_meet_and_creates_nothing(lab):
    def pod(limits):
        return {"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [container(limits)]}}

    examples = [example(name)[-1] for name in ("inference", "slurm-gang", "tpu-job")]
    jobs = [{"name": "workers", "template": {"spec": examples[2]["spec"]}}]
    jobset = {"kind": "JobSet", "metadata": {"name": "set", "namespace": "tpu"}, "spec": {"replicatedJobs": jobs}}
    listed = {
        "kind": "List",
        "items": [jobset, {"kind": "Service"}, pod({}), pod({"7g.80gb": 2}), pod({"1c.3g.40gb": 1})],
    }
    saved = "\ufeff" + yaml.safe_dump_all([*examples, None, listed]).replace("\n", "\r\n")
    done = gresgate(lab, "explain", "-n", "mig", "-f", "-", "-o", "json", stdin=saved)
    told = json.loads(done.stdout)["items"]
    assert [item["reason"] for item in told] == [
        *(Reason.ADMITTED, Reason.SLURM_PENDING, Reason.POOL_PROVISIONING, Reason.POOL_PROVISIONING),
        *(Reason.ADMITTED, Reason.NEVER_FITS, Reason.REFUSED),
    ]
    assert "240 minutes" in told[1]["message"] and "2 x ct6e-standard-4t" in told[3]["message"]
    assert (done.returncode, lab.api.items(paths.PODS), lab.api.items(paths.POOL_CLAIMS)) == (1, [], [])


def manifest(kind="Pod", limits={"nvidia.com/gpu": 1}, key="limits", **metadata):  # noqa: B006
    spec = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "work", "resources": {key: limits}}]}
    version, spec = ("v1", spec) if kind == "Pod" else ("batch/v1", {"template": {"spec": spec}})
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "p", **metadata}, "spec": spec}


@pytest.mark.parametrize(
    ("written", "saying"),
    [
        (manifest(key="limit"), 'unknown field "spec.containers[0].resources.limit"'),
        (manifest(limits={"nvidia.com/gpus": 1}), "did you mean nvidia.com/gpu?"),
        (manifest(limits={"nvidia.com/MIG-1g.5gb": 1}), "did you mean nvidia.com/mig-1g.5gb?"),
        (manifest(annotations={"slurm.gresgate.io/partition": "hihg"}), "did you mean 'high'?"),
        (manifest(limits={"nvidia.com/gpu": 8}), "No Slurm node can take the pod"),
        (manifest(annotations={"gresgate.io/timelimit": "5"}), "did you mean slurm.gresgate.io/timelimit?"),
        (
            manifest("Job", annotations={"slurm.gresgate.com/timelimit": "5"}),
            "did you mean slurm.gresgate.io/timelimit?",
        ),
        (manifest("Job", labels={"slurm.gresgate.io/timelimit": "5"}), "did you mean to make it an annotation?"),
        (manifest("Job") | {"apiVersion": "batch/v2"}, "the cluster has no kind Job in batch/v2"),
    ],
)
def test_explain_catches_a_near_miss_in_a_file(lab, written, saying):
    done = gresgate(lab, "explain", "-n", "hpc", "-f", "-", stdin=yaml.safe_dump(written))
    assert (done.returncode, saying in done.stdout) == (1, True), done.stdout


def test_explain_names_the_kinds_in_a_file_that_has_no_pod(lab):
    written = yaml.safe_dump_all([manifest() | {"kind": "pod"}, manifest() | {"kind": None}])
    done = gresgate(lab, "explain", "-f", "-", stdin=written)
    assert (done.returncode, "it has kind: pod, no kind" in done.stderr) == (2, True), done.stderr


def test_explain_reads_an_unquoted_time_as_kubectl_does(lab):
    written = yaml.safe_dump(manifest(annotations={"slurm.gresgate.io/timelimit": "LIMIT"})).replace("LIMIT", "4:00:00")
    assert "240 minutes" in report(lab, "explain", "-n", "hpc", "-f", "-", stdin=written)["message"]


@pytest.mark.parametrize(
    ("where", "written", "saying"),
    [
        ("hpc", manifest(annotations={"gresgate.io/timelimit": "5"}), "did you mean slurm.gresgate.io/timelimit?"),
        ("hpc", manifest("Job", annotations={"slurm.gresgate.com/qos": "a"}), "did you mean slurm.gresgate.io/?"),
        ("hpc", manifest("Job", labels={"slurm.gresgate.io/timelimit": "5"}), "make it an annotation?"),
        ("default", manifest(limits={"nvidia.com/mig-1g.10gb": 1}), "did you mean to label it"),
        ("hpc", manifest("Job", annotations={"slurm.gresgate.io/timelimit": "5"}), None),
    ],
)
def test_kubectl_warns_of_what_would_be_dropped(lab, where, written, saying):
    done = shell(lab, f"echo '{json.dumps(written)}' | kubectl -n {where} create --dry-run=server -f -")
    assert (done.returncode, saying in done.stderr if saying else not done.stderr) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (("status", "-n", "hcp"), "did you mean 'hpc'?"),
        (("status", "--pool", "migg"), "did you mean 'mig'?"),
        (("doctor", "-n", "hpc"), "did you mean -n gresgate-system?"),
        (("usage", "--by", "users"), "did you mean 'user'?"),
    ],
)
def test_a_wrong_name_is_not_answered_as_if_it_were_right(lab, words, saying):
    done = gresgate(lab, *words)
    assert (done.returncode, done.stdout, saying in done.stderr) == (2, "", True)


def test_a_sweep_is_explained_once_and_its_pods_are_told_apart(lab, hpc, mig):
    mig.create_job("sweep", {"containers": [container({"1g.10gb": 1})]}, pods=20)
    hpc.create_job("sweep", {"containers": [container({"gpu": 1})]}, pods=4)

    def headings():
        lines = gresgate(lab, "explain", "-n", "mig", "job/sweep").stdout.splitlines()
        return sorted(line.split(" ", 1)[1] for line in lines if line.startswith("mig/"))

    wait_for(lambda: headings() == ["and 12 more: NoSliceFree", "and 6 more: Running"], "two groups")
    drawing = gresgate(lab, "status", "--node", "mig-0").stdout
    running = [pod["metadata"]["name"] for pod in mig.pods() if pod["spec"].get("nodeName")]
    assert ([name for name in running if f"mig/{name}" not in drawing], "free" in drawing) == ([], False)
    wait_for(lambda: len(set(lab.real_slurm.command("squeue", "-h", "-o", "%.8j").split())) == 4, "four names")


def test_explain_names_the_quota_that_holds_a_job_back(lab):
    user = namespace(lab, "rationed")
    lab.api.create(user.path("v1", "resourcequotas"), {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}})
    user.create_job("held", {"containers": [container({"1g.10gb": 1})]})
    wait_for(lambda: "FailedCreate" in user.events("held"), "the refusal")
    for words in ((), ("job/held",)):
        (told,) = report(lab, "explain", "-n", "rationed", *words)["items"]
        assert (told["name"], told["reason"], "quota" in told["message"]) == ("Job/held", Reason.NOT_CREATED, True)


def test_status_shows_a_pause_and_a_drain_in_slurm_and_works_while_the_service_is_down(lab, slurm):
    slurm.set_drain("hpc-0", "bad fan")
    gresgate(lab, "pause")
    try:
        wait_for(lambda: "Deletions are paused" in gresgate(lab, "status").stdout, "the pause to show")
        (node,) = report(lab, "status", "--node", "hpc-0")["nodes"]
        assert (node["problem"], node["gpus"][0]["use"]) == ("it is DRAIN in Slurm (bad fan)", "OutOfService")
        lab.stop("gresgate")
        without = report(lab, "status")
    finally:
        lab.start("gresgate")
        gresgate(lab, "resume")
        slurm.set_drain("hpc-0", "")
    assert [node["gpus"][0]["use"] for node in without["nodes"]] == ["Slurm", "Slurm", "Slices"]
    assert without["notices"] == ["Slurm's jobs are not shown: gresgate does not answer"]


def test_a_locale_that_cannot_show_a_name_gets_it_escaped(lab, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    pod = {"kind": "Pod", "metadata": {"name": "café"}, "spec": {"containers": [container({})]}}
    assert "caf\\xe9" in gresgate(lab, "explain", "-n", "mig", "-f", "-", stdin=json.dumps(pod)).stdout


def test_status_draws_slots_with_their_owners_and_follows_changes(lab, crowd, mig):
    drawing = gresgate(lab, "status").stdout
    assert "secretive/hidden-holder 4g.40gb" in drawing and drawing.count("free") >= 4 and "\x1b" not in drawing
    assert [row["pod"] for row in report(lab, "status")["queue"]] == ["secretive-too/hidden-waiter", "mig/mine"]
    command = [sys.executable, "-m", "gresgate", "status", "--watch", f"--kubeconfig={lab.plan.kubeconfig}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        try:
            assert any("mig/mine" in line for line in watching.stdout)
            mig.create("new", {"1g.10gb": 1})
            assert any("[mig/new ]" in line for line in watching.stdout)
        finally:
            watching.terminate()


def test_the_metrics_tell_who_waits_and_who_holds_which_slice(lab, crowd):
    assert lab.metric("gresgate_waiting_pods", reason=Reason.NO_SLICE_FREE, profile="7g.80gb") == 1
    assert lab.metric("gresgate_oldest_wait_seconds") > 0
    assert lab.metric("gresgate_fragmentation_ratio") == 1
    assert 0 < lab.metric("gresgate_slurm_state_age_seconds") < 30
    port = allot_ports(["agent"])["agent"]
    lab.order("mig-0", "stop_agent")
    lab.order("mig-0", "start_agent", metrics_port=port)
    wait_for(lambda: is_listening(port), "the agent's metrics")

    def owners():
        (family,) = text_string_to_metric_families(httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text)
        return [(s.labels["pod_name"], s.labels["profile"]) for s in family.samples]

    assert wait_for(owners, "an owner") == [("hidden-holder", "4g.40gb")]


def findings(done):
    return {f["check"]: f for f in json.loads(done.stdout)["findings"] if f["result"] != "ok"}


def test_doctor_finds_a_healthy_lab_healthy(lab):
    done = shell(lab, "gresgate doctor -o json")
    assert (done.returncode, findings(done)) == (0, {})
    checks = {finding["check"] for finding in json.loads(done.stdout)["findings"]}
    assert checks >= {"webhook", "tenants", "slurm-guard", "slurm-node-labels", "jobless-pods", "slurm-kill-wait"}


def test_doctor_runs_a_pod_through_each_path_and_says_which_it_could_not_try(lab, mig):
    def trials(*options):
        found = report(lab, "doctor", "--run-pods=any", *options)["findings"]
        return [(f["result"], f["message"]) for f in found if f["check"] == "trial-pod"]

    whole, carved, cloud = trials()
    assert whole[0] == "ok" and "in hpc with nvidia.com/gpu ran on hpc-" in whole[1] and "as Slurm job" in whole[1]
    assert carved == ("ok", "A pod in mig with nvidia.com/mig-1g.10gb ran on mig-0")
    assert cloud == ("skipped", "GpuPool tpu would have to buy nodes")
    wait_for(lambda: not lab.api.items(paths.PODS), "its pods to go")
    mig.create("holder", {"7g.80gb": 1})
    mig.until_ready("holder")
    result, message = trials("--timeout=3")[1]
    assert (result, "No GPU has room" in message) == ("skipped", True)


def test_doctor_finds_each_fault_and_gives_its_fix(lab, tmp_path):
    User(lab.api, "default").create("plugin", {}, {"app": "nvidia-device-plugin-daemonset"}, nodeName="mig-0")
    (tmp_path / "token").write_text(token(lab.plan, seconds=3600))
    slurm = {
        "url": lab.plan.slurm_url,
        "tokenFile": str(tmp_path / "token"),
        "tenants": {"a": {"user": "b", "partitions": ["gpu"]}},
    }
    (tmp_path / "config").write_text(json.dumps({"installation": "new", "slurm": slurm}))
    lab.stop("gresgate")  # first, or it might bring the nodes' labels in line with this name
    lab.api.patch(paths.named(paths.NODES, "mig-0"), {"metadata": {"labels": {"slurm.gresgate.io/node-name": "hpc-1"}}})
    try:
        done = shell(lab, f"gresgate doctor -o json --config {tmp_path}/config")
        (tmp_path / "token").write_text(token(lab.plan, seconds=-60))
        expired = findings(gresgate(lab, "doctor", "-o", "json", f"--slurm-token-file={tmp_path}/token"))
    finally:
        lab.api.patch(
            paths.named(paths.NODES, "mig-0"), {"metadata": {"labels": {"slurm.gresgate.io/node-name": None}}}
        )
        lab.start("gresgate")
    found = findings(done)
    assert done.returncode == 1 and all(finding["fix"] for finding in found.values())
    assert found.keys() == {
        "gpu-operator",
        "webhook",
        "tenants",
        "slurm-guard",
        "slurm-node-labels",
        *(f"slurm-{n}" for n in ("token", "partitions", "node-names", "kill-wait", "tenant", "memory")),
    }
    assert (expired["slurm-token"]["message"], expired["slurm"]["result"]) == ("It has expired", "failure")


def is_tried_elsewhere(name):
    """Says whether another lab's tests read the example, which then needs that lab's nodes or a controller's part."""
    others = (path for path in Path(__file__).parent.glob("test_*.py") if path.name != Path(__file__).name)
    return any(f'example("{name}")' in path.read_text() for path in others)


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.iterdir() if not is_tried_elsewhere(path.stem)))
def test_an_example_runs(lab, name):
    spec = example(name)[-1]["spec"]
    assert shell(lab, f"kubectl apply -f {EXAMPLES / name}.yaml").returncode == 0

    def running():
        pods = lab.api.items(paths.PODS, fieldSelector="status.phase=Running,spec.schedulerName=gresgate")
        return len(pods) == spec.get("parallelism", spec.get("replicas", 1))

    wait_for(running, "its pods to run")

"""Shared GPUs as users meet them: admission, explain, status, the page and the way out, which the last test takes."""

import json

import pytest
from playwright.sync_api import expect

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import Api, ApiError, pod_path, pods_path
from gresgate.lab.plan import POOL_LABEL, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User
from tests.lab.test_page import page  # noqa: F401
from tests.support.controllers import example
from tests.support.labs import gpu_node, gresgate, patch_node
from tests.support.shared_nodes import GPU, LARGE, NODE, SMALL, gpus_of, is_whole_and_unused, run, stopped

pytestmark = pytest.mark.long

VALUES = {"slurm": {"loans": {"idleSeconds": 1, "maxGpus": 1}}, "wholeGpuNamespaces": ["mig"]}
SHAPE = Shape(slurm_nodes=0, shared_nodes=1, gpus=3, values=VALUES)
OUTSIDE = "mig-0"


def report(lab, *words):
    return json.loads(gresgate(lab, *words, "-o", "json").stdout)


@pytest.fixture(scope="module", autouse=True)
def example_pool(module_lab):
    """The example's GpuPool takes over the node that is not Slurm's."""
    (pool,) = example("shared-pool")
    module_lab.api.create(paths.GPU_POOLS, pool, fieldValidation="Strict")
    labels = pool["spec"]["nodeSelector"]["matchLabels"] | {POOL_LABEL: None}
    patch_node(module_lab, OUTSIDE, {"metadata": {"labels": labels}})
    wait_for(lambda: (gpu_node(module_lab, OUTSIDE) or {"spec": {}})["spec"].get("onDemand"), "the node to join it")
    wait_for(lambda: is_whole_and_unused(module_lab, OUTSIDE), "its GPUs to be whole")


@pytest.fixture
def example_pods(lab, shared):
    for pod in example("shared-pods"):
        lab.api.create(pods_path("shared"), pod)
    shared.until_ready("train"), shared.until_ready("notebook")


def test_only_the_webhook_gives_a_pod_the_profile_that_ignores_whole_gpus(lab, hpc):
    forged = {"schedulerName": names.WHOLE_GPU_SCHEDULER}
    with pytest.raises(ApiError, match="serves only namespaces"):
        User(lab.api, "default").create("outsider", GPU, **forged)
    with pytest.raises(ApiError, match="neither mirror pods"):
        hpc.create("mirror", {}, {}, {"kubernetes.io/config.mirror": "1"}, nodeName=NODE, **forged)
    assert hpc.create("cpu", {}, **forged)["spec"]["schedulerName"] == "default-scheduler"
    assert hpc.create("plugin", GPU, **forged)["spec"]["schedulerName"] == names.SCHEDULER


def test_a_tenant_cannot_change_which_gpus_its_pod_was_granted(lab, shared):
    subject = {"kind": "ServiceAccount", "namespace": "shared", "name": "default"}
    binding = {"metadata": {"name": "edit"}, "roleRef": {"kind": "ClusterRole", "name": "edit"}, "subjects": [subject]}
    lab.api.create(shared.path("rbac.authorization.k8s.io/v1", "rolebindings"), binding)
    tenant = Api(lab.api.write_kubeconfig(lab.plan.home / "tenant", lab.api.token_for("shared", "default")))
    run(shared, {"train": GPU})
    wait_for(lambda: tenant.answers(pods_path("shared")), "the tenant's rights")
    with pytest.raises(ApiError, match="by gresgate alone"):
        tenant.patch(pod_path("shared", "train"), {"metadata": {"annotations": {names.GRANT: '{"gpus": [2]}'}}})


def test_status_and_the_metrics_show_who_has_each_gpu(lab, shared, example_pods):
    status = report(lab, "status")
    (node,) = (node for node in status["nodes"] if node["name"] == NODE)
    (whole,), (carved,), (loan,) = gpus_of(lab, shared, "train"), gpus_of(lab, shared, "notebook"), status["loans"]
    uses = {gpu["slurmIndex"]: (gpu["use"], gpu["job"], [s["owner"] for s in gpu["slices"]]) for gpu in node["gpus"]}
    assert uses.pop(whole) == ("Pod", shared.job_of("train"), ["shared/train"])
    assert uses.pop(carved) == ("Slices", loan["job"], ["shared/notebook"])
    assert list(uses.values()) == [("Free", None, [])]
    assert (node["lends"], loan["node"], loan["gpu"], loan["state"], loan["slices"]) == (True, NODE, carved, "Open", 1)
    drawing = gresgate(lab, "status").stdout
    assert all(words in drawing for words in ("shared/train whole", "free, whole", "LOAN", "Open"))
    assert (lab.metric("gresgate_whole_gpus"), lab.metric("gresgate_loans", state="Open")) == (1, 1)

    def free_slices():
        return {pool["name"]: pool["freeSlices"] for pool in report(lab, "status")["pools"]}

    wait_for(lambda: free_slices() == {"shared": 6, "h100": 21, "mig": 0}, "only the borrowed GPU to count as free")


def test_the_page_shows_who_has_each_gpu(lab, example_pods, page):  # noqa: F811
    page.goto(lab.page_address())
    node = page.locator(".node", has_text=NODE)
    expect(node.locator(".whole")).to_have_text("shared/train\nwhole")
    expect(node.locator(".size-1")).to_have_text("shared/notebook\n1g.10gb")
    expect(node).to_contain_text("free, whole")
    expect(page.locator("#loans")).to_contain_text("Open")


def test_explain_follows_a_loan_to_its_end_and_a_gpu_that_stays_carved_is_reported(lab, shared, slurm, example_pods):
    (loan,) = report(lab, "status")["loans"]
    (whole,) = gpus_of(lab, shared, "train")
    assert report(lab, "explain", "-n", "shared", "train")["evidence"]["holds"] == [f"all of GPU {whole}"]
    assert f"which Slurm job {loan['job']} has borrowed" in gresgate(lab, "explain", "-n", "shared", "notebook").stdout
    shared.create("large", LARGE)
    shared.until_waiting("large", Reason.LOANS_AT_LIMIT)
    told = report(lab, "explain", "-n", "shared", "large")
    assert (told["reason"], told["evidence"]["borrowedGpus"]) == (Reason.LOANS_AT_LIMIT, 1)
    shared.delete("large")

    with stopped(lab, "agent", NODE):
        slurm.scancel(loan["job"])
        wait_for(lambda: lab.metric("gresgate_loan_due_back", slurm_job=str(loan["job"])), "the loan to be due")
        assert report(lab, "status")["loans"][0]["note"].startswith("its job is CANCELLED")
    shared.until_gone("notebook")
    assert report(lab, "explain", "-n", "shared", "notebook")["reason"] == Reason.LOAN_ENDED
    wait_for(lambda: not lab.metric("gresgate_loan_due_back"), "the loan to go back")


def test_explain_says_how_many_whole_gpus_are_free_outside_slurm(lab, mig):
    run(mig, {"slice": SMALL, "one": GPU})
    mig.create("two", {"gpu": 2})
    mig.until_waiting("two", Reason.NO_GPU_FREE)
    assert report(lab, "explain", "-n", "mig", "two")["evidence"] == {"placeInQueue": 1, "freeGpus": 1}
    assert [row["asks"] for row in report(lab, "status")["queue"]] == ["2 x GPU"]


def test_uninstall_leaves_every_gpu_whole_and_no_job(lab, mig, slurm, example_pods):
    run(mig, {"slice": SMALL, "one": GPU})
    assert sorted(report(lab, "uninstall", "--dry-run")["pods"]) == [
        *("mig/one", "mig/slice", "shared/notebook", "shared/train")
    ]
    with stopped(lab, "gresgate"):  # so that the pods have gone while their slices are still allotted
        assert gresgate(lab, "uninstall", "--end-pods", "--timeout=5").returncode == 1
    done = gresgate(lab, "uninstall", "--end-pods")
    assert done.returncode == 0, done.stderr
    assert is_whole_and_unused(lab, NODE) and is_whole_and_unused(lab, OUTSIDE)
    assert not (slurm.live_jobs() or lab.api.items(paths.GPU_NODES))
    assert [path.name for path in (lab.plan.root_of(NODE) / "run/gresgate/fence").iterdir()] == ["epilog-ran"]

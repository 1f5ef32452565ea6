"""Pods get from the agent exactly the whole GPUs that real Slurm granted, or none. Outside Slurm the ledger decides."""

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import ApiError
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import POOL_LABEL, TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container
from tests.support.labs import gpu_node, namespace, on, patch_node
from tests.support.shared_nodes import (
    GPU,
    HALF,
    HURRIED,
    LARGE,
    NODE,
    SMALL,
    carved,
    gpus_of,
    granted,
    is_whole_and_unused,
    run,
    run_gang,
    running_sbatch,
)

pytestmark = pytest.mark.long

VALUES = {
    "slurm": HURRIED | {"tenants": {"rivals": {"user": TENANT_USER, "wholeGpus": "Agent"}}},
    "wholeGpuNamespaces": ["mig"],
}
SHAPE = Shape(mig_nodes=1, slurm_nodes=1, shared_nodes=2, gpus=4, slurm="real", values=VALUES)
HERE = on(NODE)
IN_ORDER, SHUFFLED = [0, 1, 2, 3], [2, 3, 0, 1]


def seen_by(lab, name):
    """The GPUs of each of the pod's containers, numbered as on the bus."""
    containers = lab.order(NODE, "containers")[f"shared/{name}"]
    return {key: {int(gpu[3:].removesuffix("/whole")) for gpu in seen.split(",")} for key, seen in containers.items()}


def set_order(lab, order):
    lab.api.patch(paths.named(paths.GPU_POOLS, "shared"), {"spec": {"gpuOrder": order}})
    wait_for(lambda: gpu_node(lab, NODE)["spec"]["slurm"].get("order") == order, "the order to reach the ledger")


def boot_with(lab, minors, **options):
    lab.power_off(NODE)
    lab.order(NODE, "renumber", minors=minors, **options)
    lab.power_on(NODE)
    wait_for(lambda: [gpu["minor"] for gpu in gpu_node(lab, NODE)["status"]["gpus"]] == minors, "the agent's report")


@pytest.fixture
def reordered(lab):
    yield
    set_order(lab, None)
    boot_with(lab, IN_ORDER)


def test_pods_of_two_tenants_and_an_sbatch_job_each_have_the_gpus_of_their_own_job(lab, shared, slurm):
    rivals = namespace(lab, "rivals")
    batch = running_sbatch(slurm, 1)
    run(shared, {"two": {"gpu": 2}}, **HERE)
    run(rivals, {"one": GPU}, **HERE)
    two, one = gpus_of(lab, shared, "two"), gpus_of(lab, rivals, "one")
    assert (two, one) == (granted(slurm, shared.job_of("two")), granted(slurm, rivals.job_of("one")))
    assert sorted([*granted(slurm, batch), *two, *one]) == IN_ORDER

    shared.create("next", GPU, **HERE)
    shared.until_waiting("next", Reason.SLURM_PENDING)
    rivals.delete("one")
    shared.until_ready("next")
    assert gpus_of(lab, shared, "next") == one


def test_containers_divide_the_jobs_gpus_and_an_init_container_borrows(lab, shared, slurm):
    running_sbatch(slurm, 1)
    containers = [container({"gpu": 2}, "train"), container(GPU, "evaluate"), container({}, "logs")]
    run(shared, {"pod": {}}, containers=containers, initContainers=[container(GPU, "warm")], **HERE)
    seen = seen_by(lab, "pod")
    assert {name: len(gpus) for name, gpus in seen.items()} == {"train": 2, "evaluate": 1, "warm": 1}
    assert sorted([*seen["train"], *seen["evaluate"]]) == granted(slurm, shared.job_of("pod"))
    assert seen["warm"] <= seen["train"] | seen["evaluate"]


def test_each_pod_of_a_gang_has_the_gpus_that_the_job_has_on_its_node(lab, shared, slurm):
    running_sbatch(slurm, 1, "shared-1")  # so that the two nodes' indices differ
    job, held = run_gang(lab, shared, {"gpu": 2}, size=2)
    assert held == {node: granted(slurm, job, node) for node in (NODE, "shared-1")}
    assert held[NODE] != held["shared-1"]


def test_the_request_stays_in_the_manifest_and_counts_against_the_quota(lab, shared):
    counted = f"requests.{names.NVIDIA_GPU}"
    quota = shared.path("v1", "resourcequotas", "gpus")
    lab.api.create(shared.path("v1", "resourcequotas"), {"metadata": {"name": "gpus"}, "spec": {"hard": {counted: 2}}})
    try:
        wait_for(lambda: lab.api.get(quota)["status"].get("used"), "the quota to be counted")
        run(shared, {"pod": {"gpu": 2}})
        resources = shared.pod("pod")["spec"]["containers"][0]["resources"]
        assert resources["limits"] == resources["requests"] == {names.NVIDIA_GPU: "2"}
        assert lab.api.get(quota)["status"]["used"] == {counted: "2"}
        with pytest.raises(ApiError, match="exceeded quota"):
            shared.create("more", GPU)
    finally:
        lab.api.delete(quota)


def test_a_tenant_of_the_device_plugin_and_one_of_the_agent_keep_to_their_own_nodes(shared, hpc):
    run(hpc, {"pod": {"gpu": 4}})
    hpc.create("more", GPU)
    hpc.until_waiting("more", Reason.SLURM_PENDING)
    run(shared, {"pod": GPU})
    assert (hpc.node_of("pod"), hpc.node_of("more")) == ("hpc-0", "")
    assert shared.node_of("pod").startswith("shared-")


@pytest.mark.parametrize(("order", "on_the_bus"), [("DeviceFile", {3}), ("PCI", {1})])
def test_a_node_whose_orders_differ_takes_no_pod_until_the_pool_says_which_slurm_follows(
    lab, shared, slurm, reordered, order, on_the_bus
):
    boot_with(lab, SHUFFLED, slurm_counts_by=order)
    running_sbatch(slurm, 1)
    shared.create("pod", GPU, **HERE)
    shared.until("pod", "say why", lambda: "gpuOrder" in shared.condition("pod").get("message", ""))
    assert not shared.node_of("pod")
    set_order(lab, order)
    shared.until_ready("pod")
    assert gpus_of(lab, shared, "pod") == granted(slurm, shared.job_of("pod")) == [1]
    assert seen_by(lab, "pod") == {"main": on_the_bus}


def test_a_reboot_that_changes_the_order_ends_the_old_pod_and_the_next_gets_the_right_gpu(
    lab, shared, slurm, reordered
):
    def has_gone_with_no_gpu():
        gone = not shared.pod("before")
        assert is_whole_and_unused(lab)
        return gone

    set_order(lab, "DeviceFile")
    run(shared, {"before": GPU}, **HERE)
    assert seen_by(lab, "before") == {"main": {0}}
    boot_with(lab, SHUFFLED)
    shared.until("before", "go", has_gone_with_no_gpu)
    run(shared, {"after": {"gpu": 2}}, **HERE)
    indices = granted(slurm, shared.job_of("after"))
    assert gpus_of(lab, shared, "after") == indices
    assert seen_by(lab, "after") == {"main": {SHUFFLED.index(index) for index in indices}}


def test_a_node_with_fewer_gpus_than_slurm_counts_takes_no_pod_and_says_why(lab, shared, slurm):
    def boot_with_gpus(count):
        lab.power_off(NODE)
        lab.order(NODE, "replace_gpus", count=count)
        lab.power_on(NODE)
        wait_for(lambda: len(gpu_node(lab, NODE)["status"]["gpus"]) == count, "the agent's report")

    boot_with_gpus(3)
    try:
        shared.create("pod", GPU, **HERE)
        shared.until("pod", "say why", lambda: "Slurm counts 4 GPUs" in shared.condition("pod").get("message", ""))
        assert not shared.node_of("pod")
    finally:
        boot_with_gpus(4)
    shared.until_ready("pod")


def test_the_count_of_zero_that_a_device_plugin_leaves_would_fail_pods_and_is_removed(lab, shared):
    stranger, zero = namespace(lab, "stranger", managed=False), {names.NVIDIA_GPU: "0"}
    run(stranger, {"unlisted": GPU}, nodeName="mig-0")
    for node in ("mig-0", NODE):
        lab.api.patch(paths.named(paths.NODES, node) + "/status", {"status": {"capacity": zero, "allocatable": zero}})
    stranger.create("listed", GPU, nodeName="mig-0")
    stranger.until("listed", "fail", lambda: stranger.pod("listed")["status"].get("reason") == "OutOfnvidia.com/gpu")
    run(shared, {"pod": GPU}, **HERE)


def test_outside_slurm_one_pool_serves_whole_gpus_and_slices_with_no_loan(lab, mig, slurm):
    lab.api.create(paths.GPU_POOLS, gpu_pool("any", nodeSelector={"matchLabels": {POOL_LABEL: "any"}}, mig="OnDemand"))
    patch_node(lab, "mig-0", {"metadata": {"labels": {POOL_LABEL: "any"}}})
    wait_for(lambda: (gpu_node(lab, "mig-0") or {}).get("spec", {}).get("onDemand"), "the node to change its pool")
    run(mig, {"small": SMALL, "half": HALF, "three": {"gpu": 3}})
    assert sorted((gpu["mig"], gpu["pods"]) for gpu in lab.devices("mig-0")) == [
        *[(False, ["mig/three"])] * 3,
        (True, ["mig/half", "mig/small"]),
    ]
    assert slurm.live_jobs() == []

    mig.create("one", GPU)
    mig.until_waiting("one", Reason.NO_GPU_FREE)
    mig.delete("small"), mig.delete("half")
    mig.until_ready("one")
    assert carved(lab, "mig-0") == []
    mig.create("large", LARGE)
    mig.until_waiting("large", Reason.NO_SLICE_FREE)
    had = gpus_of(lab, mig, "one")
    mig.delete("one")
    mig.until_ready("large")
    assert carved(lab, "mig-0") == gpus_of(lab, mig, "large") == had

"""Reboots, driver reloads, faulty hardware and slices that are not ours."""

import pytest

from gresgate.core import names
from gresgate.kube import paths
from gresgate.kube.client import Patch
from gresgate.lab.plan import POOL_LABEL, Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import gpu_node, is_untouched, on, patch_node, slices_seen

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=2, slurm_nodes=0, gpus=2)
NODE = "mig-0"
HERE, SMALL, WHOLE = on(NODE), {"1g.10gb": 1}, {"7g.80gb": 1}


@pytest.fixture
def pods(mig):
    asked = {"a": SMALL, "b": {"3g.40gb": 1}, "c": WHOLE}
    for name, limits in asked.items():
        mig.create(name, limits, **HERE)
        mig.until_ready(name)
    return {name: mig.pod(name) for name in asked}


def status(lab):
    return gpu_node(lab, NODE)["status"]


def survey(lab):
    """Any change to its node makes the agent look at the GPUs now."""
    version = lab.api.get(paths.named(paths.NODES, NODE))["metadata"]["resourceVersion"]
    patch_node(lab, NODE, {"metadata": {"labels": {"survey": version}}})


def boot_without_agent(lab, mig, pods, **crash):
    lab.order(NODE, "crash", **crash)
    lab.order(NODE, "boot", agent=False)
    wait_for(lambda: all(mig.condition(name, "Ready")["status"] == "False" for name in pods), "the pods to stop")


def assert_resumed(mig, pods):
    for name, before in pods.items():
        after = mig.until_ready(name)
        assert (after["metadata"]["uid"], slices_seen(after)) == (before["metadata"]["uid"], slices_seen(before))


@pytest.mark.parametrize("noticed", [True, False], ids=["not-ready-seen", "not-ready-missed"])
def test_pods_resume_after_a_reboot_and_nothing_is_placed_before_the_agent_reports(lab, mig, pods, noticed):
    boot_without_agent(lab, mig, pods, noticed=noticed)
    mig.create("new", SMALL, **HERE)
    mig.until_waiting("new", "NodesUnavailable", "has not reported since it booted")
    assert lab.gpus(NODE) == []
    lab.order(NODE, "start_agent")
    assert_resumed(mig, pods)
    mig.until_ready("new")


def test_a_pod_that_was_still_starting_resumes_and_one_that_died_is_dropped(lab, mig):
    mig.create("once", WHOLE, restartPolicy="Never", **HERE)
    mig.until_ready("once")
    lab.order(NODE, "stop_agent")
    mig.create("starting", SMALL, **HERE)
    mig.until("starting", "be bound", lambda: mig.node_of("starting"))
    lab.reboot(NODE)
    mig.until_ready("starting")
    mig.until("once", "fail", lambda: mig.pod("once")["status"]["phase"] == "Failed")
    wait_for(lambda: [piece["profile"] for piece in lab.gpus(NODE)] == ["1g.10gb"], "the dead pod's slice to go")


def test_a_pod_with_a_prepared_slice_and_no_sandbox_is_touched_in_case_its_kubelet_missed_the_answer(lab, mig):
    def touch():
        return mig.pod("slow")["metadata"].get("annotations", {}).get(names.TOUCHED)

    mig.create("slow", SMALL, annotations={"lab.gresgate.io/no-sandbox": "true"}, **HERE)
    wait_for(lambda: any(s.get("prepared") for s in gpu_node(lab, NODE)["status"].get("slices", ())), "the hand-over")
    for _ in range(2):  # the first may have been on its way
        mig.until("slow", "be touched", lambda last=touch(): touch() != last)  # noqa: B008


def test_pods_resume_when_gresgate_was_down_during_the_reboot(lab, mig, pods):
    lab.stop("gresgate")
    boot_without_agent(lab, mig, pods)
    lab.order(NODE, "start_agent")
    wait_for(lambda: len(lab.gpus(NODE)) == len(pods), "the agent to carve alone")
    lab.start("gresgate")
    assert_resumed(mig, pods)


def test_a_second_reboot_may_interrupt_the_first_recovery(lab, mig, pods):
    lab.order(NODE, "fail", calls=["create"])
    lab.reboot(NODE)
    wait_for(lambda: status(lab).get("faults"), "the recovery to stall")
    boot_without_agent(lab, mig, pods)
    lab.order(NODE, "fail", calls=[])
    lab.order(NODE, "start_agent")
    assert_resumed(mig, pods)


def test_slices_come_back_after_a_driver_reload_with_no_new_boot_id(lab, mig, pods):
    before = lab.gpus(NODE)
    lab.order(NODE, "reload_driver")
    wait_for(lambda: lab.gpus(NODE) == before, "the slices to come back")
    assert all(is_untouched(mig, name) for name in pods)


def test_a_running_container_whose_device_numbers_went_stale_is_evicted(lab, mig, pods):
    lab.order(NODE, "reload_driver", renumber=True)
    survey(lab)
    mig.until_gone("a")
    assert "other device numbers" in mig.events("a")["SliceLost"]


def test_a_flap_or_a_restart_of_the_agent_carves_nothing_again(lab, mig, pods):
    before = lab.order(NODE, "creations")
    lab.order(NODE, "set_ready", ready=False)
    lab.order(NODE, "stop_agent")
    mig.create("new", SMALL, **HERE)
    mig.until_waiting("new", "NodesUnavailable", "not Ready")
    lab.order(NODE, "start_agent")
    lab.order(NODE, "set_ready", ready=True)
    mig.until_ready("new")
    assert lab.order(NODE, "creations") == before + 1
    assert all(is_untouched(mig, name) for name in pods)


def test_pods_of_a_gpu_that_is_missing_after_the_boot_are_evicted_with_the_reason(lab, mig, pods):
    lost = int(slices_seen(pods.pop("c"))["main"][3])
    boot_without_agent(lab, mig, pods)
    lab.order(NODE, "set_gpu", gpu=lost, mode="LOST")
    lab.order(NODE, "start_agent")
    mig.until_gone("c")
    assert "missing or lost" in mig.events("c")["SliceLost"]
    assert_resumed(mig, pods)
    assert status(lab)["gpus"][lost]["state"] == "Lost"
    mig.create("whole", WHOLE, **HERE)
    mig.until_waiting("whole", "NoSliceFree")
    lab.order(NODE, "set_gpu", gpu=lost, mode="OFF")
    survey(lab)
    mig.until_ready("whole")


def test_a_gpu_that_cannot_be_put_into_mig_mode_is_filtered_out_with_the_reason(lab, mig):
    for gpu in (0, 1):
        lab.order(NODE, "set_gpu", gpu=gpu, mode="OFF", busy=True)
    survey(lab)
    wait_for(lambda: status(lab)["gpus"][0]["state"] == "Unavailable", "the agent to notice")
    mig.create("pod", SMALL, **HERE)
    mig.until_waiting("pod", "NodesUnavailable", "the GPU runs a process")
    lab.reboot(NODE)
    mig.until_ready("pod")


def test_a_creation_that_fails_half_way_leaks_nothing(lab, mig):
    lab.order(NODE, "fail", calls=["compute", "destroy"])
    mig.create("pod", SMALL, **HERE)
    mig.until("pod", "hear why", lambda: "SliceDelayed" in mig.events("pod"))
    lab.order(NODE, "fail", calls=[])
    mig.until_ready("pod")
    assert len(lab.gpus(NODE)) == 1


def test_a_slice_that_is_in_use_keeps_its_slots_shows_why_and_is_retried(lab, mig):
    mig.create("old", {"7g.80gb": 2}, **HERE)
    mig.until_ready("old")
    lab.order(NODE, "fail", calls=["destroy"])
    mig.delete("old")
    wait_for(lambda: "In use" in status(lab)["slices"][0].get("problem", ""), "the reason to show")
    mig.create("new", SMALL, **HERE)
    mig.until_waiting("new", "NoSliceFree")
    lab.order(NODE, "fail", calls=[])
    mig.until_ready("new")


def test_slices_that_gresgate_did_not_make_stay_even_when_the_node_leaves_its_pool(lab, mig):
    foreign = [
        {"gpu": 0, "profile": "7g.80gb", "start": 0, "size": 8},
        {"gpu": 1, "profile": "4g.40gb", "start": 0, "size": 4},
    ]
    for piece in foreign:
        lab.order(NODE, "carve_by_hand", **piece)
    survey(lab)
    wait_for(lambda: len(status(lab).get("slices", ())) == 2, "the agent to see them")
    mig.create("pod", {"3g.40gb": 1}, **HERE)
    assert slices_seen(mig.until_ready("pod")) == {"main": "gpu1/3g.40gb/4"}
    patch_node(lab, NODE, {"metadata": {"labels": {POOL_LABEL: None}}})
    wait_for(
        lambda: "carve" not in gpu_node(lab, NODE)["spec"] or not gpu_node(lab, NODE)["spec"]["carve"],
        "the node to close",
    )
    assert len(lab.gpus(NODE)) == 3
    mig.delete("pod")
    wait_for(lambda: not gpu_node(lab, NODE), "the empty GpuNode to go")
    assert lab.gpus(NODE) == foreign
    patch_node(lab, NODE, {"metadata": {"labels": {POOL_LABEL: "dynamic"}}})
    lab.reboot(NODE)
    wait_for(lambda: (gpu_node(lab, NODE) or {}).get("status"), "the node to be adopted again")


def test_a_stale_zero_from_a_device_plugin_is_removed(lab, mig):
    path, stale = paths.named(paths.NODES, NODE), {"nvidia.com/mig-1g.10gb": "0"}
    lab.api.patch(f"{path}/status", {"status": {"capacity": stale, "allocatable": stale}}, Patch.MERGE)
    mig.create("pod", SMALL, **HERE)
    mig.until_ready("pod")
    assert "nvidia.com/mig-1g.10gb" not in lab.api.get(path)["status"]["allocatable"]


def test_a_failed_pod_is_restarted_on_its_slice_or_gives_it_back(lab, mig):
    for policy in ("Always", "Never"):
        mig.create(policy.lower(), SMALL, restartPolicy=policy, **HERE)
        mig.until_ready(policy.lower())
        lab.fail_pod("mig", policy.lower())
    mig.until("never", "fail", lambda: mig.pod("never")["status"]["phase"] == "Failed")
    mig.until("always", "restart", lambda: mig.pod("always")["status"]["containerStatuses"][0]["restartCount"] == 1)
    wait_for(lambda: len(lab.gpus(NODE)) == 1, "the failed pod's slice to go")


def test_a_node_that_never_returns_leaks_nothing(lab, mig):
    mig.create("pod", SMALL, **on("mig-1"))
    mig.until_ready("pod")
    lab.order("mig-1", "crash")
    lab.api.delete(paths.named(paths.NODES, "mig-1"))
    assert gpu_node(lab, "mig-1")["spec"]["allocations"]
    mig.delete("pod", gracePeriodSeconds="0")  # as Kubernetes' pod collector does, a minute later
    wait_for(lambda: not gpu_node(lab, "mig-1"), "its GpuNode to go")
    wait_for(lambda: not lab.api.items("/apis/resource.k8s.io/v1/resourceclaims"), "its claim to go")

"""Slice pods, through the real API server and scheduler."""

import pytest

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.api import ApiError, pod_path, pods_path
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container
from tests.support.labs import gpu_node, namespace, on, patch_node, slices_seen

SHAPE = Shape(slurm_nodes=0, values={"mig": {"reserveAfterSeconds": 4, "unschedulableSeconds": 2}})
SMALL, WHOLE = {"1g.10gb": 1}, {"7g.80gb": 1}


def fill(mig, count=7):
    pods = [f"small-{n}" for n in range(count)]
    for name in pods:
        mig.create(name, SMALL)
    return [mig.until_ready(name) for name in pods]


def test_seven_small_pods_run_and_the_eighth_waits_with_a_reason_until_one_leaves(lab, mig):
    assert len({slices_seen(pod)["main"] for pod in fill(mig)}) == 7
    mig.create("eighth", SMALL)
    assert "1g.10gb" in mig.until_waiting("eighth", "NoSliceFree")
    assert mig.pod("eighth")["spec"]["schedulingGates"] == [{"name": names.GATE}]
    mig.delete("small-3")
    mig.until_ready("eighth")
    assert mig.condition("eighth")["status"] == "True"
    assert [piece["start"] for piece in lab.gpus("mig-0")] == list(range(7))


def test_a_pod_that_asks_for_no_gpu_is_unchanged(lab, mig):
    ours, theirs = (user.create("plain", {"cpu": 1}) for user in (mig, namespace(lab, "unmanaged", managed=False)))
    for pod in (ours, theirs):
        del pod["spec"]["volumes"], pod["spec"]["containers"][0]["volumeMounts"]
    assert ours["spec"] == theirs["spec"]
    assert "annotations" not in mig.until_ready("plain")["metadata"]


def test_each_container_sees_its_own_slices_and_an_init_container_borrows(lab, mig):
    containers = [
        container({"1g.10gb": 2, "2g.20gb": 1}, "left"),
        container({"3g.40gb": 1}, "right"),
        container({}, "log"),
    ]
    mig.create("many", {}, containers=containers, initContainers=[container({"3g.40gb": 1}, "warm")])
    seen = slices_seen(mig.until_ready("many"))
    assert sorted(piece.split("/")[1] for piece in seen["left"].split(",")) == ["1g.10gb", "1g.10gb", "2g.20gb"]
    assert (seen["right"], seen["log"]) == ("gpu0/3g.40gb/4", "no-slice")
    assert len(lab.gpus("mig-0")) == 4


def test_another_profile_is_carved_beside_a_running_one_without_disturbing_it(lab, mig):
    fill(mig, 1)
    before = lab.order("mig-0", "creations")
    mig.create("large", {"4g.40gb": 1})
    mig.until_ready("large")
    assert lab.order("mig-0", "creations") == before + 1


def test_a_finished_pod_gives_its_slice_to_the_next(mig):
    mig.create("first", WHOLE, annotations={"lab.gresgate.io/run-seconds": "0.5"})
    mig.create("second", {"7g.79gb": 1})
    mig.until_ready("second")
    assert mig.pod("first")["status"]["phase"] == "Succeeded"


def test_a_terminating_pod_keeps_its_slice(mig):
    mig.create("slow", WHOLE, annotations={"lab.gresgate.io/stop-seconds": "2"})
    mig.until_ready("slow")
    mig.delete("slow")
    mig.create("next", WHOLE)
    mig.until("next", "be bound", lambda: mig.node_of("next"))
    assert mig.pod("slow") == {}


def test_priority_orders_the_gate_and_evicts_nobody(lab, mig):
    lab.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "urgent"}, "value": 1000})
    mig.create("holder", WHOLE)
    mig.until_ready("holder")
    for name, spec in (("early", {}), ("urgent", {"priorityClassName": "urgent"})):
        mig.create(name, WHOLE, **spec)
        mig.until_waiting(name, "NoSliceFree")
    assert "deletionTimestamp" not in mig.pod("holder")["metadata"]
    mig.delete("holder")
    mig.until_ready("urgent")
    assert not mig.node_of("early")


def test_a_large_pod_is_not_starved_by_an_endless_stream_of_small_ones(lab, mig):
    running = [pod["metadata"]["name"] for pod in fill(mig, 3)]
    mig.create("large", WHOLE)
    backfilled = 0
    while not mig.node_of("large"):
        mig.create(newcomer := f"stream-{backfilled}", SMALL)
        mig.until(newcomer, "run or wait", lambda name=newcomer: mig.node_of(name) or mig.condition(name))
        if mig.node_of(newcomer):
            running.append(newcomer)
        if running:
            mig.delete(running.pop(0))
        backfilled += 1
        assert backfilled < 500
    assert backfilled > 3
    wait_for(lambda: "reservation" not in gpu_node(lab, "mig-0")["spec"], "the reservation to end")


def test_a_released_pod_that_cannot_be_scheduled_stops_holding_room(mig):
    mig.create("greedy", WHOLE | {"example.com/unknown": 1})
    mig.until(
        "greedy", "be unschedulable", lambda: mig.condition("greedy", "PodScheduled").get("reason") == "Unschedulable"
    )
    mig.create("modest", WHOLE)
    mig.until_ready("modest")


def test_a_pod_that_the_extender_refused_binds_when_room_appears(lab, mig):
    """The scheduler hears nothing of a slice that is destroyed, and would not try again for minutes."""
    beside_friend = {"labelSelector": {"matchLabels": {"role": "friend"}}, "topologyKey": "kubernetes.io/hostname"}
    mig.create(
        "late", WHOLE, affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside_friend]}}
    )
    mig.until("late", "be released", lambda: "schedulingGates" not in mig.pod("late")["spec"])
    foreign = {"gpu": 0, "profile": "1g.10gb", "start": 0, "size": 1}
    lab.order("mig-0", "carve_by_hand", **foreign)
    patch_node(lab, "mig-0", {"metadata": {"labels": {"survey": "1"}}})
    wait_for(lambda: gpu_node(lab, "mig-0")["status"].get("slices"), "the agent to see the slice")
    mig.create("friend", {}, {"role": "friend"})
    mig.until("late", "be refused", lambda: "no room" in mig.condition("late", "PodScheduled")["message"])
    lab.order("mig-0", "carve_by_hand", **foreign, destroy=True)
    mig.until_ready("late")


@pytest.mark.parametrize(
    ("limits", "spec", "reason", "saying"),
    [
        ({"1g.5gb": 1}, {}, "ProfileNotOffered", "they offer 1g.10gb"),
        ({"7g.80gb": 2}, {}, "NeverFits", "ask for less"),
        ({"1g.10gb.me": 2}, {}, "NeverFits", "2 x 1g.10gb.me"),
        (SMALL, on("elsewhere"), "NoCarvingNode", "node selector"),
        (SMALL, {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}, "WaitingForOtherGate", "kueue"),
    ],
)
def test_every_wait_has_a_reason_on_the_pod_and_in_an_event(mig, limits, spec, reason, saying):
    mig.create("waiting", limits, **spec)
    message = mig.until_waiting("waiting", reason, saying)
    mig.until("waiting", "get an event", lambda: mig.events("waiting").get(reason) == message)


def test_a_pod_goes_on_when_the_other_gate_or_the_cordon_is_lifted(lab, mig):
    patch_node(lab, "mig-0", {"spec": {"unschedulable": True}})
    mig.create("queued", SMALL, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    lab.api.patch(pod_path("mig", "queued"), {"spec": {"schedulingGates": [{"name": names.GATE}]}})
    mig.until_waiting("queued", "NodesUnavailable", "cordoned")
    patch_node(lab, "mig-0", {"spec": {"unschedulable": False}})
    mig.until_ready("queued")


def test_a_preset_node_name_still_gets_a_slice(mig):
    assert "nodeName" not in mig.create("pinned", SMALL, nodeName="mig-0")["spec"]
    assert slices_seen(mig.until_ready("pinned"))["main"].startswith("gpu0/1g.10gb")


def test_a_copied_pod_gets_one_gate_and_a_claim_of_its_own_and_a_dry_run_makes_nothing(lab, mig):
    mig.create("original", SMALL)
    original = mig.until_ready("original")
    copy = {"metadata": {"name": "copy"}, "spec": original["spec"]}
    assert lab.api.create(pods_path("mig"), copy, dryRun="All")["spec"]["schedulingGates"] == [{"name": names.GATE}]
    created = lab.api.create(pods_path("mig"), copy)
    assert len(created["spec"]["resourceClaims"]) == 1
    assert slices_seen(mig.until_ready("copy")) != slices_seen(original)
    claims = lab.api.items(paths.namespaced("resource.k8s.io/v1", "mig", "resourceclaims"))
    owners = [claim["metadata"]["ownerReferences"][0]["name"] for claim in claims]
    assert (owners.count("original"), owners.count("copy")) == (1, 1)


def test_restricted_pod_security_and_a_quota_on_slices_work_as_before(lab):
    user = namespace(lab, "strict", {"pod-security.kubernetes.io/enforce": "restricted"})
    quotas = paths.namespaced("v1", "strict", "resourcequotas")
    lab.api.create(quotas, {"metadata": {"name": "slices"}, "spec": {"hard": {"requests.nvidia.com/mig-1g.10gb": "1"}}})
    wait_for(lambda: lab.api.get(f"{quotas}/slices")["status"].get("used"), "the quota to be counted")
    confined = {"allowPrivilegeEscalation": False, "runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}}
    spec = {
        "containers": [
            container(SMALL) | {"securityContext": confined | {"seccompProfile": {"type": "RuntimeDefault"}}}
        ]
    }
    user.create("first", {}, **spec)
    user.until_ready("first")
    with pytest.raises(ApiError, match="exceeded quota"):
        user.create("second", {}, **spec)


def test_a_quota_on_a_profile_counts_its_old_spelling_too(lab):
    user, quotas = namespace(lab, "rationed"), paths.namespaced("v1", "rationed", "resourcequotas")
    lab.api.create(quotas, {"metadata": {"name": "none"}, "spec": {"hard": {"requests.nvidia.com/mig-7g.80gb": "0"}}})
    wait_for(lambda: lab.api.get(f"{quotas}/none")["status"].get("used"), "the quota to be counted")
    with pytest.raises(ApiError, match="exceeded quota"):
        user.create("large", {"7g.79gb": 1})


def test_a_refused_claim_is_shown_and_blocks_nobody(lab, mig):
    user = namespace(lab, "no-claims")
    quotas = paths.namespaced("v1", "no-claims", "resourcequotas")
    lab.api.create(
        quotas, {"metadata": {"name": "none"}, "spec": {"hard": {"count/resourceclaims.resource.k8s.io": "0"}}}
    )
    wait_for(lambda: lab.api.get(f"{quotas}/none")["status"].get("used"), "the quota to be counted")
    user.create("denied", WHOLE)
    user.until_waiting("denied", "ClaimRefused", "exceeded quota")
    mig.create("other", WHOLE)
    mig.until_ready("other")


def test_a_user_scheduler_is_overridden_with_a_warning_and_volcano_is_refused(lab, mig):
    pod = {
        "metadata": {"name": "jupyter"},
        "spec": {"containers": [container(SMALL)], "schedulerName": "hub-user-scheduler"},
    }
    assert "in place of 'hub-user-scheduler'" in lab.api.http.post(pods_path("mig"), json=pod).headers["Warning"]
    mig.until_ready("jupyter")
    with pytest.raises(ApiError, match="'volcano' would bind the pod without its slice"):
        mig.create("volcano", SMALL, schedulerName="volcano")


def test_a_bad_profile_is_refused_with_the_fix(mig):
    with pytest.raises(ApiError, match=r"compute instance.*ask for 3g.40gb"):
        mig.create("bad", {"1c.3g.40gb": 1})


def test_a_deployment_gets_a_slice_for_each_replica(lab, mig):
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [container({"2g.20gb": 1})]}}
    spec = {"replicas": 4, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    lab.api.create(paths.namespaced("apps/v1", "mig", "deployments"), {"metadata": {"name": "serve"}, "spec": spec})

    def states():
        return sorted(mig.condition(p["metadata"]["name"]).get("reason") or p["status"]["phase"] for p in mig.pods())

    wait_for(lambda: states() == ["NoSliceFree", "Running", "Running", "Running"], "three to run and one to wait")

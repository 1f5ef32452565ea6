"""Turns, caps, preemption and moves outside Slurm, with the real scheduler, controllers and Eviction API."""

import json
import time

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container
from tests.support.labs import gresgate, is_untouched, namespace, on, pods_of, priority_class, ready_pods_of

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=2, slurm_nodes=0, values={"mig": {"reserveAfterSeconds": 2, "moveSeconds": 1}})
SMALL, MEDIUM, LARGE, WHOLE = ({profile: 1} for profile in ("1g.10gb", "3g.40gb", "4g.40gb", "7g.80gb"))


@pytest.fixture
def set_pool(lab):
    changed = set()

    def patch(**spec):
        changed.update(spec)
        lab.api.patch(paths.named(paths.GPU_POOLS, "mig"), {"spec": spec})

    yield patch
    patch(**dict.fromkeys(changed))


@pytest.fixture
def urgent(lab, set_pool):
    set_pool(preemption="LowerPriority")
    return priority_class(lab, "urgent", 1000)


def start(user, name, limits, **options):
    user.create(name, limits, **options)
    return user.until_ready(name)


def test_an_urgent_pod_starts_within_seconds_at_the_cost_of_the_fewest_victims(lab, mig, urgent):
    small = [f"small-{number}" for number in range(7)]
    for name in small:
        mig.create(name, SMALL, **on("mig-0"))
    start(mig, "victim", LARGE, annotations={"lab.gresgate.io/stop-seconds": "2"}, **on("mig-1"))
    start(mig, "beside", MEDIUM, **on("mig-1"))
    for name in small:
        mig.until_ready(name)
    other = namespace(lab, "other")
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "urgent", "namespace": "other"}}
    manifest["spec"] = {"containers": [container(LARGE)], **urgent}
    told = gresgate(lab, "explain", "-f", "-", stdin=json.dumps(manifest)).stdout
    assert "by preempting mig/victim" in " ".join(told.split())

    began = time.monotonic()
    other.create("urgent", LARGE, **urgent)
    other.until_waiting("urgent", Reason.MAKING_ROOM, "on node mig-1, by preempting mig/victim")
    mig.create("gatecrasher", SMALL)
    assert other.until_ready("urgent")["spec"]["nodeName"] == "mig-1"
    assert 2 <= time.monotonic() - began < 20  # the victim has had its time to stop
    assert mig.events("victim")["Preempted"] == "Preempted by pod other/urgent, which has priority 1000"
    assert "Preempted by pod other/urgent" in gresgate(lab, "explain", "victim", "-n", "mig").stdout
    assert all(is_untouched(mig, name) for name in (*small, "beside"))
    assert not mig.node_of("gatecrasher")


def test_a_gang_is_preempted_whole_though_one_of_its_pods_would_make_room(mig, urgent):
    workers = ("worker-0", "worker-1")
    for name in workers:
        start(mig, name, WHOLE, labels={names.GANG: "training", names.GANG_SIZE: "2"})
    start(mig, "urgent", SMALL, **urgent)
    for name in workers:
        mig.until_gone(name)
        assert "Preempted by pod mig/urgent" in mig.events(name)["Preempted"]


def test_a_budget_and_a_policy_of_never_hold_until_the_budget_is_loosened(lab, mig, urgent):
    mig.create_deployment("web", {"containers": [container(WHOLE)]}, replicas=2)
    budget = {"metadata": {"name": "web"}, "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}}
    lab.api.create(path := mig.path("policy/v1", "poddisruptionbudgets"), budget)
    web = wait_for(lambda: len(ready := ready_pods_of(mig, "web")) == 2 and set(ready), "two replicas")
    mig.create("polite", WHOLE, **priority_class(lab, "polite", 2000, preemptionPolicy="Never"))
    mig.create("urgent", WHOLE, **urgent)
    for name in ("polite", "urgent"):
        mig.until_waiting(name, Reason.NO_SLICE_FREE)
    assert set(pods_of(mig, "web")) == web
    mig.delete("polite")
    lab.api.patch(paths.named(path, "web"), {"spec": {"minAvailable": 1}})
    mig.until_ready("urgent")
    assert len(web & set(ready_pods_of(mig, "web"))) == 1


def test_two_hundred_pods_delay_another_teams_pod_by_one_turn_at_most(lab, mig):
    other = namespace(lab, "other")
    for number in range(200):
        mig.create(f"sweep-{number:03}", WHOLE, **on("mig-0"))
    mig.until_waiting("sweep-199", Reason.NO_SLICE_FREE)
    wait_for(lambda: lab.api.get(paths.named(paths.GPU_NODES, "mig-0"))["spec"].get("reservation"), "a reservation")
    other.create("single", WHOLE, **on("mig-0"))
    other.until_waiting("single", Reason.NO_SLICE_FREE)
    ended = set()

    def holder():
        bound = {pod["metadata"]["name"] for pod in lab.api.items(paths.PODS, fieldSelector="spec.nodeName=mig-0")}
        return min(bound - ended, default=None)

    while (running := wait_for(holder, "the next pod to start")) != "single":
        ended.add(running)
        assert len(ended) <= 2  # the pod that ran, and the one that had reserved the GPU
        mig.delete(running)


def test_a_cap_counts_every_profile_and_binds_only_its_namespace(lab, mig, set_pool):
    set_pool(maxGpusByNamespace={"mig": 0.5})
    for number in range(4):
        start(mig, f"small-{number}", SMALL)
    mig.create("whole", WHOLE)
    mig.until_waiting("whole", Reason.NAMESPACE_AT_CAP, "caps namespace mig at 0.5 GPU(s)")
    start(namespace(lab, "other"), "free", SMALL)
    set_pool(maxGpusByNamespace={"mig": 1.5})
    mig.until_ready("whole")


def test_a_movable_pod_makes_way_and_runs_again_elsewhere(mig):
    start(mig, "filler", WHOLE, **on("mig-1"))
    mig.create_deployment("web", {"containers": [container(SMALL)]}, annotations={names.MOVABLE: "true"})
    (first,) = wait_for(lambda: ready_pods_of(mig, "web"), "the movable pod")
    mig.delete("filler")
    start(mig, "fixed", LARGE, **on("mig-1"))
    assert start(mig, "whole", WHOLE)["spec"]["nodeName"] == "mig-0"
    (second,) = wait_for(lambda: ready_pods_of(mig, "web"), "its replacement").values()
    assert second["spec"]["nodeName"] == "mig-1"
    assert mig.events(first)["Moved"] == "Moved to make room for pod mig/whole on node mig-0"


def test_a_pool_limits_how_long_a_slice_is_held(mig, set_pool):
    set_pool(timeLimitSeconds=12)
    start(mig, "notebook", SMALL, terminationGracePeriodSeconds=3)
    mig.until("notebook", "be warned", lambda: names.STOPS_BY in mig.pod("notebook")["metadata"].get("annotations", ()))
    mig.until_gone("notebook")
    assert "has 3 s to stop" in mig.events("notebook")["TimeLimitReached"]
    assert "under GpuPool mig" in mig.events("notebook")["TimeLimitNear"]


def test_a_stateful_set_keeps_two_of_three_replicas_ready_under_a_pools_limit(lab, mig, set_pool):
    mig.create_set("db", {"containers": [container(SMALL)], "terminationGracePeriodSeconds": 1})
    lab.api.patch(mig.path("apps/v1", "statefulsets", "db"), {"spec": {"replicas": 3}})
    first = {mig.until_ready(f"db-{number}")["metadata"]["uid"] for number in range(3)}
    set_pool(timeLimitSeconds=40)

    def all_are_replaced():
        ready = {pod["metadata"]["uid"] for pod in ready_pods_of(mig, "db", "set").values()}
        assert len(ready) >= 2
        return len(ready - first) == 3

    wait_for(all_are_replaced, "each replica to be replaced", 60)
    assert all("Replaced" in mig.events(f"db-{number}") for number in range(3))

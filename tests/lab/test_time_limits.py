"""Time limits and priority in a tenant, on real Slurm, whose shortest limit is a minute.

A service runs on one node from the first test to the last, so the tests clean up after themselves.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.lab.api import ApiError, pod_path
from gresgate.lab.plan import TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support.labs import namespace, on, priority_class, ready_pods_of

pytestmark = pytest.mark.long

CLASSES = {"urgent": {"partition": "high", "exclusive": True}, "spare": {"partition": "k8s", "exclusive": True}}
TENANTS = {"hpc": {"priorityClasses": CLASSES, "maxTimeLimit": "2:00:00"}, "serving": {"user": TENANT_USER}}
SHAPE = Shape(mig_nodes=0, slurm_nodes=2, gpus=4, slurm="real", values={"slurm": {"tenants": TENANTS}})
GPU, NODE, HERE, ONLY_HERE = {"gpu": 1}, {"gpu": 4}, on("hpc-0"), {"excluded_nodes": ["hpc-1"]}
LIMIT = names.SETTINGS_PREFIX + "timelimit"


@pytest.fixture(scope="module", autouse=True)
def sightings(module_lab):
    """Starts a service whose pods have a minute each, and notes its ready pods ten times a second."""
    user, seen, over = namespace(module_lab, "serving"), [], threading.Event()
    pod = {"containers": [container(GPU)], "terminationGracePeriodSeconds": 3, **on("hpc-1")}
    user.create_deployment("web", pod, replicas=3, annotations={LIMIT: "1"})
    budget = {"metadata": {"name": "web"}, "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}}
    user.api.create(user.path("policy/v1", "poddisruptionbudgets"), budget)
    wait_for(lambda: len(ready_pods_of(user, "web")) == 3, "the service")

    def watch():
        while not over.wait(0.1):
            seen.append((time.monotonic(), set(ready_pods_of(user, "web"))))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        yield seen
        over.set()
        watching.result()


@pytest.fixture
def lab(module_lab):
    yield module_lab
    hpc = User(module_lab.api, "hpc")
    hpc.api.delete(hpc.path("v1", "pods"), gracePeriodSeconds="1")
    wait_for(lambda: not hpc.pods(), "the pods to go")


def edit(user, name, **annotations):
    user.api.patch(pod_path(user.namespace, name), {"metadata": {"annotations": annotations}})


def test_a_pod_is_warned_when_it_asks_to_be_and_has_its_whole_grace_before_the_limit(hpc, slurm):
    notes = {LIMIT: "1", names.WARN_SECONDS: "15", "lab.gresgate.io/stop-seconds": "600"}
    hpc.create("pod", GPU, annotations=notes, terminationGracePeriodSeconds=30, **HERE)
    hpc.until_ready("pod")
    job = slurm.job(hpc.job_of("pod"))
    assert names.STOPS_BY not in hpc.pod("pod")["metadata"]["annotations"]
    stop = hpc.until("pod", "be warned", lambda: hpc.pod("pod")["metadata"]["annotations"].get(names.STOPS_BY))
    assert 10 < datetime.fromisoformat(stop).timestamp() - time.time() <= 15
    metadata = hpc.until("pod", "stop", lambda: "deletionTimestamp" in (now := hpc.pod("pod")["metadata"]) and now)
    assert metadata["deletionGracePeriodSeconds"] == 30
    assert datetime.fromisoformat(metadata["deletionTimestamp"]).timestamp() <= job["end_time"]["number"]
    assert slurm.state(job["job_id"]) == "RUNNING"


def test_an_edit_of_the_limit_applies_or_is_refused(hpc, slurm):
    def minutes(name):
        return slurm.job(hpc.job_of(name))["time_limit"]["number"]

    hpc.create("runs", NODE, annotations={LIMIT: "60"}, terminationGracePeriodSeconds=53, **HERE)
    hpc.until_ready("runs")
    hpc.create("waits", NODE, annotations={LIMIT: "60"}, **HERE)
    hpc.until_waiting("waits", Reason.SLURM_PENDING)
    for name, wanted in (("waits", 10), ("waits", 90), ("runs", 30)):
        edit(hpc, name, **{LIMIT: str(wanted)})
        wait_for(lambda: minutes(name) == wanted, f"the job of {name} to have {wanted} minutes")  # noqa: B023
    hpc.until("runs", "record it", lambda: hpc.pod("runs")["metadata"]["annotations"][names.JOB_MINUTES] == "30")
    for name, notes, why in (
        ("runs", {LIMIT: "45"}, "only a Slurm admin can lengthen"),
        ("waits", {LIMIT: "3:00:00"}, "above this namespace's 120 minutes"),
        ("waits", {LIMIT: "soon"}, "timelimit"),
        ("waits", {names.SETTINGS_PREFIX + "partition": "high"}, "whose partition cannot change"),
    ):
        with pytest.raises(ApiError, match=why):
            edit(hpc, name, **notes)
    started = datetime.fromisoformat(hpc.pod("runs")["status"]["startTime"]).timestamp()
    wait_for(lambda: time.time() > started + 6, "a minute to be too short for its grace period")
    with pytest.raises(ApiError, match="would not leave the pod its 53 s of grace"):
        edit(hpc, "runs", **{LIMIT: "1"})
    assert (minutes("runs"), minutes("waits")) == (30, 90)


def test_a_priority_class_lets_a_pod_preempt_an_sbatch_job(lab, hpc, slurm):
    batch = slurm.sbatch("gpu:4", "nobody", **ONLY_HERE)
    wait_for(lambda: slurm.state(batch) == "RUNNING", "the sbatch job")
    hpc.create("urgent", GPU, **HERE, **priority_class(lab, "urgent", 1000))
    hpc.until_ready("urgent")
    assert (slurm.state(batch), slurm.job(hpc.job_of("urgent"))["partition"]) == ("PREEMPTED", "high")


def test_an_sbatch_job_preempts_a_pod_of_a_low_class(lab, hpc, slurm):
    hpc.create("spare", GPU, **HERE, **priority_class(lab, "spare", -10))
    hpc.until_ready("spare")
    batch = slurm.sbatch("gpu:1", "nobody", partition="high", **ONLY_HERE)
    hpc.until_gone("spare")
    assert "preempted" in hpc.events("spare")["JobEnded"].lower()
    wait_for(lambda: slurm.state(batch) == "RUNNING", "the sbatch job")
    slurm.scancel(batch)


def test_a_service_keeps_two_of_three_replicas_ready_across_three_time_limits(sightings):
    wait_for(lambda: sightings and sightings[-1][0] - sightings[0][0] > 3 * 60, "three time limits to pass", 200)
    assert min(len(ready) for _, ready in sightings) == 2
    assert len({name for _, ready in sightings for name in ready}) >= 3 * 4

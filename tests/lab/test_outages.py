"""What Kubernetes' own controllers and the lab's restarter do when parts fall silent."""

import pytest

from gresgate.kube import paths
from gresgate.lab.api import Api, ApiError
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support.labs import gpu_node, on

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=2, slurm_nodes=0, least_node_grace_seconds=10)
SMALL = {"1g.10gb": 1}


def taints(lab, node):
    return {taint["key"] for taint in lab.api.get(paths.named(paths.NODES, node))["spec"].get("taints", ())}


def test_after_etcd_stalls_the_scheduler_that_lost_its_lease_is_restarted_and_every_pod_runs(lab, mig):
    mig.create("before", SMALL)
    mig.until_ready("before")
    etcd, scheduler = lab.processes.find("etcd"), lab.processes.find("scheduler-0")
    etcd.suspend()
    try:
        wait_for(lambda: lab.processes.find("scheduler-0") != scheduler, "the scheduler to lose its lease", 60)
    finally:
        etcd.resume()
    wait_for(lambda: lab.api.answers("/readyz"), "the API server")
    pods = [f"after-{number}" for number in range(7)]
    for name in pods:
        mig.create(name, SMALL)
    for name in ("before", *pods):
        mig.until_ready(name)
    assert "restarted scheduler-0" in (lab.processes.logs / "restarter.log").read_text()


def test_a_lost_node_is_noticed_its_pods_are_evicted_and_it_serves_again_once_repaired(lab, mig):
    hasty = [
        {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}
    ]
    mig.create("hasty", SMALL, tolerations=hasty, **on("mig-0"))
    mig.create("patient", SMALL, **on("mig-0"))
    mig.until_ready("hasty"), mig.until_ready("patient")
    lab.fail_node("mig-0")
    mig.until("hasty", "be evicted", lambda: "deletionTimestamp" in mig.pod("hasty")["metadata"])
    assert (taints(lab, "mig-0"), taints(lab, "mig-1")) == ({"node.kubernetes.io/unreachable"}, set())
    assert len(gpu_node(lab, "mig-0")["spec"]["allocations"]) == 2  # for all that anyone knows, both still run
    lab.repair("mig-0")
    mig.until_gone("hasty")
    mig.until_ready("patient")
    wait_for(lambda: not taints(lab, "mig-0"), "the taint to go")


def test_a_broken_gpu_ends_its_pod_and_serves_again_once_repaired(lab, mig):
    mig.create("pod", SMALL, **on("mig-0"))
    mig.until_ready("pod")
    lab.fail_gpu("mig-0", 0)
    mig.until("pod", "go", lambda: not mig.pod("pod"), 120)
    lab.repair("mig-0")
    mig.create("next", SMALL, **on("mig-0"))
    mig.until_ready("next")


def test_a_claim_is_bound_to_its_volume_and_the_pod_that_waited_for_it_runs(lab, mig):
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    claim = {"metadata": {"name": "data"}, "spec": shared | {"resources": {"requests": {"storage": "1Gi"}}}}
    mig.create("pod", SMALL, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    volume = shared | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}}
    lab.api.create("/api/v1/persistentvolumes", {"metadata": {"name": "data"}, "spec": volume})
    lab.api.create(mig.path("v1", "persistentvolumeclaims"), claim)
    mig.until_ready("pod")


def test_the_controller_manager_itself_may_not_create_pods(lab, mig):
    itself = User(Api(lab.plan.home / "control-plane/system:kube-controller-manager"), "mig")
    with pytest.raises(ApiError, match="forbidden"):
        itself.create("pod", {})
    mig.create_job("job", {"containers": [container(SMALL)]})
    wait_for(mig.pods, "the Job controller to create a pod under its own account")

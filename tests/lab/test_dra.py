"""GPUs and slices that pods ask for through DRA, with the real scheduler's allocator and claim controller."""

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import ApiError
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from gresgate.slurm.hosts import expand
from tests.support.controllers import create, create_pod, example, marked
from tests.support.labs import slices_seen

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=0, slurm_nodes=2, slurm_mig_nodes=1, gpus=2, slurm="real")
GPU_CLASS, NIC_CLASS = "gpu.nvidia.com", "nic.example.com"
SLICES = f"/apis/{paths.DRA}/resourceslices"
TEMPLATE, POD = example("dra-claim")


@pytest.fixture(autouse=True)
def drivers(lab):
    """Publishes devices on the nodes with whole GPUs, as their drivers would."""
    for driver in (GPU_CLASS, NIC_CLASS):
        selectors = [{"cel": {"expression": f"device.driver == '{driver}'"}}]
        lab.api.create(paths.DEVICE_CLASSES, {"metadata": {"name": driver}, "spec": {"selectors": selectors}})
        for node in ("hpc-0", "hpc-1"):
            pool, devices = {"name": node, "generation": 1, "resourceSliceCount": 1}, [{"name": "a"}, {"name": "b"}]
            spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
            lab.api.create(SLICES, {"metadata": {"generateName": "slice-"}, "spec": spec})
    yield
    for namespace in ("hpc", "mig", "default"):
        for collection in ("resourceclaimtemplates", "resourceclaims"):
            lab.api.delete(paths.namespaced(paths.DRA, namespace, collection))
    for collection in (SLICES, paths.DEVICE_CLASSES):
        lab.api.delete(collection)


def template(user, device_class=GPU_CLASS, **exactly):
    request = {"name": "gpu", "exactly": {"deviceClassName": device_class, **exactly}}
    return create(user, TEMPLATE | {"spec": {"spec": {"devices": {"requests": [request]}}}})


def gres_of(user, slurm, name="claimant"):
    node = user.until_ready(name)["spec"]["nodeName"]
    job = slurm.job(user.job_of(name))
    assert node in expand(job["nodes"])
    return job["tres_per_node"]


def allocated(user):
    claims = user.api.items(user.path(paths.DRA, "resourceclaims"))
    results = (c["status"].get("allocation", {}).get("devices", {}).get("results", ()) for c in claims)
    return [result["driver"] for each in results for result in each]


def test_a_template_gets_a_job_and_its_driver_hands_out_the_gpus(hpc, slurm):
    template(hpc, count=2)
    create(hpc, POD)
    assert (gres_of(hpc, slurm), allocated(hpc)) == ("gres/gpu:2", [GPU_CLASS] * 2)


def test_a_named_claim_gets_a_job(hpc, slurm):
    create(hpc, TEMPLATE | {"kind": "ResourceClaim", "spec": TEMPLATE["spec"]["spec"]})
    create_pod(hpc, None, "claimant", marked(POD, resourceClaims=[{"name": "gpu", "resourceClaimName": "one-gpu"}]))
    assert (gres_of(hpc, slurm), allocated(hpc)) == ("gres/gpu:1", [GPU_CLASS])


def test_without_a_driver_the_example_gets_its_gpu_from_the_device_plugin(lab, hpc, slurm):
    lab.api.delete(paths.named(paths.DEVICE_CLASSES, GPU_CLASS))
    for manifest in (TEMPLATE, POD):
        create(hpc, manifest)
    assert (gres_of(hpc, slurm), allocated(hpc)) == ("gres/gpu:1", [])


def test_the_resource_name_of_a_device_class_gets_a_job(hpc, slurm):
    hpc.create("claimant", {names.DEVICE_CLASS_PREFIX + GPU_CLASS: 2})
    assert gres_of(hpc, slurm) == "gres/gpu:2"


def test_a_claim_for_a_profile_gets_a_job_and_a_carved_slice(hpc, slurm):
    expression = "device.attributes['gpu.nvidia.com'].profile == '3g.40gb'"
    template(hpc, "mig.nvidia.com", selectors=[{"cel": {"expression": expression}}])
    create(hpc, POD)
    assert gres_of(hpc, slurm) == "gres/mig:3"
    assert slices_seen(hpc.pod("claimant"))["main"] != "no-slice"


def test_the_size_of_a_gang_counts_the_pods_that_claim_gpus(hpc, slurm):
    template(hpc)
    claimant, helper = {"spec": POD["spec"]}, {"spec": {"containers": [container({"cpu": 1})]}}
    roles = {"Master": {"template": helper}, "Worker": {"replicas": 2, "template": claimant}}
    metadata = {"name": "ddp", "annotations": {names.GANG: "true"}}
    manifest = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": metadata}
    job = create(hpc, manifest | {"spec": {"pytorchReplicaSpecs": roles}})
    create_pod(hpc, job, "first", claimant)
    hpc.until_waiting("first", Reason.GANG_INCOMPLETE, "all 2 pods")
    create_pod(hpc, job, "second", claimant)
    assert gres_of(hpc, slurm, "first") == gres_of(hpc, slurm, "second") == "gres/gpu:1"
    assert hpc.job_of("first") == hpc.job_of("second")


def test_what_no_job_can_stand_for_is_refused_by_name(hpc):
    with pytest.raises(ApiError, match="ResourceClaimTemplate 'one-gpu' does not exist"):
        create(hpc, POD)
    template(hpc, allocationMode="All")
    with pytest.raises(ApiError, match="ResourceClaimTemplate 'one-gpu' has allocationMode: All"):
        create(hpc, POD)


@pytest.mark.parametrize("namespace", ["mig", "default"])
def test_outside_a_tenant_a_claim_stays_off_slurms_nodes_and_says_why(lab, namespace):
    user = User(lab.api, namespace)
    template(user)
    create(user, POD)
    user.until_waiting("claimant", Reason.NO_SLURM_JOB, "is no Slurm tenant")
    assert allocated(user) == []


@pytest.mark.parametrize("namespace", ["hpc", "default"])
def test_a_claim_for_another_kind_of_device_is_left_alone(lab, namespace):
    user = User(lab.api, namespace)
    template(user, NIC_CLASS)
    create(user, POD)
    pod = user.until_ready("claimant")
    assert (pod["metadata"].get("annotations"), pod["spec"].get("affinity"), allocated(user)) == (
        None,
        None,
        [NIC_CLASS],
    )


def test_a_claim_that_becomes_one_for_a_gpu_after_admission_is_not_served_on_slurms_nodes(hpc):
    def claim(device_class):
        spec = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": device_class}}]}}
        create(hpc, TEMPLATE | {"kind": "ResourceClaim", "spec": spec})

    claim(NIC_CLASS)
    named = [{"name": "gpu", "resourceClaimName": "one-gpu"}]
    create_pod(hpc, None, "claimant", marked(POD, resourceClaims=named, schedulingGates=[{"name": "example.com/own"}]))
    hpc.api.delete(hpc.path(paths.DRA, "resourceclaims", "one-gpu"))
    claim(GPU_CLASS)
    hpc.api.patch(hpc.path("v1", "pods", "claimant"), {"spec": {"schedulingGates": None}})
    wait_for(lambda: "no job of pod claimant" in hpc.events("claimant").get("FailedScheduling", ""), "the refusal")
    assert (hpc.node_of("claimant"), allocated(hpc)) == ("", [])

"""An upgrade from the first release, by the manual's commands, while pods run and wait.

The release's chart and service come from git, so they write the pods, claims, jobs and pools that today's must take
over. The agents are today's throughout, for the emulated GPUs live in their process. tests/stored checks
the file that the release's agent wrote.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import yaml

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab import install, startup
from gresgate.lab.api import pods_path
from gresgate.lab.errors import LabError
from gresgate.lab.plan import NAMESPACE, Shape
from gresgate.lab.processes import output_of, wait_for
from gresgate.lab.site.guide import as_administrator, example
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.source import CHART
from gresgate.lab.user import User, container, tpu_pod
from tests.support.labs import clear, gpu_node, let_slurm_be_polled, namespace, on, running_lab
from tests.support.tiers import require

pytestmark = pytest.mark.long

RELEASE = "a3685a9e76d7c6208ee07a48378d840153f88a20"
REPOSITORY = Path(__file__).parents[2]
NOWHERE = {"nodeSelector": {"kubernetes.io/hostname": "none"}}  # the chart's programs run as processes of the lab
VALUES = {"mig": {"reserveAfterSeconds": 1}, "agent": NOWHERE, **NOWHERE}
SHAPE = Shape(slurm_nodes=4, slurm_mig_nodes=1, slurm="real", cloud=True, values=VALUES)
GPU, WHOLE = {"gpu": 1}, {"7g.80gb": 1}
H100 = {"type": "a3-highgpu-1g", "accelerator": "nvidia-h100-80gb", "gpus": 1}
IN_THE_CLOUD = {
    "nodeSelector": {names.GPU_ACCELERATOR: H100["accelerator"]},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}


@pytest.fixture
def release(tmp_path):
    try:
        output_of("git", "-C", REPOSITORY, "archive", f"--output={tmp_path}/tar", RELEASE, "gresgate", "deploy/chart")
    except LabError as error:
        require("the first release", str(error))
    output_of("tar", "-xf", tmp_path / "tar", "-C", tmp_path)
    return tmp_path


@pytest.fixture
def lab(release, tmp_path_factory):
    """A lab in which helm has installed the release's chart, and the release's code serves."""
    start_replica = install.start_replica

    def install_release(plan, api):
        (plan.workplace / "deploy").mkdir(parents=True)
        (plan.workplace / "values.yaml").write_text(json.dumps(install._values(plan) | VALUES))
        command = f"helm install gresgate deploy/chart -n {NAMESPACE} --create-namespace -f values.yaml"
        deploy(plan, api, release / "deploy/chart", command)

    def start_release(*arguments):
        with mock.patch.dict(os.environ, PYTHONPATH=str(release)):
            start_replica(*arguments)

    with ExitStack() as stack:
        with (
            mock.patch.multiple(install, install=install_release, start_replica=start_release),
            mock.patch.object(startup, "slurms_nodes_are_labelled", return_value=True),  # the release labels none
        ):
            lab = stack.enter_context(running_lab(tmp_path_factory, SHAPE))
        assert served_from(lab) == release
        yield lab


def deploy(plan, api, chart, commands):
    """Runs the commands beside that chart, and puts its configuration where the lab's processes read it."""
    (plan.workplace / "deploy/chart").unlink(missing_ok=True)
    (plan.workplace / "deploy/chart").symlink_to(chart)
    as_administrator(plan, commands)
    for name, text in api.get(paths.named(paths.namespaced("v1", NAMESPACE, "configmaps"), "gresgate"))["data"].items():
        (plan.home / name).write_text(text)


def served_from(lab):
    where = (sys.executable, "-P", "-c", "import gresgate; print(gresgate.__file__)")
    return Path(output_of(*where, environment=lab.processes.environment_of("gresgate-0"))).parents[1]


def upgrade(lab):
    """Follows the manual, and then replaces the programs as the Deployment and the DaemonSet would."""
    deploy(lab.plan, lab.api, CHART, example(REPOSITORY / "docs/operations.md", "sh", "helm upgrade"))
    wait_for(lambda: not admits_jobless_pods(lab), "the new policy to refuse what the old replica lets through")
    for name in ("scheduler-0", "gresgate-0"):
        lab.processes.stop(name, signal.SIGTERM)
    install.start_replica(lab.plan, lab.processes, lab.api, 0)
    for record in lab.api.items(paths.GPU_NODES):
        lab.order(record["metadata"]["name"], "stop_agent")
        lab.order(record["metadata"]["name"], "start_agent")
    lab.wait_for_replicas()
    wait_for(lambda: admits_jobless_pods(lab), "the API server to call the new webhook")


def admits_jobless_pods(lab):
    pod = {"metadata": {"name": "probe"}, "spec": {"containers": [container(GPU)]}}
    return lab.api.http.post(pods_path("default"), json=pod, params={"dryRun": "All"}).is_success


def provisioning(lab, name, mig):
    user = namespace(lab, name)
    provision = {"provider": "GKE", "namespaces": [name], "machines": [H100], "maxNodes": 8}
    lab.api.create(paths.GPU_POOLS, install.gpu_pool(name, mig=mig, provision=provision))
    wait_for(lambda: "status" in lab.api.get(paths.named(paths.GPU_POOLS, name)), "gresgate to see the GpuPool")
    return user


def gang(name):
    return {names.GANG: name, names.GANG_SIZE: "2"}


def pair_of(user, job):
    def both():
        found = [pod["metadata"]["name"] for pod in user.pods() if pod["metadata"]["labels"]["job-name"] == job]
        return found if len(found) == 2 else None

    return wait_for(both, f"the pods of Job {job}")


def carve_and_queue(lab, mig):
    for name, limits in {"three": {"3g.40gb": 1}, "one": {"1g.10gb": 1}}.items():
        mig.create(name, limits)
        mig.until_ready(name)
    mig.create("large", WHOLE)
    wait_for(lambda: "reservation" in gpu_node(lab, "mig-0")["spec"], "the large pod to reserve the GPU")
    mig.create("late", WHOLE)
    mig.until_waiting("late", Reason.NO_SLICE_FREE)


def fill_slurm_and_queue(lab, hpc, slurm):
    batch = slurm.sbatch("gpu:1")
    wait_for(lambda: slurm.state(batch) == "RUNNING", "the batch job")
    stranger = User(lab.api, "default")
    stranger.create("jobless", GPU, **on(slurm.job(batch)["nodes"]))
    stranger.until_ready("jobless")
    running = {"alone": (GPU, {}), "sliced": (WHOLE, {}), "run-0": (GPU, gang("run")), "run-1": (GPU, gang("run"))}
    waiting = {
        "next": (GPU, {}),
        "next-sliced": (WHOLE, {}),
        "wait-0": (GPU, gang("wait")),
        "wait-1": (GPU, gang("wait")),
    }
    for name, (limits, labels) in running.items():
        hpc.create(name, limits, labels)
    for name in running:
        hpc.until_ready(name)
    for name, (limits, labels) in waiting.items():
        hpc.create(name, limits, labels)
    for name in waiting:
        hpc.until_waiting(name, Reason.SLURM_PENDING)


def buy_pools(tpu, gpu, shared, name):
    """Asks for a pool of each kind, and returns the pods that need them."""
    tpu.create_job(name, tpu_pod("2x2x2", "tpu-v5p-slice"), 2)
    gpu.create_job(name, {"containers": [container(GPU)], **IN_THE_CLOUD}, 2)
    shared.create(name, WHOLE, **IN_THE_CLOUD)
    return [(shared, name), *((user, pod) for user in (tpu, gpu) for pod in pair_of(user, name))]


def what_must_last(lab, slurm):
    def of_pod(pod):
        metadata, spec = pod["metadata"], pod["spec"]
        return {
            "identity": (metadata["uid"], metadata.get("deletionTimestamp")),
            "place": (spec.get("nodeName"), spec.get("schedulingGates")),
            "job": (metadata.get("labels", {}).get(names.JOB), metadata.get("annotations", {}).get(names.TICKET)),
            "containers": pod["status"].get("containerStatuses"),
        }

    def by_name(path, summary, **query):
        items = lab.api.items(path, **query)
        return {(item["metadata"].get("namespace"), item["metadata"]["name"]): summary(item) for item in items}

    return {
        "pods": by_name(paths.PODS, of_pod, fieldSelector=f"metadata.namespace!={NAMESPACE}"),
        "resource claims": by_name("/apis/resource.k8s.io/v1/resourceclaims", lambda claim: claim["metadata"]["uid"]),
        "allocations and reservations": by_name(paths.GPU_NODES, lambda record: record["spec"]),
        "nodes": by_name(paths.NODES, lambda node: (node["metadata"]["uid"], node["spec"])),
        "slices carved": [lab.order(node["metadata"]["name"], "creations") for node in lab.api.items(paths.GPU_NODES)],
        "jobs": {job: slurm.state(job) for job in slurm.live_jobs()},
        "pool claims": by_name(paths.POOL_CLAIMS, lambda c: (c["metadata"]["uid"], c["spec"], c["status"])),
        "pools": lab.cloud_pools(),
        "pools created": lab.order("cloud", "creations"),
    }


def test_an_upgrade_restarts_no_pod_submits_no_job_twice_and_replaces_no_pool(lab):
    mig, hpc, slurm = User(lab.api, "mig"), User(lab.api, "hpc"), Operator(lab.plan)
    shared = provisioning(lab, "shared", mig="Dynamic")
    buyers = User(lab.api, "tpu"), provisioning(lab, "gpu", mig="None"), shared
    on_pools = buy_pools(*buyers, "running")
    carve_and_queue(lab, mig)
    fill_slurm_and_queue(lab, hpc, slurm)
    for user, name in on_pools:
        user.until_ready(name)
    lab.order("cloud", "behave", held=True)
    for user, name in (awaiting_pools := buy_pools(*buyers, "waiting")):
        user.until_waiting(name, Reason.POOL_PROVISIONING)
    wait_for(lambda: sum("hash" in c.get("status", {}) for c in lab.api.items(paths.POOL_CLAIMS)) == 6, "six pools")
    shared_node = shared.node_of("running")
    wait_for(lambda: "reservation" in gpu_node(lab, shared_node)["spec"], "the waiting pod to reserve the pool's GPU")
    let_slurm_be_polled(lab, 2)
    before = what_must_last(lab, slurm)
    jobs = {pod["metadata"]["name"]: hpc.job_of(pod["metadata"]["name"]) for pod in hpc.pods()}
    assert (len(before["jobs"]), len(before["pools created"])) == (7, 6)

    upgrade(lab)

    assert served_from(lab) == REPOSITORY
    for path in (CHART / "crds").glob("*.yaml"):
        crd = yaml.safe_load(path.read_text())
        served = lab.api.get(f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{crd['metadata']['name']}")
        assert served["spec"]["versions"] == crd["spec"]["versions"]
    wait_for(lambda: startup.slurms_nodes_are_labelled(lab), "Slurm's nodes to be labelled")
    wait_for(lambda: lab.metric("gresgate_pod_without_job", pod_name="jobless"), "the pod without a job to be seen")
    let_slurm_be_polled(lab, 8)  # longer than an orphan or an unneeded pool lasts in a lab
    for subject, now in what_must_last(lab, slurm).items():
        assert now == before[subject], subject

    # What waited now starts: on the pool that was ordered for it, in the reserved room, and under its old job.
    lab.order("cloud", "behave")
    for name in ("three", "one"):
        mig.delete(name)
    mig.until_ready("large")
    mig.delete("large")
    mig.until_ready("late")
    for user, name in awaiting_pools:
        user.until_ready(name)
    assert lab.order("cloud", "creations") == before["pools created"]
    assert [pool["status"] for pool in lab.cloud_pools()] == ["RUNNING"] * 6

    vacated = hpc.node_of("run-1")
    hpc.delete("run-1")
    hpc.until_gone("run-1")
    hpc.create("run-1", GPU, gang("run"))
    assert (hpc.until_ready("run-1")["spec"]["nodeName"], hpc.job_of("run-1")) == (vacated, jobs["run-1"])
    for name in ("alone", "sliced", "run-0", "run-1"):
        hpc.delete(name)
    for name in ("next", "next-sliced", "wait-0", "wait-1"):
        hpc.until_ready(name)
        assert hpc.job_of(name) == jobs[name]
    assert slurm.sbatch("") == max(before["jobs"]) + 1, "Slurm numbers jobs in turn, so another was submitted"

    clear(lab)
    for name in ("gpu", "shared"):
        lab.api.delete(paths.named(paths.GPU_POOLS, name))
    wait_for(lambda: not lab.cloud_pools() and not lab.api.items(paths.POOL_CLAIMS), "every pool to be collected")

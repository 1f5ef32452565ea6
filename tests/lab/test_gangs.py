"""Gangs, and pods that need both a job and a carved slice, on real Slurm."""

import pytest

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support.controllers import create, reference_to
from tests.support.labs import is_untouched, let_slurm_be_polled, on, slices_seen

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=0, slurm_nodes=3, slurm_mig_nodes=2, slurm="real", values={"slurm": {"bindSeconds": 4}})
GPU = {"gpu": 1}
TEMPLATE = {"spec": {"containers": [container(GPU)], "restartPolicy": "Never"}}
AS_GANG = {names.GANG: "true"}


def gang(name, size):
    return {names.GANG: name, names.GANG_SIZE: str(size)}


def custom(lab, api_version, kind, name, spec, annotations=None):
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"annotations": annotations}, "spec": spec}
    return [reference_to(create(User(lab.api, "hpc"), manifest, name=name))]


def create_owned(lab, name, owners, **metadata):
    lab.api.create(
        paths.namespaced("v1", "hpc", "pods"),
        {"metadata": {"name": name, "ownerReferences": owners, **metadata}, **TEMPLATE},
    )


def create_job(lab, name, size, template=TEMPLATE, **metadata):
    spec = {"completionMode": "Indexed", "completions": size, "parallelism": size, "template": template}
    lab.api.create(paths.namespaced("batch/v1", "hpc", "jobs"), {"metadata": {"name": name, **metadata}, "spec": spec})


def assert_one_job(hpc, slurm, size):
    wait_for(lambda: len(hpc.pods()) == size, "the pods")
    pods = [hpc.until_ready(pod["metadata"]["name"]) for pod in hpc.pods()]
    (job,) = {int(pod["metadata"]["labels"][names.JOB]) for pod in pods}
    assert (slurm.live_jobs(), slurm.job(job)["node_count"]["number"]) == ([job], size)
    assert len({pod["spec"]["nodeName"] for pod in pods}) == size
    return job


def test_a_labelled_gang_starts_only_when_whole_and_ends_as_one(hpc, slurm):
    hpc.create("a", GPU, gang("g", 3))
    hpc.create("b", {"cpu": 1}, gang("g", 3))
    hpc.until_waiting("b", "GangIncomplete", "all 3 pods")
    assert slurm.live_jobs() == []
    hpc.create("c", GPU | {"cpu": 8}, gang("g", 3))
    slurm.scancel(assert_one_job(hpc, slurm, 3))
    wait_for(lambda: not hpc.pods(), "the gang to go")


def test_a_job_outlives_its_first_pod_and_a_replacement_takes_its_node(lab, hpc, slurm):
    for name in "ab":
        hpc.create(name, GPU, gang("g", 2))
    job = assert_one_job(hpc, slurm, 2)
    hpc.delete("a")
    hpc.until_gone("a")
    hpc.create("too-large", GPU | {"cpu": 9}, gang("g", 2))
    hpc.until_waiting("too-large", "GangIncomplete")
    hpc.delete("too-large")
    let_slurm_be_polled(lab, 2)
    hpc.create("replacement", GPU, gang("g", 2))
    assert assert_one_job(hpc, slurm, 2) == job


def test_a_pod_group_is_a_gang_and_its_further_pods_get_jobs_of_their_own(lab, hpc, slurm):
    custom(lab, "scheduling.x-k8s.io/v1alpha1", "PodGroup", "group", {"minMember": 2})
    for name in "ab":
        hpc.create(name, GPU, {"scheduling.x-k8s.io/pod-group": "group"})
    job = assert_one_job(hpc, slurm, 2)
    hpc.create("c", GPU, {"scheduling.x-k8s.io/pod-group": "group"})
    hpc.until_ready("c")
    assert hpc.job_of("c") != job


def test_a_leader_worker_set_group_is_a_gang(lab, hpc, slurm):
    owners = custom(
        lab,
        "leaderworkerset.x-k8s.io/v1",
        "LeaderWorkerSet",
        "lws",
        {"leaderWorkerTemplate": {"workerTemplate": TEMPLATE}},
    )
    for name in ("lws-0", "lws-0-1"):
        prefix = "leaderworkerset.sigs.k8s.io/"
        create_owned(lab, name, owners, labels={f"{prefix}group-key": "abc"}, annotations={f"{prefix}size": "2"})
    assert_one_job(hpc, slurm, 2)


def test_an_annotated_pytorch_job_is_a_gang(lab, hpc, slurm):
    roles = {"Master": {"template": TEMPLATE}, "Worker": {"replicas": 2, "template": TEMPLATE}}
    owners = custom(lab, "kubeflow.org/v1", "PyTorchJob", "torch", {"pytorchReplicaSpecs": roles}, AS_GANG)
    for name in ("master", "worker-0", "worker-1"):
        create_owned(lab, name, owners)
    assert_one_job(hpc, slurm, 3)


def test_an_annotated_job_set_is_one_gang_across_its_jobs(lab, hpc, slurm):
    jobs = [{"name": f"job-{n}", "template": {"spec": {"parallelism": n, "template": TEMPLATE}}} for n in (1, 2)]
    owners = custom(lab, "jobset.x-k8s.io/v1alpha2", "JobSet", "set", {"replicatedJobs": jobs}, AS_GANG)
    for size in (1, 2):
        create_job(lab, f"job-{size}", size, ownerReferences=owners)
    assert_one_job(hpc, slurm, 3)


def test_two_indexed_jobs_that_each_need_most_of_the_cluster_both_finish(lab, hpc):
    template = TEMPLATE | {"metadata": {"annotations": {"lab.gresgate.io/run-seconds": "1"}}}
    for name in ("first", "second"):
        create_job(lab, name, 2, template, annotations=AS_GANG)
    wait_for(lambda: [pod["status"]["phase"] for pod in hpc.pods()] == ["Succeeded"] * 4, "both gangs to finish")
    assert len({pod["metadata"]["labels"][names.JOB] for pod in hpc.pods()}) == 2


def test_a_gang_that_is_only_partly_bound_at_its_deadline_gives_everything_back(hpc, slurm):
    hpc.create("fine", GPU, gang("g", 2))
    hpc.create("stuck", GPU | {"example.com/licence": 1}, gang("g", 2))
    hpc.until_ready("fine")
    hpc.until_gone("fine")
    assert "GangTimedOut" in hpc.events("fine")
    wait_for(lambda: not slurm.live_jobs(), "the job to be cancelled")
    hpc.until_waiting("stuck", "GangIncomplete")


def test_a_pod_gets_a_job_and_a_carved_slice_together(hpc, slurm):
    hpc.create("pod", {"3g.40gb": 1, "1g.10gb": 1})
    pod = hpc.until_ready("pod")
    job = slurm.job(hpc.job_of("pod"))
    assert (job["tres_per_node"], job["nodes"]) == ("gres/mig:4", pod["spec"]["nodeName"])
    assert len(slices_seen(pod)["main"].split(",")) == 2


def test_a_pod_without_a_job_stays_off_slurms_nodes(mig):
    mig.create("pod", {"1g.10gb": 1})
    mig.until_waiting("pod", "NoCarvingNode", "belong to Slurm")


def fragment(hpc, node):
    """One compute slice of seven is left in Slurm's count, and no memory slot."""
    hpc.create(f"fill-{node}", {"3g.40gb": 2}, **on(node))
    hpc.until_ready(f"fill-{node}")


def test_a_node_with_no_legal_placement_is_not_offered_while_another_has_one(hpc, slurm):
    fragment(hpc, "hpc-mig-0")
    hpc.create("pod", {"1g.10gb": 1})
    assert hpc.until_ready("pod")["spec"]["nodeName"] == "hpc-mig-1"
    assert "JobGivenBack" not in hpc.events("pod")


@pytest.mark.parametrize("freed", ["the-granted-node", "the-other-node"])
def test_a_job_on_a_node_where_the_slice_does_not_fit_waits_and_is_then_given_back(hpc, slurm, freed):
    nodes = {"hpc-mig-0", "hpc-mig-1"}
    for node in nodes:
        fragment(hpc, node)
    hpc.create("pod", {"1g.10gb": 1})
    hpc.until_waiting("pod", "GrantedNodeUnfit")
    job = hpc.job_of("pod")
    granted = slurm.job(job)["nodes"]
    node, kept = (granted, *(nodes - {granted}))[:: 1 if freed == "the-granted-node" else -1]
    hpc.delete(f"fill-{node}")
    assert hpc.until_ready("pod")["spec"]["nodeName"] == node
    assert (hpc.job_of("pod") == job) == (node == granted)
    assert is_untouched(hpc, f"fill-{kept}")

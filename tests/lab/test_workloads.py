"""The examples for workload controllers on real Slurm, with each controller's part replayed."""

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.lab.api import Api
from gresgate.lab.plan import TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support import controllers
from tests.support.controllers import KUEUE_GATE, create, delete, example, marked
from tests.support.labs import namespace, patch_node, pods_of, ready_pods_of

pytestmark = pytest.mark.long

RACK, RACKS = "example.com/rack", "cabbbaa"
TRAINER = "system:serviceaccount:trainer:trainer"
TENANTS = {"people": {"users": {"admin": TENANT_USER}, "controllers": [TRAINER]}}
KINDS = {"tfjobs.kubeflow.org": {"kind": "TFJob", "roles": "spec.tfReplicaSpecs"}}
VALUES = {"slurm": {"tenants": TENANTS}, "workloadKinds": KINDS}
SHAPE = Shape(slurm_nodes=len(RACKS), slurm_mig_nodes=1, slurm="real", values=VALUES)
GPU = {"gpu": 1}
AS_GANG = {names.GANG: "true"}
BRIEF = {"lab.gresgate.io/run-seconds": "1"}
RECREATE = {"strategy": {"type": "Recreate", "rollingUpdate": None}}
RESTART = {"template": {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "2030-01-01T00:00:00Z"}}}}
REMEDIES = {
    "set maxSurge: 100%": [{"strategy": {"rollingUpdate": {"maxSurge": "100%"}}}],
    "set Recreate and restart the rollout": [RECREATE, RESTART],
}


@pytest.fixture(autouse=True, scope="module")
def racks(module_lab):
    for number, rack in enumerate(RACKS):
        patch_node(module_lab, f"hpc-{number}", {"metadata": {"labels": {RACK: rack}}})


@pytest.fixture
def make(lab):
    made = []

    def make(user, manifest):
        made.append((user, create(user, manifest)))
        return made[-1][1]

    yield make
    for user, stored in made:
        delete(user, stored)


def jobs_of(user, pods):
    """Waits for the pods to run, and returns them job by job."""
    by_job = {}
    for name in pods:
        by_job.setdefault(user.until_ready(name)["metadata"]["labels"][names.JOB], []).append(name)
    return list(by_job.values())


def racks_of(user, pods):
    return {RACKS[int(user.node_of(name).removeprefix("hpc-"))] for name in pods}


def pods_of_job(user, job, count):
    return wait_for(lambda: len(pods := pods_of(user, job, "job-name")) == count and list(pods), f"the pods of {job}")


@pytest.mark.parametrize(("in_namespace", "has_job"), [("mig", False), ("hpc", True)])
def test_kueue_admits_a_slice_pod_and_its_preemption_frees_the_job_and_the_slice(lab, slurm, in_namespace, has_job):
    user, template = User(lab.api, in_namespace), example("kueue")[-1]["spec"]["template"]
    controllers.create_pod(user, None, "queued", marked(template, schedulingGates=[KUEUE_GATE]))
    user.until_waiting("queued", Reason.OTHER_GATE)
    assert slurm.live_jobs() == []
    controllers.admit_by_kueue(user, "queued")
    node = user.until_ready("queued")["spec"]["nodeName"]
    assert (bool(slurm.live_jobs()), bool(lab.gpus(node))) == (has_job, True)
    user.api.patch(path := user.path("v1", "pods", "queued"), {"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}})
    user.delete("queued")
    wait_for(lambda: not slurm.live_jobs() and not lab.gpus(node), "the job and the slice to be freed")
    user.api.patch(path, {"metadata": {"finalizers": None}})


def test_the_pods_of_a_gang_run_on_the_nodes_that_kueues_topology_chose(hpc):
    marks = {names.GANG: "placed", names.GANG_SIZE: "2"}, {"kueue.x-k8s.io/podset-required-topology": RACK}
    for node in ("hpc-2", "hpc-4"):
        hpc.create(node, GPU, *marks, schedulingGates=[KUEUE_GATE])
        controllers.admit_by_kueue(hpc, node, {names.HOSTNAME: node})
    assert [hpc.until_ready(node)["spec"]["nodeName"] for node in ("hpc-2", "hpc-4")] == ["hpc-2", "hpc-4"]


def test_each_stage_of_a_job_set_is_a_gang(hpc, make):
    (manifest,) = example("jobset-stages")
    manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["metadata"] = {"annotations": BRIEF}
    job_set = make(hpc, manifest)
    controllers.job_of_set(hpc, job_set, "prepare")
    wait_for(lambda: [pod["status"]["phase"] for pod in hpc.pods()] == ["Succeeded"], "the first stage to complete")
    controllers.job_of_set(hpc, job_set, "train")
    assert len(jobs_of(hpc, pods_of_job(hpc, "stages-train-0", 2))) == 1


def test_the_jobs_of_a_job_set_with_exclusive_topology_get_a_rack_each(hpc, make):
    (manifest,) = example("jobset-stages")
    manifest["metadata"]["annotations"][names.JOB_SET_EXCLUSIVE] = RACK
    manifest["spec"]["replicatedJobs"][1]["template"]["spec"] |= {"parallelism": 3, "completions": 3}
    job_set = make(hpc, manifest)
    first, second = (controllers.exclusive_job_of_set(hpc, job_set, "train", index) for index in (0, 1))
    assert jobs_of(hpc, first + second) == [first[:1], first[1:], second[:1], second[1:]]
    assert sorted([*racks_of(hpc, first), *racks_of(hpc, second)]) == ["a", "b"]


@pytest.mark.parametrize(("start", "sizes"), [("exclusive", [1, 2]), ("LeaderReady", [1, 2]), ("LeaderCreated", [3])])
def test_a_leader_worker_set_starts_and_rolls_over_to_larger_pods(hpc, slurm, make, start, sizes):
    (manifest,) = example("leaderworkerset")
    if start != "exclusive":
        manifest["metadata"]["annotations"], manifest["spec"]["startupPolicy"] = {}, start
    lws = make(hpc, manifest)
    pods = controllers.group_of_set(hpc, lws)
    assert list(map(len, jobs_of(hpc, pods))) == sizes
    assert start != "exclusive" or racks_of(hpc, pods) in ({"a"}, {"b"})
    old_jobs = slurm.live_jobs()
    hpc.delete(pods[0])
    wait_for(lambda: not hpc.pods(), "the old group to go")
    lws["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"] = [container(GPU | {"cpu": 2})]
    assert list(map(len, jobs_of(hpc, controllers.group_of_set(hpc, lws)))) == sizes
    wait_for(lambda: not set(old_jobs) & set(slurm.live_jobs()), "the old jobs to end")


def test_a_leader_whose_workers_fit_in_no_rack_gets_no_job_and_is_told_so(hpc, slurm):
    labels = {names.LWS_GROUP: "large", names.LWS_WORKER: "0"}
    hpc.create("leader", GPU, labels, {names.LWS_SIZE: "5", names.LWS_EXCLUSIVE: RACK})
    hpc.until_waiting("leader", Reason.NO_SLURM_NODE, f"No {RACK} has 4 Slurm node(s)")
    assert slurm.live_jobs() == []


def test_an_mpi_launcher_that_waits_for_its_workers_is_not_waited_for(hpc, make):
    (manifest,) = example("mpijob")
    manifest["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"] = [container(GPU)]
    job = make(hpc, manifest)
    workers = controllers.pods_of_role(hpc, job, "Worker")
    assert jobs_of(hpc, workers) == [workers]
    launcher = controllers.pods_of_role(hpc, job, "Launcher")
    assert jobs_of(hpc, workers + launcher) == [workers, launcher]


@pytest.mark.parametrize(("kind", "roles"), [("PyTorchJob", "pytorchReplicaSpecs"), ("TFJob", "tfReplicaSpecs")])
def test_the_roles_of_a_known_kind_and_of_one_that_an_admin_has_added_are_one_gang(hpc, make, kind, roles):
    (manifest,) = example("pytorchjob")
    job = make(hpc, manifest | {"kind": kind, "spec": {roles: manifest["spec"]["pytorchReplicaSpecs"]}})
    (master,) = controllers.pods_of_role(hpc, job, "Master")
    hpc.until_waiting(master, Reason.GANG_INCOMPLETE, "all 2 pods")
    assert len(jobs_of(hpc, [master, *controllers.pods_of_role(hpc, job, "Worker")])) == 1


def test_a_ray_cluster_is_a_gang_and_a_worker_that_is_added_later_gets_a_job_too(hpc, make):
    cluster = make(hpc, *example("raycluster"))
    first = controllers.ray_workers(hpc, cluster, [0, 1])
    assert jobs_of(hpc, first) == [first]
    cluster["spec"]["workerGroupSpecs"][0]["replicas"] = 3
    hpc.api.patch(hpc.path("ray.io/v1", "rayclusters", "tune"), {"spec": cluster["spec"]})
    later = controllers.ray_workers(hpc, cluster, [2])
    assert jobs_of(hpc, first + later) == [first, later]


def test_a_train_job_is_one_gang_that_runs_as_whoever_made_it(lab, slurm, make):
    admin = namespace(lab, "people")
    train_job = make(admin, *example("trainjob"))
    controllers.serve(lab.api, "jobset.x-k8s.io/v1alpha2", "JobSet")
    trainer = User(Api(lab.plan.kubeconfig), "people")
    trainer.api.http.headers.update({"Impersonate-User": TRAINER, "Impersonate-Group": "system:masters"})
    controllers.job_of_set(trainer, controllers.job_set_of_train_job(trainer, train_job), "node")
    pods = pods_of_job(admin, "finetune-node-0", 2)
    assert jobs_of(admin, pods) == [pods]
    assert slurm.job(admin.job_of(pods[0]))["user_name"] == TENANT_USER


def test_a_pod_groups_settings_count_and_a_pod_tolerates_slurm_bridges_taint(lab, hpc, slurm, make):
    taint = {"key": names.BRIDGE_TAINT, "value": "slurm-bridge-scheduler", "effect": "NoExecute"}
    patch_node(lab, "hpc-0", {"spec": {"taints": [taint]}})
    settings = {f"{names.BRIDGE_PREFIX}job-name": "from-the-group", f"{names.BRIDGE_PREFIX}timelimit": "7"}
    metadata = {"name": "group", "annotations": settings}
    make(hpc, {"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup", "metadata": metadata, "spec": {}})
    hpc.create("pod", GPU, {names.POD_GROUP: "group"}, nodeSelector={RACK: "c"})
    hpc.until_ready("pod")
    patch_node(lab, "hpc-0", {"spec": {"taints": None}})
    job = slurm.job(hpc.job_of("pod"))
    assert (job["name"], job["time_limit"]["number"]) == ("from-the-group", 7)


@pytest.mark.parametrize("advice", REMEDIES)
def test_a_rolling_update_of_a_gang_names_the_strategy_and_goes_through_as_advised(hpc, advice):
    labels = {"app": "web", names.GANG: "web", names.GANG_SIZE: "2"}
    slow_to_stop = {"lab.gresgate.io/stop-seconds": "2"}  # like real pods, they outlast their ReplicaSet's last change
    template = {"metadata": {"labels": labels, "annotations": slow_to_stop}, "spec": {"containers": [container(GPU)]}}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": template}
    create(hpc, {"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec}, name="web")
    old = wait_for(lambda: len(pods := ready_pods_of(hpc, "web")) == 2 and pods, "both pods")
    path = hpc.path("apps/v1", "deployments", "web")
    hpc.api.patch(path, {"spec": {"template": {"metadata": {"annotations": {"version": "2"}}}}})
    (new,) = wait_for(lambda: pods_of(hpc, "web").keys() - old, "a new pod")
    hpc.until_waiting(new, Reason.GANG_INCOMPLETE, "Deployment web makes only 1 at once: its strategy RollingUpdate")
    assert advice in hpc.condition(new)["message"]
    for change in REMEDIES[advice]:
        hpc.api.patch(path, {"spec": change})
    wait_for(lambda: len(ready_pods_of(hpc, "web").keys() - old) == 2, "both new pods")


def test_the_last_wave_of_an_indexed_job_starts_though_the_jobs_status_lags(hpc):
    template = {"spec": {"containers": [container(GPU)], "restartPolicy": "Never"}}
    spec = {"completionMode": "Indexed", "completions": 3, "parallelism": 2, "template": template}
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"annotations": AS_GANG}}
    job = create(hpc, manifest | {"spec": spec | {"managedBy": "example.com/replay"}}, name="waves")
    for name in ("first", "second"):
        controllers.create_pod(hpc, job, name, marked(template, annotations=BRIEF))
    wait_for(lambda: [pod["status"]["phase"] for pod in hpc.pods()] == ["Succeeded"] * 2, "the first wave")
    controllers.create_pod(hpc, job, "last", template)
    hpc.until_ready("last")
    assert Reason.GANG_INCOMPLETE not in hpc.events("last")

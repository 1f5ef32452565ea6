"""Which pods form a gang, how many they are, and which nodes of their job are still free."""

import msgspec
import pytest

from gresgate.cluster.owners import Owners
from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import Demand
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import JobMembership, Pod, PodRef
from gresgate.core.objects.records import OwnerReference
from gresgate.core.pools.workloads import workload_of
from gresgate.core.slurm.gangs import Counting, Gang, gang_of
from gresgate.core.slurm.job_settings import read_settings
from gresgate.core.slurm.jobs import Gone, Job, Tag, Unknown
from gresgate.core.slurm.unused_nodes import unused_nodes
from gresgate.core.workloads.declared import DeclaredKind
from gresgate.core.workloads.lineage import Lineage
from gresgate.kube.errors import NotServed
from gresgate.lab.user import container
from tests.support.records import manifest

WITH_GPU, WITHOUT = ({"spec": {"containers": [container(limits)]}} for limits in ({"gpu": 1}, {"cpu": 1}))
AS_GANG, IN_LWS = {names.GANG: "true"}, {names.LWS_GROUP: "key", names.LWS_SIZE: "4"}
IN_TEAM = {names.GANG: "team", names.GANG_SIZE: "3"}
LEADER, LAUNCHER = {names.LWS_WORKER: "0"}, {names.KUBEFLOW_ROLE: "launcher"}
DECLARED = {"sweeps.example.com": DeclaredKind(kind="Sweep", replicas="spec.trials.count", template="spec.pod")}


def owner(kind, succeeded=0, annotations=AS_GANG, **spec):
    metadata = {"name": "it", "uid": "uid", "annotations": annotations}
    return {
        "apiVersion": "example.com/v1",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
        "status": {"succeeded": succeeded},
    }


def indexed(**spec):
    return owner("Job", completionMode="Indexed", **spec)


def pod_with(marks, gpus=1):
    return Pod(PodRef("team", "pod", "uid"), demand=Demand(gpus=gpus), notes=marks, labels=tuple(marks.items()))


def gang(marks, *owners, all_pods=False, **groups):
    return gang_of(pod_with(marks), read_settings(marks), Lineage((), owners, **groups), Counting(all_pods), DECLARED)


def replicated(name, pods, template=WITH_GPU, **fields):
    return {"name": name, "template": {"spec": {"parallelism": pods, "template": template}}, **fields}


def of(replicated_job, index="0"):
    return AS_GANG | {"jobset.sigs.k8s.io/replicatedjob-name": replicated_job, names.COMPLETION_INDEX: index}


JOBSET = owner("JobSet", replicatedJobs=[replicated("workers", 3, replicas=2), replicated("driver", 1, WITHOUT)])
AFTER_A = [{"name": "a", "status": "Ready"}]
STAGES = [replicated("a", 1), replicated("b", 2, dependsOn=AFTER_A), replicated("c", 4, dependsOn=AFTER_A)]
STAGED = owner("JobSet", replicatedJobs=STAGES)
IN_ORDER = owner("JobSet", replicatedJobs=STAGES, startupPolicy={"startupPolicyOrder": "InOrder"})
EXCLUSIVE = owner("JobSet", annotations=AS_GANG | {names.JOB_SET_EXCLUSIVE: "rack"}, replicatedJobs=STAGES)
ROLES = {"Master": {"template": WITHOUT}, "Worker": {"replicas": 2, "template": WITH_GPU}}
PYTORCH = owner("PyTorchJob", pytorchReplicaSpecs=ROLES)
OPTED_OUT = {"Master": {"template": WITH_GPU | {"metadata": {"annotations": {names.GANG: "false"}}}}}
MPI_ROLES = {"Launcher": {"template": WITH_GPU}, "Worker": ROLES["Worker"]}
MPI = owner("MPIJob", mpiReplicaSpecs=MPI_ROLES)
LATE_LAUNCHER = owner("MPIJob", mpiReplicaSpecs=MPI_ROLES, launcherCreationPolicy="WaitForWorkersReady")
GROUPS = [
    {"groupName": "single", "replicas": 1, "minReplicas": 2, "template": WITH_GPU},
    {"groupName": "multi", "replicas": 3, "maxReplicas": 2, "numOfHosts": 4, "template": WITH_GPU},
    {"groupName": "off", "replicas": 5, "suspend": True, "template": WITH_GPU},
]
RAY = owner("RayCluster", headGroupSpec={"template": WITHOUT}, workerGroupSpecs=GROUPS)
TEMPLATES = {"leaderTemplate": WITHOUT, "workerTemplate": WITH_GPU}
LWS = owner("LeaderWorkerSet", annotations={}, leaderWorkerTemplate=TEMPLATES)
LEADER_READY = owner("LeaderWorkerSet", annotations={}, leaderWorkerTemplate=TEMPLATES, startupPolicy="LeaderReady")


@pytest.mark.parametrize(
    ("marks", "owners", "key", "with_gpus", "in_all"),
    [
        (IN_TEAM, [], "label/team", 3, 3),
        (AS_GANG, [indexed(parallelism=4, completions=2)], "job/uid", 2, 2),
        (AS_GANG, [indexed(parallelism=2, completions=3, succeeded=2)], "job/uid", 1, 1),
        (AS_GANG, [JOBSET, indexed(parallelism=3)], "jobset/uid", 6, 7),
        (AS_GANG, [owner("TrainJob"), JOBSET, indexed(parallelism=3)], "jobset/uid", 6, 7),
        (of("a"), [STAGED, indexed()], "jobset/uid", 1, 1),
        (of("c"), [STAGED, indexed()], "jobset/uid/b", 6, 6),
        (of("c"), [IN_ORDER, indexed()], "jobset/uid/c", 4, 4),
        (of("c"), [EXCLUSIVE, indexed(parallelism=4)], "jobset/uid/it/leader", 1, 1),
        (of("c", "2"), [EXCLUSIVE, indexed(parallelism=4)], "jobset/uid/it/followers", 3, 3),
        (AS_GANG, [PYTORCH], "pytorchjob/uid", 2, 3),
        (AS_GANG, [owner("PyTorchJob", pytorchReplicaSpecs=ROLES | OPTED_OUT)], "pytorchjob/uid", 2, 2),
        (AS_GANG, [MPI], "mpijob/uid", 3, 3),
        (AS_GANG, [LATE_LAUNCHER], "mpijob/uid", 2, 2),
        (AS_GANG | LAUNCHER, [LATE_LAUNCHER, owner("Job")], "mpijob/uid/launcher", 1, 1),
        (AS_GANG, [RAY], "raycluster/uid", 10, 11),
        (AS_GANG, [owner("RayJob"), RAY], "rayjob/uid", 10, 11),
        (AS_GANG, [owner("RayJob"), owner("Job")], "rayjob/uid/submitter", 1, 1),
        (AS_GANG, [owner("Sweep", trials={"count": 5}, pod=WITH_GPU)], "sweep/uid", 5, 5),
        (IN_LWS, [LWS], "leaderworkerset/key", 3, 4),
        (IN_LWS | LEADER, [LEADER_READY], "leaderworkerset/key/leader", 1, 1),
        (IN_LWS, [LEADER_READY], "leaderworkerset/key/followers", 3, 3),
        (IN_LWS | {names.LWS_EXCLUSIVE: "rack"}, [LWS], "leaderworkerset/key/followers", 3, 3),
        (IN_LWS | {names.LWS_EXCLUSIVE: names.HOSTNAME}, [LWS], "leaderworkerset/key/followers", 1, 1),
    ],
)
def test_a_gang_is_the_pods_that_exist_at_once_and_get_a_job(marks, owners, key, with_gpus, in_all):
    assert gang(marks, *owners)[:3] == (key, with_gpus, False)
    assert gang(marks, *owners, all_pods=True)[:3] == (key, in_all, False)


def test_a_pod_group_gives_a_minimum_and_a_pod_can_opt_out():
    member, group = {names.POD_GROUP: "group"}, {"spec": {"minMember": 2}}
    assert gang(member, pod_group=group) == Gang("podgroup/group", 2, elastic=True)
    assert gang(member | {names.GANG: "false"}, pod_group=group) is None
    assert gang({}, indexed(parallelism=2)) is None


class GangApi:
    """An API server that serves one version of Kubernetes' gang API."""

    def __init__(self, version, **objects):
        self._prefix, self._objects = f"/apis/scheduling.k8s.io/{version}/namespaces/team/", objects

    async def find(self, path, _kind):
        if not path.startswith(self._prefix):
            raise NotServed(path)
        return self._objects.get(path.removeprefix(self._prefix).replace("/", "_"))


def native(name, spec):
    return {"metadata": {"annotations": {f"{names.BRIDGE_PREFIX}{name}": "set"}}, "spec": spec}


POLICY = {"schedulingPolicy": {"gang": {"minCount": 3}}}
JOINS = {"schedulingGroup": {"podGroupName": "group"}}


@pytest.mark.parametrize(
    ("version", "joins", "group", "key"),
    [
        ("v1beta1", JOINS, POLICY | {"workloadRef": {"workloadName": "all"}}, "schedulinggroup/group"),
        (
            "v1alpha2",
            JOINS,
            POLICY | {"podGroupTemplateRef": {"workload": {"workloadName": "all"}}},
            "schedulinggroup/group",
        ),
        (
            "v1alpha1",
            {"workloadRef": {"name": "all", "podGroup": "a", "podGroupReplicaKey": "1"}},
            {},
            "workload/all/a/1",
        ),
    ],
)
async def test_kubernetes_own_gang_api_gives_the_size_and_the_settings(version, joins, group, key):
    workload = native("account", {"podGroups": [{"name": "a", "policy": POLICY["schedulingPolicy"]}]})
    api = GangApi(version, podgroups_group=native("qos", group), workloads_all=workload)
    given = msgspec.convert(manifest({"cpu": 1}, metadata={"annotations": {names.NEEDS_JOB: ""}}, **joins), PodManifest)
    lineage = await Owners(api).of(pod := Pod.of(given))
    settings = read_settings(*lineage.annotations, pod.notes)
    assert Counting().counts(given)
    assert gang_of(pod, settings, lineage, Counting(), {}) == Gang(key, 3, elastic=True)
    assert (settings.account, settings.qos) == ("set", "set" if group else "")


def test_a_basic_pod_group_and_a_pod_that_kueue_has_placed_are_no_gang():
    assert gang({names.SCHEDULING_GROUP: "group"}, pod_group={"spec": {"schedulingPolicy": {"basic": {}}}}) is None
    assert gang(AS_GANG | {names.KUEUE_TOPOLOGY[0]: "rack"}, indexed(parallelism=2)) is None


@pytest.mark.parametrize(
    ("marks", "owners", "saying"),
    [
        ({names.GANG: "team"}, [], "has no size"),
        ({names.POD_GROUP: "group"}, [], "PodGroup 'group' does not exist"),
        ({names.SCHEDULING_GROUP: "group"}, [], "PodGroup 'group' does not exist"),
        (AS_GANG, [owner("Deployment")], "needs an Indexed Job"),
        (AS_GANG, [owner("Job")], "completionMode: Indexed"),
        (AS_GANG, [owner("JobSet")], "cannot be read from its owner"),
        (AS_GANG, [owner("Sweep", trials={"count": "many"}, pod=WITH_GPU)], "cannot be read from its owner"),
        (IN_LWS | {names.LWS_SIZE: "four"}, [], "'four' is not a size"),
    ],
)
def test_a_gang_of_unknown_size_is_refused_with_the_cause(marks, owners, saying):
    with pytest.raises(Invalid, match=saying):
        gang(marks, *owners)


@pytest.mark.parametrize(
    ("owners", "why"),
    [
        ([], ""),
        ([owner("Job", parallelism=3)], ""),
        ([owner("Job", parallelism=2)], "Job it makes only 2 at once: raise its parallelism"),
        ([owner("StatefulSet", replicas=3)], "StatefulSet it makes only 1 at once: set podManagementPolicy: Parallel"),
        ([LATE_LAUNCHER], "MPIJob it makes only 2 at once: set launcherCreationPolicy: AtStartup"),
    ],
)
def test_a_gang_by_label_says_why_its_workload_cannot_complete_it(owners, why):
    assert gang(IN_TEAM, *owners).why_too_few == why


def test_each_jobs_last_wave_is_as_large_as_what_it_has_left():
    def done(job, **fields):
        return Pod(PodRef("team", "pod", "uid"), finished=True, controller=OwnerReference("", "Job", job), **fields)

    waves = replicated("a", 2, replicas=2)
    waves["template"]["spec"]["completions"] = 3
    whole = gang(of("a"), owner("JobSet", replicatedJobs=[waves]), indexed())
    first_wave = [done("it-a-0"), done("it-a-0"), done("it-a-1"), done("it-a-1", exit_code=1)]
    assert [whole.size_after(first_wave[:count]) for count in range(5)] == [4, 4, 3, 3, 3]


@pytest.mark.parametrize(
    ("marks", "waiting", "holding", "submitted"),
    [
        (AS_GANG, 4, [], 3),
        (AS_GANG, 2, [], 0),
        (AS_GANG, 1, [None, None], 1),
        (AS_GANG, 1, [None, None, 5.0], 0),
        (IN_TEAM, 1, [None, None], 0),
    ],
    ids=["whole", "incomplete", "the rest", "a node is about to be free", "others may come"],
)
def test_the_rest_of_a_workloads_gang_does_not_wait_for_pods_that_already_run(marks, waiting, holding, submitted):
    members = [member(index, kill_time=kill_time) for index, kill_time in enumerate(holding)]
    assert gang(marks, indexed(parallelism=3)).next_job(waiting, members, 3) == submitted


def pool_of(marks, *owners, gpus=1, gets_pool=True):
    links = [OwnerReference("", each["kind"], "it", "uid") for each in owners]
    return workload_of(pod_with(marks, gpus), Lineage(links, owners), "test", DECLARED, lambda _: gets_pool)


IN_MULTI = {names.RAY_GROUP: "multi", "ray.io/worker-group-replica-index": "0"}


@pytest.mark.parametrize(
    ("marks", "owners", "width"),
    [
        ({}, [], 1),
        ({}, [JOBSET, owner("Job", parallelism=3)], 3),
        ({}, [owner("Deployment", replicas=5), owner("ReplicaSet", replicas=1)], 5),
        ({}, [owner("StatefulSet", replicas=0)], 1),
        ({}, [PYTORCH], 2),
        (LAUNCHER, [LATE_LAUNCHER, owner("Job")], 3),
        (IN_MULTI | {names.RAY_GROUP: "single"}, [RAY], 2),
        (IN_MULTI, [RAY], 4),
        (IN_LWS, [LWS], 3),
        (IN_TEAM, [], 3),
    ],
)
def test_a_pool_is_sized_for_the_pods_with_devices_that_run_side_by_side(marks, owners, width):
    assert pool_of(marks, *owners).width == width


def test_each_replica_of_a_ray_group_that_spans_hosts_has_its_own_pool():
    second, single = {"ray.io/worker-group-replica-index": "1"}, {names.RAY_GROUP: "single"}
    pools = [pool_of(IN_MULTI | marks, RAY).pool for marks in ({}, second, single, single | second)]
    assert (len(set(pools)), pools[2]) == (3, pools[3])


def test_a_leader_without_devices_stands_for_its_workers_only_if_they_would_get_a_pool():
    assert pool_of(IN_LWS | LEADER, LWS, gpus=0).largest.demand.gpus == 1
    assert pool_of(IN_LWS | LEADER, LWS, gpus=0, gets_pool=False)[2:4] == (0, None)


def member(index, **fields):
    membership = JobMembership("first", "alice", "label/team", seat=index, seats=3)
    return Pod(PodRef("team", f"pod-{index}", f"uid-{index}"), job=7, ticket=membership, **fields)


def job(state="RUNNING", installation="ours"):
    return Job(7, (state,), tag=Tag(installation, PodRef("team", "first", "first")))


@pytest.mark.parametrize(
    ("members", "view", "free"),
    [
        ([member(1)], job(), [0, 2]),
        ([member(0), member(1, kill_time=1)], job(), [2]),
        ([member(0), member(1, finished=True)], job(), [1, 2]),
        ([member(0)], Unknown("Slurm is down"), [1, 2]),
        ([member(0, kill_time=1)], job(), []),
        ([member(0)], job("CANCELLED"), []),
        ([member(0)], job(installation="theirs"), []),
        ([member(0)], Gone(), []),
    ],
)
def test_a_node_of_a_live_job_is_free_once_its_pod_has_finished_or_gone(members, view, free):
    found = unused_nodes(members, {7: view}.get, "ours")
    assert [(job_id, membership.seat) for job_id, membership in found] == [(7, index) for index in free]

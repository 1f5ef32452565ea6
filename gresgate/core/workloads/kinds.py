"""One adapter for each kind of workload. It says which pods its controller makes together with a given one.

An adapter takes the pod and its owners, from the one of its kind downwards.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Followers, Pod
from gresgate.core.workloads.declared import DeclaredKind, DeclaredKinds, declared_for
from gresgate.core.workloads.lineage import Object, annotations_of, labels_of
from gresgate.core.workloads.marks import is_leader
from gresgate.core.workloads.members import ALONE, Batch, Members, Role

_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
_LWS_SUBGROUP = "leaderworkerset.sigs.k8s.io/subgroup-index"
_RAY_REPLICA = "ray.io/worker-group-replica-index"
_NOT_A_GANG = (
    "needs an Indexed Job, a JobSet, a Kubeflow job, a RayCluster or one of the chart's workloadKinds as the owner; "
    f"for other pods use the labels {names.GANG}: NAME and {names.GANG_SIZE}"
)


class Found(NamedTuple):
    key: str  # of the workload, within its namespace
    title: str
    members: Members
    owners: Sequence[Object] = ()  # the workload and those above it, whose annotations hold for all its pods


def members_of(pod: Pod, owners: Sequence[Object], declared: DeclaredKinds) -> Found:
    """Asks the adapter of the outermost owner that has one. A LeaderWorkerSet's pods are known by their label."""
    if group := pod.notes.get(names.LWS_GROUP):
        return Found(f"leaderworkerset/{group}", "Its LeaderWorkerSet", _leader_worker_set(pod, owners), owners[:1])
    for depth, owner in enumerate(owners):
        kind = declared_for(owner, declared)
        if adapter := _by_declaration(kind) if kind else _ADAPTERS.get(owner["kind"]):
            key, title = f"{owner['kind'].lower()}/{owner['metadata']['uid']}", owner["metadata"]["name"]
            return Found(key, f"{owner['kind']} {title}", adapter(pod, owners[depth:]), owners[: depth + 1])
    return Found("", "", Members((), ALONE, no_gang=_NOT_A_GANG))


def _job(_pod: Pod, owners: Sequence[Object]) -> Members:
    job = owners[0]
    name, spec = job["metadata"]["name"], job["spec"]
    batch = _batch(name, spec)
    now = Role(batch.at_once({name: job.get("status", {}).get("succeeded", 0)}), batch=batch)
    no_gang = "" if spec.get("completionMode") == "Indexed" else f"needs `completionMode: Indexed` on Job {name}"
    return Members([now], [Role(batch.at_once({}))], no_gang=no_gang, advice="raise its parallelism")


def _batch(name: str, spec: Object, replicas: int | None = None) -> Batch:
    return Batch(name, spec.get("parallelism", 1), spec.get("completions"), replicas)


def _deployment(_pod: Pod, owners: Sequence[Object]) -> Members:
    wanted, so_far = (owner["spec"].get("replicas", 1) for owner in (owners[0], owners[-1]))
    # Recreate alone would stall: the Deployment's controller waits for all pods to go, and one is new already.
    remedies = "set maxSurge: 100%, or set Recreate and restart the rollout"
    in_steps = f"its strategy RollingUpdate waits for them before it makes more, so {remedies}"
    advice = in_steps if so_far < wanted else "raise its replicas"
    return Members([Role(so_far)], [Role(wanted)], no_gang=_NOT_A_GANG, advice=advice)


def _stateful_set(_pod: Pod, owners: Sequence[Object]) -> Members:
    spec = owners[0]["spec"]
    everyone = [Role(spec.get("replicas", 1))]
    if spec.get("podManagementPolicy") == "Parallel":
        return Members(everyone, everyone, no_gang=_NOT_A_GANG, advice="raise its replicas")
    return Members(ALONE, everyone, no_gang=_NOT_A_GANG, advice="set podManagementPolicy: Parallel")


def _job_set(pod: Pod, owners: Sequence[Object]) -> Members:
    """Each Job has a pool. The Jobs that wait for the same things are one gang, unless each has a domain to itself."""
    job_set, job = owners[0], owners[-1]
    replicated, pool = job_set["spec"]["replicatedJobs"], _job(pod, [job]).pool
    labels = labels_of(job) | dict(pod.labels)
    own = next((each for each in replicated if each.get("name") == labels.get(_REPLICATED_JOB)), replicated[0])
    if domain := _exclusive_domain(job_set, own):
        whole = Members(pool, pool, job["metadata"]["name"])
        return _leader_first(whole, is_leader(labels), Role(pool[0].pods - 1), domain)
    stage = [each for each in replicated if _awaited(job_set, each) == _awaited(job_set, own)]
    roles = [_replicated_job(job_set, each) for each in stage if not _exclusive_domain(job_set, each)]
    name = stage[0]["name"] if _awaited(job_set, own) else ""
    return Members(roles, pool, name, advice="see its dependsOn and its startupPolicy")


def _replicated_job(job_set: Object, replicated: Object) -> Role:
    job, name = replicated["template"], f"{job_set['metadata']['name']}-{replicated.get('name')}"
    batch = _batch(name, job["spec"], replicated.get("replicas", 1))
    return Role(batch.at_once({}), job["spec"]["template"], annotations_of(job), batch)


def _awaited(job_set: Object, replicated: Object) -> set[tuple[str, str]]:
    """Returns the replicated Jobs, each with a status, that JobSet waits for before it creates this one."""
    spec = job_set["spec"]
    if spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder":
        return {(each["name"], "Ready") for each in spec["replicatedJobs"][: spec["replicatedJobs"].index(replicated)]}
    return {(each["name"], each["status"]) for each in replicated.get("dependsOn", ())}


def _exclusive_domain(job_set: Object, replicated: Object) -> str:
    annotations = annotations_of(job_set) | annotations_of(replicated["template"])
    return "" if _BY_NODE_SELECTOR in annotations else annotations.get(names.JOB_SET_EXCLUSIVE, "")


def _leader_worker_set(pod: Pod, owners: Sequence[Object]) -> Members:
    """Each group is a gang and has a pool. Where the workers wait for their leader, they are a gang without it."""
    size, labels = pod.notes.get(names.LWS_SIZE, ""), dict(pod.labels)
    if not size.isdecimal():
        raise Invalid(f"annotation {names.LWS_SIZE}: {size!r} is not a size")
    spec: Object = next((owner["spec"] for owner in owners if owner["kind"] == "LeaderWorkerSet"), {})
    templates = spec.get("leaderWorkerTemplate", {})
    workers = Role(int(size) - 1, templates.get("workerTemplate"))
    group, name = [Role(1, templates.get("leaderTemplate", workers.template)), workers], pod.notes[names.LWS_GROUP]
    leads, domain = is_leader(labels), pod.notes.get(names.LWS_EXCLUSIVE, "")
    # The workers' StatefulSet belongs to the leader pod, so a new leader means a new start of the whole group.
    leader_made = (owner["metadata"]["creationTimestamp"] for owner in owners if owner["kind"] == "Pod")
    since = pod.created if leads else max((datetime.fromisoformat(at).timestamp() for at in leader_made), default=0)
    members = Members(group, group, pool_name=(name,), since=since, advice="raise its size")
    if pod.notes.get(names.LWS_SUBGROUP_EXCLUSIVE) in names.POOL_LABELS.values() and _LWS_SUBGROUP in labels:
        subgroup = Role(templates.get("subGroupPolicy", {}).get("subGroupSize", 1), workers.template)
        members = members._replace(pool=[subgroup], pool_name=(name, labels[_LWS_SUBGROUP]))
    is_staged = domain or spec.get("startupPolicy") == "LeaderReady"
    return _leader_first(members, leads, workers, domain) if is_staged else members


def _leader_first(whole: Members, leads: bool, followers: Role, domain: str) -> Members:
    """Splits a group whose followers are made only when its leader has started.

    A job has one pod a node, so followers that must share their leader's node get one each.
    """
    advice, shares_a_node = "the others come only when their leader has started", domain == names.HOSTNAME
    name = f"{whole.gang_name}/{'leader' if leads else 'followers'}".removeprefix("/")
    if not leads:
        return whole._replace(gang=ALONE if shares_a_node else [followers], gang_name=name, advice=advice)
    following = Followers(domain, followers.pods) if domain and not shares_a_node else None
    return whole._replace(gang=ALONE, gang_name=name, followers=following, advice=advice)


def _mpi_job(pod: Pod, owners: Sequence[Object]) -> Members:
    spec, everyone = owners[0]["spec"], _by_declaration(_MPI_JOB)(pod, owners)
    if spec.get("launcherCreationPolicy") != "WaitForWorkersReady":
        return everyone
    if (names.KUBEFLOW_ROLE, "launcher") in pod.labels:
        return everyone._replace(gang=ALONE, gang_name="launcher")
    workers = [role for name, role in zip(spec["mpiReplicaSpecs"], everyone.gang, strict=True) if name != "Launcher"]
    return everyone._replace(gang=workers, advice="set launcherCreationPolicy: AtStartup")


def _ray_cluster(pod: Pod, owners: Sequence[Object]) -> Members:
    """Each group has a pool. A replica has its own if it spans hosts, or if the autoscaler comes and goes with it."""
    name, spec, labels = owners[0]["metadata"]["name"], owners[0]["spec"], dict(pod.labels)
    groups = {group["groupName"]: group for group in spec.get("workerGroupSpecs") or ()}
    everyone = [Role(1, spec["headGroupSpec"]["template"]), *map(_ray_workers, groups.values())]
    members = Members(everyone, ALONE, pool_name=(name,), advice="raise its replicas")
    if (own := groups.get(labels.get(names.RAY_GROUP))) is None:
        return members
    hosts = own.get("numOfHosts", 1)
    if _RAY_REPLICA in labels and (hosts > 1 or spec.get("enableInTreeAutoscaling")):
        return members._replace(pool=[Role(hosts)], pool_name=(name, own["groupName"], labels[_RAY_REPLICA]))
    return members._replace(pool=[_ray_workers(own)], pool_name=(name, own["groupName"]))


def _ray_workers(group: Object) -> Role:
    replicas = max(group.get("replicas", 0), group.get("minReplicas", 0))
    replicas = 0 if group.get("suspend") else min(replicas, group.get("maxReplicas", replicas))
    return Role(replicas * group.get("numOfHosts", 1), group["template"])


def _ray_job(pod: Pod, owners: Sequence[Object]) -> Members:
    """The pod that submits the work is made only when the cluster is ready."""
    is_in_cluster = owners[-1]["kind"] == "RayCluster"
    return _ray_cluster(pod, owners[-1:]) if is_in_cluster else Members(ALONE, ALONE, "submitter")


def _by_declaration(kind: DeclaredKind) -> Callable[[Pod, Sequence[Object]], Members]:
    def adapter(_pod: Pod, owners: Sequence[Object]) -> Members:
        roles = kind.roles_of(owners[0])
        return Members(roles, roles, pool_name=(owners[0]["metadata"]["name"],), advice="raise its replicas")

    return adapter


_MPI_JOB = DeclaredKind(kind="MPIJob", roles="spec.mpiReplicaSpecs")
# A CronJob, a TrainJob and a RayService need none: their pods have one of these among their owners.
_ADAPTERS: dict[str, Callable[[Pod, Sequence[Object]], Members]] = {
    "Deployment": _deployment,
    "Job": _job,
    "JobSet": _job_set,
    "MPIJob": _mpi_job,
    "PyTorchJob": _by_declaration(DeclaredKind(kind="PyTorchJob", roles="spec.pytorchReplicaSpecs")),
    "RayCluster": _ray_cluster,
    "RayJob": _ray_job,
    "ReplicaSet": _deployment,
    "StatefulSet": _stateful_set,
}

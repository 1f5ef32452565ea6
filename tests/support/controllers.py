"""Replays what workload controllers do, in their order of creation and with their admission rules.

JobSet, LeaderWorkerSet and Kueue are replayed as the real ones were seen to act. The rest follow their source.
"""

from copy import deepcopy
from pathlib import Path

import yaml

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.processes import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
KUEUE_GATE = {"name": "kueue.x-k8s.io/admission"}
_JOB_KEY = "jobset.sigs.k8s.io/job-key"


def example(name):
    return list(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))


def serve(api, api_version, kind):
    """Installs a CRD that takes any fields."""
    (group, version), plural = api_version.split("/"), paths.plural(kind)
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    definition = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": versions,
    }
    if not api.find(paths.named(CRDS, f"{plural}.{group}")):
        api.create(CRDS, {"metadata": {"name": f"{plural}.{group}"}, "spec": definition})
    wait_for(lambda: api.answers(paths.namespaced(api_version, "default", plural)), f"{kind} to be served")


def create(user, manifest, owner=None, name=None):
    """Creates an object of any kind in the user's namespace, and returns it as stored."""
    api_version, metadata = manifest["apiVersion"], manifest.get("metadata", {}) | {"namespace": user.namespace}
    if "." in api_version and not user.api.answers(user.path(api_version, paths.plural(manifest["kind"]))):
        serve(user.api, api_version, manifest["kind"])
    metadata |= {"ownerReferences": [reference_to(owner)]} if owner else {}
    metadata |= {"name": name} if name else {}
    return user.api.create(user.path(api_version, paths.plural(manifest["kind"])), manifest | {"metadata": metadata})


def delete(user, stored):
    path = user.path(stored["apiVersion"], paths.plural(stored["kind"]), stored["metadata"]["name"])
    user.api.delete(path, propagationPolicy="Background")
    wait_for(lambda: not user.api.find(path), f"{path} to go")


def reference_to(owner):
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], **identity, "controller": True}


def marked(template, labels=(), annotations=(), **spec):
    template, metadata = deepcopy(template), template.get("metadata", {})
    template["metadata"] = {
        "labels": metadata.get("labels", {}) | dict(labels),
        "annotations": metadata.get("annotations", {}) | dict(annotations),
    }
    template["spec"] |= spec
    return template


def create_pod(user, owner, name, template):
    return create(user, {"apiVersion": "v1", "kind": "Pod", **template}, owner, name)


def exclusively(topology_key, label, group):
    """The affinity by which JobSet and LeaderWorkerSet keep a group together, and other groups out."""

    def required(*expressions):
        term = {"labelSelector": {"matchExpressions": expressions}, "topologyKey": topology_key}
        return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}

    others = {"key": label, "operator": "Exists"}, {"key": label, "operator": "NotIn", "values": [group]}
    together = required({"key": label, "operator": "In", "values": [group]})
    return {"podAffinity": together, "podAntiAffinity": required(*others)}


def selector_after(user, leader, topology_key):
    node = user.until(leader, "be bound", lambda: user.node_of(leader))
    return {topology_key: user.api.get(paths.named(paths.NODES, node))["metadata"]["labels"][topology_key]}


def job_of_set(user, job_set, replicated_name, index=0, **more):
    """Creates one Job of a JobSet. Kubernetes' own controller makes its pods."""
    replicated = next(each for each in job_set["spec"]["replicatedJobs"] if each["name"] == replicated_name)
    name, spec = f"{job_set['metadata']['name']}-{replicated_name}-{index}", replicated["template"]["spec"]
    labels = {"jobset.sigs.k8s.io/replicatedjob-name": replicated_name, _JOB_KEY: name}
    exclusive = {k: v for k, v in job_set["metadata"].get("annotations", {}).items() if k == names.JOB_SET_EXCLUSIVE}
    template = marked(spec["template"], labels, exclusive, restartPolicy="Never")
    spec = {"completionMode": "Indexed", "completions": 1, **spec, "template": template, **more}
    return create(user, {"apiVersion": "batch/v1", "kind": "Job", "spec": spec}, job_set, name)


def exclusive_job_of_set(user, job_set, replicated_name, index=0):
    """Creates a Job with exclusive topology, and its pods as JobSet's webhooks leave them. Returns their names."""
    job = job_of_set(user, job_set, replicated_name, index, managedBy="example.com/replay")
    name, template = job["metadata"]["name"], job["spec"]["template"]
    key, pods = template["metadata"]["annotations"][names.JOB_SET_EXCLUSIVE], []
    for number in map(str, range(job["spec"]["parallelism"])):
        if pods:
            spec = {"nodeSelector": template["spec"].get("nodeSelector", {}) | selector_after(user, pods[0], key)}
        else:
            spec = {"affinity": exclusively(key, _JOB_KEY, name)}
        pods.append(f"{name}-{number}")
        stored = create_pod(user, job, pods[-1], marked(template, {names.COMPLETION_INDEX: number}, **spec))
        assert number == "0" or key in stored["spec"]["nodeSelector"], "JobSet refuses a follower without its selector"
    return pods


def group_of_set(user, lws, index=0):
    """Creates one group of a LeaderWorkerSet, and returns the names of its pods. Deleting the leader restarts it."""
    name, templates = f"{lws['metadata']['name']}-{index}", lws["spec"]["leaderWorkerTemplate"]
    key, size = lws["metadata"].get("annotations", {}).get(names.LWS_EXCLUSIVE), templates["size"]
    annotations = {names.LWS_SIZE: str(size)} | ({names.LWS_EXCLUSIVE: key} if key else {})
    together = {"affinity": exclusively(key, names.LWS_GROUP, name)} if key else {}
    workers = templates["workerTemplate"]
    labels = {names.LWS_GROUP: name, names.LWS_WORKER: "0"}
    first = marked(templates.get("leaderTemplate", workers), labels, annotations, **together)
    leader = create_pod(user, lws, name, first)
    if lws["spec"].get("startupPolicy") == "LeaderReady":
        user.until_ready(name)
    selector = workers["spec"].get("nodeSelector", {}) | (selector_after(user, name, key) if key else {})
    labels |= {names.LWS_WORKER: "worker"}
    spec = {
        "replicas": size - 1,
        "ordinals": {"start": 1},
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": marked(workers, labels, annotations, nodeSelector=selector),
    }
    create(user, {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": spec}, leader, name)
    return [name, *(f"{name}-{number}" for number in range(1, size))]


def pods_of_role(user, job, role):
    """Creates the pods of one role of a Kubeflow job, and returns their names."""
    (roles,) = (roles for field, roles in job["spec"].items() if field.endswith("ReplicaSpecs"))
    pods = [f"{job['metadata']['name']}-{role.lower()}-{index}" for index in range(roles[role].get("replicas", 1))]
    owner, template = job, marked(roles[role]["template"], {names.KUBEFLOW_ROLE: role.lower()}, restartPolicy="Never")
    if role == "Launcher":
        spec = {"template": template, "managedBy": "example.com/replay"}
        owner = create(user, {"apiVersion": "batch/v1", "kind": "Job", "spec": spec}, job, pods[0].removesuffix("-0"))
    for index, name in enumerate(pods):
        create_pod(
            user, owner, name, marked(template, {} if role == "Launcher" else {names.KUBEFLOW_INDEX: str(index)})
        )
    return pods


def ray_workers(user, cluster, replicas):
    """Creates these replicas of a RayCluster's first worker group, and returns the names of their pods."""
    group, pods = cluster["spec"]["workerGroupSpecs"][0], []
    for replica in replicas:
        labels = {names.RAY_GROUP: group["groupName"], "ray.io/worker-group-replica-index": str(replica)}
        for host in range(group.get("numOfHosts", 1)):
            pods.append(f"{group['groupName']}-{replica}-{host}")
            create_pod(user, cluster, pods[-1], marked(group["template"], labels))
    return pods


def job_set_of_train_job(user, train_job):
    """Creates the JobSet that Trainer makes from its PyTorch runtime."""
    trainer, annotations = train_job["spec"]["trainer"], {}
    for patch in train_job["spec"].get("runtimePatches", ()):
        annotations |= patch["trainingRuntimeSpec"]["template"]["metadata"].get("annotations", {})
    pod = {
        "spec": {"containers": [{"name": "node", "image": trainer["image"], "resources": trainer["resourcesPerNode"]}]}
    }
    job = {"spec": {"parallelism": trainer["numNodes"], "completions": trainer["numNodes"], "template": pod}}
    job_set = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"annotations": annotations},
        "spec": {"replicatedJobs": [{"name": "node", "template": job}]},
    }
    return create(user, job_set, train_job, train_job["metadata"]["name"])


def admit_by_kueue(user, name, node_selector=()):
    """Makes a gated pod's Workload, and lifts Kueue's gate if its rules let it."""
    pod = user.pod(name)
    pod_sets = [{"name": "main", "count": 1, "template": {"spec": pod["spec"]}}]
    workload = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "spec": {"podSets": pod_sets}}
    stored = create(user, workload, pod, name)["spec"]["podSets"][0]["template"]["spec"]
    assert not any("resourceClaimName" in claim for claim in stored.get("resourceClaims", ())), "Kueue never admits it"
    assert stored["containers"] == pod["spec"]["containers"], "Kueue takes it for another pod's Workload"
    gates = [gate for gate in pod["spec"]["schedulingGates"] if gate != KUEUE_GATE]
    selector = {"nodeSelector": dict(node_selector)} if node_selector else {}
    user.api.patch(user.path("v1", "pods", name), {"spec": {"schedulingGates": gates, **selector}})

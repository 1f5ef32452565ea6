"""Decides which pods must start together, and how many they are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.demand import demand_of
from gresgate.core.objects.manifest import PodSpec
from gresgate.core.objects.pod import Pod
from gresgate.core.slurm.job_settings import JobSettings, read_settings

# By these labels, a pod shows that its owner runs several together.
_MEMBERSHIP = (names.LWS_GROUP, "batch.kubernetes.io/job-completion-index", "training.kubeflow.org/replica-index")

Object = Mapping[str, Any]


class Gang(NamedTuple):
    key: str
    size: int
    elastic: bool = False  # `size` is a minimum, and once it is met further pods need not wait for each other

    def key_for(self, pod: Pod) -> str:
        """Returns its key in the whole cluster. A job has one user, so each person's pods are a gang of their own."""
        return f"{pod.user}@{pod.ref.namespace}/{self.key}" if pod.user else f"{pod.ref.namespace}/{self.key}"


@contextmanager
def reading_sizes() -> Iterator[None]:
    """Turns a malformed owner into Invalid. An owner is somebody else's resource, and may hold anything."""
    try:
        yield
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise Invalid(f"the size of the gang cannot be read from its owner: {error}") from None


def joins_by_label(labels: Mapping[str, str]) -> bool:
    """Says whether a label makes the pod one of a gang.

    Such a gang's size counts every pod with the label, so each gets a node of its job, with or without a GPU.
    """
    return names.GANG in labels or names.POD_GROUP in labels


def is_in_a_group(labels: Mapping[str, str]) -> bool:
    return joins_by_label(labels) or any(key in labels for key in _MEMBERSHIP)


def pods_together(notes: Mapping[str, str], owners: Sequence[Object], pod_group: Object | None) -> tuple[str, int]:
    """Returns, for a pool, the key of a gang that is joined by label, if any, and how many pods run side by side."""
    settings = read_settings(notes)
    if settings.gang not in ("", "true", "false") or names.POD_GROUP in notes:
        gang = gang_of(notes, settings, owners, pod_group, all_pods=True)
        if gang:
            return gang.key, gang.size
    if names.LWS_GROUP in notes:
        return "", _lws_size(notes, (), all_pods=True)
    match [owner["kind"] for owner in owners]:
        case [*_, "Job"]:
            width = _width(owners[-1]["spec"])
        case [*_, "PyTorchJob"]:
            width = _pytorch_size(owners[-1], all_pods=False)
        case [*_, "Deployment", "ReplicaSet"]:
            width = owners[-2]["spec"].get("replicas", 1)  # a ReplicaSet grows step by step in a roll-out
        case [*_, "StatefulSet" | "ReplicaSet"]:
            width = owners[-1]["spec"].get("replicas", 1)
        case _:
            width = 1
    return "", max(1, width)


def gang_of(
    notes: Mapping[str, str], settings: JobSettings, owners: Sequence[Object], pod_group: Object | None, all_pods: bool
) -> Gang | None:
    """Returns the pod's gang, if any. `owners` start at the root. Their sizes count only the pods that get a job."""
    if settings.gang == "false":
        return None
    if settings.gang == "true":
        return _of_workload(owners, all_pods)
    if settings.gang:
        if not settings.gang_size:
            raise Invalid(f"gang {settings.gang!r} has no size; add the label {names.GANG_SIZE}")
        return Gang(f"label/{settings.gang}", settings.gang_size)
    if name := notes.get(names.POD_GROUP):
        if pod_group is None:
            raise Invalid(f"PodGroup {name!r} does not exist; create it, or remove the label {names.POD_GROUP}")
        return Gang(f"podgroup/{name}", max(1, pod_group.get("spec", {}).get("minMember", 1)), elastic=True)
    if group := notes.get(names.LWS_GROUP):
        return Gang(f"leaderworkerset/{group}", _lws_size(notes, owners, all_pods))
    return None


def _of_workload(owners: Sequence[Object], all_pods: bool) -> Gang:
    for owner in owners:
        if size_of := _SIZES.get(owner["kind"]):
            return Gang(f"{owner['kind'].lower()}/{owner['metadata']['uid']}", max(1, size_of(owner, all_pods)))
    raise Invalid(
        f'{names.GANG}: "true" needs an Indexed Job, a JobSet or a PyTorchJob as the owner; '
        f"for other pods use the labels {names.GANG}: NAME and {names.GANG_SIZE}"
    )


def _job_size(job: Object, _all_pods: bool) -> int:
    if job["spec"].get("completionMode") != "Indexed":
        raise Invalid(f"{names.GANG} needs `completionMode: Indexed` on Job {job['metadata']['name']}")
    return _width(job["spec"], done=job.get("status", {}).get("succeeded", 0))


def _jobset_size(jobset: Object, all_pods: bool) -> int:
    specs = [(job.get("replicas", 1), job["template"]["spec"]) for job in jobset["spec"]["replicatedJobs"]]
    return sum(replicas * _width(spec) for replicas, spec in specs if _gets_job(spec["template"], all_pods))


def _pytorch_size(job: Object, all_pods: bool) -> int:
    roles = job["spec"]["pytorchReplicaSpecs"].values()
    return sum(role.get("replicas", 1) for role in roles if _gets_job(role["template"], all_pods))


_SIZES = {"Job": _job_size, "JobSet": _jobset_size, "PyTorchJob": _pytorch_size}


def _lws_size(notes: Mapping[str, str], owners: Sequence[Object], all_pods: bool) -> int:
    size = notes.get(names.LWS_SIZE, "")
    if not size.isdecimal():
        raise Invalid(f"annotation {names.LWS_SIZE}: {size!r} is not a size")
    groups = (owner["spec"]["leaderWorkerTemplate"] for owner in owners if owner["kind"] == "LeaderWorkerSet")
    if (group := next(groups, None)) is None:
        return int(size)
    workers = group["workerTemplate"]
    return _gets_job(group.get("leaderTemplate", workers), all_pods) + (int(size) - 1) * _gets_job(workers, all_pods)


def _width(spec: Object, done: int = 0) -> int:
    parallelism: int = spec.get("parallelism", 1)
    return min(parallelism, int(spec["completions"]) - done) if "completions" in spec else parallelism


def _gets_job(template: Object, all_pods: bool) -> bool:
    return all_pods or demand_of(msgspec.convert(template["spec"], PodSpec)).wants_devices

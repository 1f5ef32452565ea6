"""Records on pods and on pod templates which Slurm user they run as, and keeps others from changing what runs.

A controller copies a template's annotations into its pods, so the record reaches them with no look-up of an owner.
It can be trusted there because every write of a template that bears one passes through `recorded_on_workload`.
"""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import job_notes
from gresgate.core.objects.records import Metadata
from gresgate.core.slurm.gangs import Counting
from gresgate.core.slurm.people import CONTROLLERS, People, Request
from gresgate.core.workloads.lineage import is_template, parts_of
from gresgate.webhook.mutation import Changed, Json, copy_of

_BUILT_IN = ("v1", "apps/v1", "batch/v1")
_HOW_MANY = ("replicas", "parallelism", "suspend")
_PATCH_MANAGER = "gresgate.io/user"


def recorded_on_pod(pod: Json, given: Metadata, sender: str, people: People | None) -> Changed:
    """Records the user of a pod that gets a job. `given` is its metadata as sent, and `pod` is changed in place."""
    request, annotations = _request(sender, given), pod["metadata"]["annotations"]
    if people is None:
        if request.named and not request.is_copy:
            fix = "remove this, for an admin has mapped this whole namespace to one user"
            raise Invalid(f"annotation {names.USER}: a pod cannot choose its Slurm user; {fix}")
        annotations.pop(names.USER, None)
        return Changed(pod)
    annotations[names.USER] = annotations[names.RECORDED_USER] = user = people.user_for(request)
    return Changed(pod, _warnings(request.recorded, user))


def checked_pod_edit(pod: Json, old: Json, sender: str, people: People | None) -> Changed:
    """Checks a change of a pod's containers or of its job's settings."""
    before, after = _annotations(old), _annotations(pod)
    if people and (user := before.get(names.RECORDED_USER)):
        if after.get(names.USER) != before.get(names.USER):
            raise Invalid(f"annotation {names.USER}: the pod runs as {user}, and that cannot change; create a new one")
        people.check_edit(sender, user, "the pod's containers and Slurm settings")
    return Changed(pod)


def recorded_on_workload(given: Json, old: Json, sender: str, people: People | None) -> Changed:
    """Records the sender's user in a workload's pod templates, unless they run what they ran before.

    `old` is empty for a new workload.
    """
    if sender in CONTROLLERS or (people and people.is_controller(sender)):
        return Changed(_handed_down(given, old) if _is_of_a_train_job(given) else given)
    user = before = _recorded_in(old)
    if not old or _what_runs(given) != _what_runs(old):
        user = _user_of_workload(given, sender, people) if people else ""
    elif people and user and _settings_in(given) != _settings_in(old):
        people.check_edit(sender, user, "the workload's Slurm settings")
    workload = copy_of(given)
    for template in _templates(workload):
        _record(template, user)
    _remove_stray_records(workload)
    if workload.get("kind") == "TrainJob" and user:
        _record_in_a_patch(workload["spec"], user)
    return Changed(workload, _warnings(before or _recorded_in(given), user))


def _request(sender: str, metadata: Metadata, owner_names: str = "") -> Request:
    named = (metadata.labels | metadata.annotations).get(names.USER, owner_names).strip()
    return Request(sender, named, metadata.annotations.get(names.RECORDED_USER, ""))


def _user_of_workload(workload: Json, sender: str, people: People) -> str:
    """Returns the user of a workload that the sender makes or rewrites, or "" if none of its pods would get a job."""
    pods = [msgspec.convert(template, PodManifest) for template in _templates(workload)]
    if workload.get("kind") == "TrainJob":
        pods = [PodManifest()]  # its pods are described elsewhere, and may ask for anything
    elif workload.get("kind") == "DaemonSet" or not any(_may_get_a_job(pod, people) for pod in pods):
        return ""
    on_top = _annotations(workload).get(names.USER, "")
    requests = [_request(sender, pod.metadata, on_top) for pod in pods]
    user, *others = sorted({people.user_for(request) for request in [r for r in requests if r.named] or requests})
    if others:
        raise Invalid(f"annotation {names.USER}: the pod templates name {user} and {others[0]}; name one user in all")
    return user


def _may_get_a_job(pod: PodManifest, people: People) -> bool:
    return Counting(people.tenant.all_pods).counts(pod) or bool(pod.spec.dra_requests)


def _record_in_a_patch(spec: Json, user: str) -> None:
    """Records the user of a TrainJob, which has no pod template. A patch annotates the JobSet that it makes."""
    patches = spec.setdefault("runtimePatches", [])
    if (ours := next((patch for patch in patches if patch.get("manager") == _PATCH_MANAGER), None)) is None:
        patches.append(ours := {"manager": _PATCH_MANAGER})
    ours["trainingRuntimeSpec"] = {"template": {"metadata": {"annotations": {names.RECORDED_USER: user}}}}


def _is_of_a_train_job(workload: Json) -> bool:
    controller = msgspec.convert(workload.get("metadata", {}), Metadata).controller
    return controller is not None and controller.kind == "TrainJob"


def _handed_down(given: Json, old: Json) -> Json:
    """Puts a TrainJob's user on its JobSet's pod templates, in place of whoever wrote the runtime."""
    job_set = copy_of(given)
    user = _recorded_in(old) if old else _annotations(job_set).get(names.RECORDED_USER, "")
    for template in _templates(job_set):
        _record(template, user)
    _remove_stray_records(job_set)
    return job_set


def _record(template: Json, user: str) -> None:
    annotations = _annotations(template)
    copied = annotations.pop(names.RECORDED_USER, None)
    if user:
        annotations[names.RECORDED_USER] = user
        if names.USER in annotations:
            annotations[names.USER] = user
        template["metadata"] = (template.get("metadata") or {}) | {"annotations": annotations}
    elif copied and annotations.get(names.USER) == copied:
        del annotations[names.USER]


def _remove_stray_records(workload: Json) -> None:
    """Removes records from all but the pod templates, for some controllers hand a workload's own annotations down."""
    for part in parts_of(workload):
        if not is_template(part):
            _annotations(part).pop(names.RECORDED_USER, None)


def _warnings(before: str, user: str) -> tuple[str, ...]:
    changes_hands = before and user and before != user
    return (f"this runs as Slurm user {user} now, and no longer as {before}",) if changes_hands else ()


def _what_runs(workload: Json) -> object:
    """Returns what decides the code that a workload runs. A custom resource may hold some outside its templates."""
    templates = [_without(template, {names.RECORDED_USER}) for template in _templates(workload)]
    if workload.get("apiVersion") in _BUILT_IN:
        return templates
    return templates, _without(workload.get("spec"), {names.RECORDED_USER, *_HOW_MANY})


def _recorded_in(workload: Json) -> str:
    patches = (workload.get("spec") or {}).get("runtimePatches", ()) if workload.get("kind") == "TrainJob" else ()
    ours = (patch["trainingRuntimeSpec"]["template"] for patch in patches if patch.get("manager") == _PATCH_MANAGER)
    return next((_annotations(part).get(names.RECORDED_USER, "") for part in (*ours, *_templates(workload))), "")


def _settings_in(workload: Json) -> list[dict[str, str]]:
    return [notes for part in parts_of(workload) if (notes := job_notes(_annotations(part)))]


def _templates(workload: Json) -> Iterator[Json]:
    return filter(is_template, parts_of(workload))


def _annotations(part: Json) -> dict[str, str]:
    metadata = part.get("metadata")
    return (metadata.get("annotations") or {}) if isinstance(metadata, dict) else {}


def _without(value: Any, keys: Collection[str]) -> Any:
    """Returns a copy without these keys at any depth, and without the mappings that are then empty."""
    if isinstance(value, list):
        return [_without(item, keys) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: _without(inner, keys) for key, inner in value.items() if key not in keys}
    return {key: inner for key, inner in kept.items() if inner not in ({}, None)}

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
from gresgate.core.slurm.people import CONTROLLERS, People, Request
from gresgate.webhook.mutation import Changed, Json, copy_of
from gresgate.webhook.needs import gets_job

_BUILT_IN = ("v1", "apps/v1", "batch/v1")
_HOW_MANY = ("replicas", "parallelism", "suspend")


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
        return Changed(given)
    user = before = _recorded_in(old)
    if not old or _what_runs(given) != _what_runs(old):
        user = _user_of_workload(given, sender, people) if people else ""
    elif people and user and _settings_in(given) != _settings_in(old):
        people.check_edit(sender, user, "the workload's Slurm settings")
    workload = copy_of(given)
    for template in _templates(workload):
        _record(template, user)
    return Changed(_without_stray_records(workload), _warnings(before or _recorded_in(given), user))


def _request(sender: str, metadata: Metadata, owner_names: str = "") -> Request:
    named = (metadata.labels | metadata.annotations).get(names.USER, owner_names).strip()
    return Request(sender, named, metadata.annotations.get(names.RECORDED_USER, ""))


def _user_of_workload(workload: Json, sender: str, people: People) -> str:
    """Returns the user of a workload that the sender makes or rewrites, or "" if none of its pods would get a job."""
    pods = [msgspec.convert(template, PodManifest) for template in _templates(workload)]
    if workload.get("kind") == "DaemonSet" or not any(gets_job(pod, people.tenant) for pod in pods):
        return ""
    on_top = _annotations(workload).get(names.USER, "")
    requests = [_request(sender, pod.metadata, on_top) for pod in pods]
    user, *others = sorted({people.user_for(request) for request in [r for r in requests if r.named] or requests})
    if others:
        raise Invalid(f"annotation {names.USER}: the pod templates name {user} and {others[0]}; name one user in all")
    return user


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


def _without_stray_records(workload: Json) -> Json:
    """Removes records from all but the pod templates, for some controllers hand a workload's own annotations down."""
    for part in _parts(workload):
        if not _is_template(part):
            _annotations(part).pop(names.RECORDED_USER, None)
    return workload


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
    return next((_annotations(template).get(names.RECORDED_USER, "") for template in _templates(workload)), "")


def _settings_in(workload: Json) -> list[dict[str, str]]:
    return [notes for part in _parts(workload) if (notes := job_notes(_annotations(part)))]


def _templates(workload: Json) -> Iterator[Json]:
    return filter(_is_template, _parts(workload))


def _is_template(part: Json) -> bool:
    return isinstance(part.get("spec"), dict) and isinstance(part["spec"].get("containers"), list)


def _parts(value: Any) -> Iterator[Json]:
    """Yields every mapping in an object of any kind, down to its pod templates, in an order that no client changes."""
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        yield value
        for key in () if _is_template(value) else sorted(value.keys() - {"metadata", "status"}):
            yield from _parts(value[key])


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

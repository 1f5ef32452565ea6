"""Changes a new pod. It works on the raw JSON, so fields that gresgate does not know survive."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gresgate.core import names
from gresgate.core.objects.profiles import usual_spelling
from gresgate.core.objects.quantities import count
from gresgate.core.slurm.jobless import OFF_SLURM
from gresgate.webhook.needs import Needs

Json = dict[str, Any]

_TOLERATIONS = (
    {"key": names.SLURM_TAINT, "operator": "Exists", "effect": "NoSchedule"},
    {"key": names.BRIDGE_TAINT, "operator": "Exists", "effect": "NoExecute"},  # while slurm-bridge runs beside us
)
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_OFF_SLURM = msgspec.to_builtins(OFF_SLURM)


class Changed(NamedTuple):
    manifest: Json
    warnings: tuple[str, ...] = ()


def mutated(original: Json, needs: Needs, resource_claim: str) -> Json:
    pod = copy_of(original)
    metadata, spec = pod.setdefault("metadata", {}), pod.setdefault("spec", {})
    _strip(metadata, spec)
    if needs.gate:
        spec["schedulerName"] = names.WHOLE_GPU_SCHEDULER if needs.whole_gpus_in else names.SCHEDULER
        spec.setdefault("schedulingGates", []).append({"name": names.GATE})
        if node := spec.pop("nodeName", ""):
            _require(spec, "matchFields", {"key": "metadata.name", "operator": "In", "values": [node]})
    if needs.job:
        _allow_slurm_nodes(spec)
        metadata.setdefault("annotations", {})[names.NEEDS_JOB] = "true"
        tolerations = spec.setdefault("tolerations", [])
        tolerations += [each for each in _TOLERATIONS if each not in tolerations]
        _note_claimed(metadata, needs.claimed)
    if needs.pool:
        metadata.setdefault("annotations", {})[names.NEEDS_POOL] = "true"
        # A follower's selector is its controller's doing, and JobSet refuses the pod without it.
        for label in set(names.POOL_LABELS.values()) - needs.follows_by:
            spec.get("nodeSelector", {}).pop(label, None)  # another workload's, from a copied manifest
    if needs.devices_in:
        _add_resource_claim(spec, resource_claim, needs.devices_in)
    for profile in needs.old_spellings:
        rename_resource(spec, names.MIG_PREFIX + profile, names.MIG_PREFIX + usual_spelling(profile))
    return pod


def kept_off_slurm(original: Json, claimed: tuple[str, ...] = ()) -> Json:
    pod = copy_of(original)
    _note_claimed(pod.setdefault("metadata", {}), claimed)
    _require(pod.setdefault("spec", {}), "matchExpressions", _OFF_SLURM)
    return pod


def copy_of(manifest: Json) -> Json:
    return msgspec.json.decode(msgspec.json.encode(manifest), type=Json)  # much faster than deepcopy


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[Json]:
    """Yields the JSON Patch from `old` to `new`, and looks only into parts that differ.

    jsonpatch's diff hunts for moves too, which costs more than all the rest.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        for key in [key for key in old | new if old.get(key, ...) != new.get(key, ...)]:
            inner = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in new:
                yield {"op": "remove", "path": inner}
            elif key not in old:
                yield {"op": "add", "path": inner, "value": new[key]}
            else:
                yield from json_patch(old[key], new[key], inner)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from json_patch(before, after, f"{path}/{position}")
    elif old != new:
        yield {"op": "replace", "path": path, "value": new}


def _strip(metadata: Json, spec: Json) -> None:
    """Removes what an earlier admission left in a copied manifest, and what a tenant forged."""
    for part in (metadata.get("labels", {}), metadata.get("annotations", {})):
        for key in [key for key in part if key.startswith(names.OWN_PREFIX)]:
            del part[key]
    if spec.get("schedulerName") in names.SCHEDULERS:
        spec["schedulerName"] = "default-scheduler"
    drop_named(spec, "schedulingGates", names.GATE)
    drop_named(spec, "resourceClaims", names.CLAIM_REFERENCE)
    for container in containers_of(spec):
        drop_named(container.get("resources", {}), "claims", names.CLAIM_REFERENCE)


def drop_named(parent: Json, key: str, name: str) -> None:
    if key in parent:
        parent[key] = [item for item in parent[key] if item.get("name") != name]


def _note_claimed(metadata: Json, profiles: tuple[str, ...]) -> None:
    if profiles:
        metadata.setdefault("annotations", {})[names.CLAIMED] = ",".join(profiles)


def _require(spec: Json, kind: str, requirement: Json) -> None:
    """Narrows the required node affinity. Its terms are alternatives, and an empty one matches no node."""
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    terms = affinity.setdefault(_REQUIRED, {}).setdefault("nodeSelectorTerms", [])
    if not terms:
        terms.append({kind: [requirement]})
    for term in terms:
        if any(term.values()) and requirement not in term.setdefault(kind, []):
            term[kind].append(requirement)


def _allow_slurm_nodes(spec: Json) -> None:
    """Undoes `kept_off_slurm`, for a manifest that was copied from a pod without a job."""
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    for term in affinity.get(_REQUIRED, {}).get("nodeSelectorTerms", ()):
        if _OFF_SLURM in term.get("matchExpressions", ()):
            term["matchExpressions"].remove(_OFF_SLURM)
            if not any(term.values()):
                affinity.pop(_REQUIRED, None)


def _add_resource_claim(spec: Json, resource_claim: str, containers: tuple[str, ...]) -> None:
    spec.setdefault("resourceClaims", []).append({"name": names.CLAIM_REFERENCE, "resourceClaimName": resource_claim})
    for container in containers_of(spec):
        if container.get("name") in containers:
            reference = {"name": names.CLAIM_REFERENCE, "request": container["name"]}
            container["resources"].setdefault("claims", []).append(reference)


def add_resource(container: Json, resource: str, number: int) -> None:
    for part in ("requests", "limits"):
        asked = container["resources"].setdefault(part, {})
        asked[resource] = str(count(asked.get(resource, 0)) + number)


def rename_resource(spec: Json, old: str, new: str) -> None:
    for container in containers_of(spec):
        for part in ("requests", "limits"):
            if old in (asked := container.get("resources", {}).get(part, {})):
                asked[new] = str(count(asked.pop(old)) + count(asked.get(new, 0)))


def containers_of(spec: Json) -> Iterator[Json]:
    yield from spec.get("initContainers", ())
    yield from spec.get("containers", ())

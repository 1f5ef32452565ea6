"""Finds the pods that a file of manifests would make."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import job_notes
from gresgate.core.workloads.lineage import annotations_of, is_template, labels_of, parts_of
from gresgate.documents import documents_in
from gresgate.kube.client import Json


class Template(NamedTuple):
    title: str
    namespace: str
    pod: Json
    together: int
    workload: Json = {}


class _AsKubectl(yaml.SafeLoader):
    """Reads dates and 4:00:00 as text, as kubectl does. YAML 1.1 would make 14400 of the latter."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_text = tag.endswith(":timestamp") or (tag.endswith((":int", ":float")) and ":" in value)
        return self.DEFAULT_SCALAR_TAG if is_text else tag


def templates_in(raw: bytes, source: str) -> list[Template]:
    try:
        # Through JSON, which makes text of every key and a copy of every alias.
        objects = list(_flattened(json.loads(json.dumps(documents_in(raw, _AsKubectl), default=str))))
        templates = [template for item in objects for template in _templates(item)]
    except KeyError as error:
        raise Invalid(f"{source}: a workload lacks the field {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Invalid(f"{source}: {' '.join(str(error).split())}") from None
    except (AttributeError, TypeError):
        raise Invalid(f"{source}: a manifest, or a part of one, is not a mapping or a list where it must be") from None
    if not templates:
        kinds = dict.fromkeys(f"kind: {item['kind']}" if item.get("kind") else "no kind" for item in objects)
        found = f"; it has {', '.join(kinds)}" if kinds else ""
        raise Invalid(f"{source} holds no pod, and no workload with a pod template{found}")
    return templates


def _flattened(item: Any) -> Iterator[Json]:
    if isinstance(item, list):
        for inner in item:
            yield from _flattened(inner)
    elif str(item.get("kind")).endswith("List"):
        yield from _flattened(item["items"])
    else:
        yield item


def _templates(workload: Json) -> Iterator[Template]:
    """Yields a pod for each template in an object of any kind."""
    metadata = workload.get("metadata") or {}
    title = f"{workload.get('kind')}/{metadata.get('name') or metadata.get('generateName', '')}"
    if workload.get("kind") == "Pod":
        found: list[tuple[Json, str, Json]] = [({}, "", workload)]
    else:
        holders = parts_of(workload.get("spec"))
        found = [
            (h, key, part) for h in holders for key, part in h.items() if isinstance(part, dict) and is_template(part)
        ]
    for number, (holder, key, template) in enumerate(found, start=1):
        labels = labels_of(template) | _given_by_controller(workload["kind"], holder)
        annotations = job_notes(annotations_of(workload)) | annotations_of(template)
        pod_metadata = {"generateName": "explain-", "labels": labels, "annotations": annotations}
        together = int(next((holder[size] for size in ("parallelism", "replicas", "size") if size in holder), 1))
        pod = {"metadata": pod_metadata, "spec": dict(template["spec"])}
        role = _role_of(workload, holder, key) or (str(number) if len(found) > 1 else "")
        yield Template(f"{title}/{role}".rstrip("/"), metadata.get("namespace", ""), pod, together, workload)


def _role_of(workload: Json, holder: Json, key: str) -> str:
    jobs = workload["spec"].get("replicatedJobs", ())
    named = next((job["name"] for job in jobs if job["template"]["spec"] is holder), holder.get("groupName"))
    return str(named or ("" if key == "template" else key))


def _given_by_controller(kind: str, holder: Json) -> dict[str, str]:
    """Returns a label by which gresgate would know that the pod is one of a group."""
    is_grouped = kind not in ("Pod", "Job", "CronJob", "Deployment", "ReplicaSet", "StatefulSet", "DaemonSet")
    is_indexed = holder.get("completionMode", "Indexed" if is_grouped else "") == "Indexed"
    return {names.COMPLETION_INDEX: "0"} if is_indexed else {}

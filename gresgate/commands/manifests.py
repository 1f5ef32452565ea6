"""Finds the pods that a file of manifests would make."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import job_notes
from gresgate.documents import documents_in
from gresgate.kube.client import Json

KINDS = ("Pod", "Job", "CronJob", "Deployment", "ReplicaSet", "StatefulSet", "JobSet")
_INDEX = "batch.kubernetes.io/job-completion-index"


class Template(NamedTuple):
    title: str
    namespace: str
    pod: Json
    together: int


def templates_in(raw: bytes, source: str) -> list[Template]:
    try:
        # Through JSON, for YAML makes a date of an unquoted timestamp.
        objects = list(_flattened(json.loads(json.dumps(documents_in(raw), default=str))))
        templates = [template for item in objects if item.get("kind") in KINDS for template in _templates(item)]
    except KeyError as error:
        raise Invalid(f"{source}: a workload lacks the field {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Invalid(f"{source}: {' '.join(str(error).split())}") from None
    except (AttributeError, TypeError):
        raise Invalid(f"{source}: a manifest, or a part of one, is not a mapping or a list where it must be") from None
    if not templates:
        raise Invalid(f"{source} holds none of: {', '.join(KINDS)}")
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
    metadata, spec = workload.get("metadata") or {}, workload["spec"]
    title = f"{workload['kind']}/{metadata.get('name') or metadata.get('generateName', '')}"
    parts: list[tuple[str, Any]]
    match workload["kind"]:
        case "Pod":
            parts = [(title, {"template": workload})]
        case "CronJob":
            parts = [(title, spec["jobTemplate"]["spec"])]
        case "JobSet":
            parts = [(f"{title}/{job['name']}", job["template"]["spec"]) for job in spec["replicatedJobs"]]
        case _:
            parts = [(title, spec)]
    for name, part in parts:
        own = part["template"].get("metadata") or {}
        indexed = part.get("completionMode", "Indexed" if workload["kind"] == "JobSet" else "") == "Indexed"
        labels = (own.get("labels") or {}) | ({_INDEX: "0"} if indexed else {})
        annotations = job_notes(metadata.get("annotations") or {}) | (own.get("annotations") or {})
        pod_metadata = {"generateName": "explain-", "labels": labels, "annotations": annotations}
        together = int(part.get("parallelism", part.get("replicas", 1)))
        pod = {"metadata": pod_metadata, "spec": dict(part["template"]["spec"])}
        yield Template(name, metadata.get("namespace", ""), pod, together)

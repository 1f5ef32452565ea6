"""What a user does in one namespace, and what they see. The demo and the tests both speak through this."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gresgate.core import names
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.lab.api import Api, pod_path, pods_path
from gresgate.lab.errors import LabError
from gresgate.lab.processes import wait_for

_T = TypeVar("_T")


def container(limits: Mapping[str, object], name: str = "main") -> Json:
    """Builds a container.

    A key that has the form of a MIG profile stands for its resource name, and `gpu` for a whole GPU.
    """
    spelt = {names.MIG_PREFIX + key if key[0].isdigit() else key: amount for key, amount in limits.items()}
    spelt = {"nvidia.com/gpu" if key == "gpu" else key: amount for key, amount in spelt.items()}
    return {"name": name, "image": "workload", "resources": {"limits": spelt}}


def tpu_pod(topology: str, accelerator: str = "tpu-v6e-slice", chips: int = 4, **selector: str) -> Json:
    selector |= {names.TPU_ACCELERATOR: accelerator, names.TPU_TOPOLOGY: topology}
    return {"containers": [container({names.TPU: chips})], "nodeSelector": selector}


class User:
    def __init__(self, api: Api, namespace: str) -> None:
        self.api = api
        self.namespace = namespace

    def create(
        self,
        name: str,
        limits: Mapping[str, object],
        labels: Mapping[str, str] = {},
        annotations: Mapping[str, str] = {},
        **spec: Any,
    ) -> Json:
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        return self.api.create(
            pods_path(self.namespace), {"metadata": metadata, "spec": {"containers": [container(limits)], **spec}}
        )

    def create_job(
        self, name: str, pod: Json, pods: int = 1, annotations: Mapping[str, str] = {}, **metadata: Any
    ) -> Json:
        template = {"metadata": {"annotations": annotations}, "spec": {**pod, "restartPolicy": "Never"}}
        spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}
        return self.api.create(self.path("batch/v1", "jobs"), {"metadata": {"name": name, **metadata}, "spec": spec})

    def create_set(self, name: str, pod: Json) -> Json:
        labels = {"set": name}
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        return self.api.create(self.path("apps/v1", "statefulsets"), {"metadata": {"name": name}, "spec": spec})

    def create_deployment(self, name: str, pod: Json, replicas: int = 1, annotations: Mapping[str, str] = {}) -> Json:
        labels = {"app": name}
        template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        return self.api.create(self.path("apps/v1", "deployments"), {"metadata": {"name": name}, "spec": spec})

    def path(self, api_version: str, plural: str, name: str = "") -> str:
        collection = paths.namespaced(api_version, self.namespace, plural)
        return paths.named(collection, name) if name else collection

    def delete(self, name: str, **query: str) -> None:
        self.api.delete(pod_path(self.namespace, name), **query)

    def pod(self, name: str) -> Json:
        """Reads the pod, which is empty once it has gone."""
        return self.api.find(pod_path(self.namespace, name)) or {}

    def pods(self) -> list[Json]:
        return self.api.items(pods_path(self.namespace))

    def node_of(self, name: str) -> str:
        return str(self.pod(name).get("spec", {}).get("nodeName", ""))

    def job_of(self, name: str) -> int:
        return int(self.pod(name).get("metadata", {}).get("labels", {}).get(names.JOB, 0))

    def condition(self, name: str, kind: str = names.ADMITTED) -> Json:
        conditions = self.pod(name).get("status", {}).get("conditions", ())
        return next((condition for condition in conditions if condition["type"] == kind), {})

    def events(self, name: str) -> dict[str, str]:
        """Returns the latest message of each reason."""
        events = self.api.items(
            paths.namespaced("v1", self.namespace, "events"), fieldSelector=f"involvedObject.name={name}"
        )
        return {e["reason"]: e["message"] for e in sorted(events, key=lambda e: int(e["metadata"]["resourceVersion"]))}

    def until_ready(self, name: str) -> Json:
        self.until(name, "be Ready", lambda: self.condition(name, "Ready").get("status") == "True")
        return self.pod(name)

    def until_waiting(self, name: str, reason: str, saying: str = "") -> str:
        def message() -> str | None:
            shown = self.condition(name)
            return shown["message"] if shown.get("reason") == reason and saying in shown["message"] else None

        return self.until(name, f"wait with {reason} {saying}", message)

    def until_gone(self, name: str) -> None:
        self.until(name, "go", lambda: not self.pod(name))

    def until(self, name: str, what: str, condition: Callable[[], _T | None], seconds: float = 40) -> _T:
        try:
            return wait_for(condition, f"pod {self.namespace}/{name} to {what}", seconds)
        except LabError as error:
            raise LabError(f"{error}; its events: {self.events(name)}") from None

"""gresgate's replicas, as processes of the lab or as the pods of the chart's Deployment."""

from functools import partial

import httpx

from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.lab.api import Api, pod_path, pods_path
from gresgate.lab.plan import NAMESPACE, Plan
from gresgate.lab.processes import Processes, wait_for

_DEPLOYMENT = paths.named(paths.namespaced("apps/v1", NAMESPACE, "deployments"), "gresgate")


class ProcessReplicas:
    def __init__(self, plan: Plan, processes: Processes, names: list[str]) -> None:
        self._plan = plan
        self._processes = processes
        self._names = names

    def stop(self) -> None:
        for name in self._names:
            self._processes.stop(name)

    def start(self) -> None:
        for name in self._names:
            self._processes.start(name)

    def wait_until_ready(self) -> None:
        for number, name in enumerate(self._names):
            self._processes.wait_for(name, partial(self._is_ready, number))

    def ask(self, number: int, path: str) -> httpx.Response | None:
        port = self._plan.ports[f"status-{number}"]
        try:
            return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False)
        except httpx.TransportError:
            return None

    def _is_ready(self, number: int) -> bool:
        response = self.ask(number, "/readyz")
        return response is not None and response.is_success


class PodReplicas:
    def __init__(self, api: Api, count: int) -> None:
        self._api = api
        self._count = count

    def stop(self) -> None:
        self._api.patch(f"{_DEPLOYMENT}/scale", {"spec": {"replicas": 0}})
        wait_for(lambda: not self._pods(), "gresgate's pods to go", 90)

    def start(self) -> None:
        self._api.patch(f"{_DEPLOYMENT}/scale", {"spec": {"replicas": self._count}})

    def wait_until_ready(self) -> None:
        def are_ready() -> bool:
            deployment = self._api.get(_DEPLOYMENT)
            return bool(deployment["status"].get("readyReplicas") == deployment["spec"]["replicas"])

        wait_for(are_ready, f"gresgate's pods; see kubectl -n {NAMESPACE} get pods", 180)

    def ask(self, number: int, path: str) -> httpx.Response | None:
        if number >= len(pods := self._pods()):
            return None
        return self._api.http.get(f"{pod_path(NAMESPACE, pods[number]['metadata']['name'])}:8080/proxy{path}")

    def _pods(self) -> list[Json]:
        return self._api.items(pods_path(NAMESPACE), labelSelector="app.kubernetes.io/name=gresgate")

"""Installs gresgate from the rendered chart.

This is for a lab with no real node, so the chart's workloads are only validated. Their programs run as processes, with
the chart's own configuration, under the chart's own service account.
"""

import json
import sys
from pathlib import Path

import yaml

from gresgate.core import names
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.lab.api import Api
from gresgate.lab.cloud.nodes import TPUS
from gresgate.lab.cloud.state import CLUSTER, ZONE
from gresgate.lab.plan import (
    IDLE_SECONDS,
    KILL_WAIT_SECONDS,
    LOAN_USER,
    NAMESPACE,
    PEOPLE_NAMESPACE,
    PEOPLE_QOS,
    POOL_LABEL,
    SHARED_USER,
    SLURM_USER,
    TENANT_USER,
    Plan,
    Shape,
)
from gresgate.lab.processes import Processes, output_of
from gresgate.lab.slurm.users import PEOPLE
from gresgate.lab.source import CHART as CHART
from gresgate.lab.tools import KUBERNETES, tool

_LISTENERS = ("webhook", "extender", "status")
_HURRIED = {"pollSeconds": 0.25, "sweepSeconds": 2, "deleteAfterSeconds": 3, "recheckSeconds": 1, "retrySeconds": 1}


def ports_for(shape: Shape) -> list[str]:
    return ["balancer", "cloud", *(f"{listener}-{n}" for n in range(shape.replicas) for listener in _LISTENERS)]


def render(*values: Path) -> list[Json]:
    options = (
        "--namespace",
        NAMESPACE,
        "--include-crds",
        "--kube-version",
        KUBERNETES,
        *(f"--values={v}" for v in values),
    )
    return list(filter(None, yaml.safe_load_all(output_of(tool("helm"), "template", "gresgate", CHART, *options))))


def install(plan: Plan, api: Api) -> None:
    files = {
        "lab-values.json": _values(plan),
        "sharing-values.json": sharing_values(plan.shape),
        "people-values.json": people_values(plan.shape),
        "extra-values.json": plan.shape.values,
    }
    for name, values in files.items():
        (plan.home / name).write_text(json.dumps(values))
    objects = render(*(plan.home / name for name in files))
    workloads = [item for item in objects if item["kind"] in ("Deployment", "DaemonSet")]
    api.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    _apply(plan, [item for item in objects if item not in workloads])
    _apply(plan, workloads, "--dry-run=server")
    for name, text in next(item for item in objects if item["kind"] == "ConfigMap" and "data" in item)["data"].items():
        (plan.home / name).write_text(text)


def create_namespaces(shape: Shape, api: Api) -> None:
    for namespace in shape.namespaces:
        api.create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": {names.MANAGED: "true"}}})


def let_people_in(api: Api) -> None:
    """Gives alice and bob Kubernetes' own role `edit` in their namespace."""
    group = "rbac.authorization.k8s.io"
    binding = {
        "metadata": {"name": "people"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": person} for person in PEOPLE],
    }
    api.create(paths.namespaced(f"{group}/v1", PEOPLE_NAMESPACE, "rolebindings"), binding)


def create_pools(shape: Shape, api: Api) -> None:
    api.create(paths.GPU_POOLS, gpu_pool("mig", nodeSelector={"matchLabels": {POOL_LABEL: "dynamic"}}, mig="Dynamic"))
    if shape.shared_nodes:
        selector = {"matchLabels": {POOL_LABEL: "shared"}}
        api.create(paths.GPU_POOLS, gpu_pool("shared", nodeSelector=selector, mig="OnDemand"))
    if shape.cloud:
        machines = [{"accelerator": accelerator, "spot": "Allowed"} for accelerator in TPUS.values()]
        provision = {"provider": "GKE", "namespaces": ["tpu"], "machines": machines, "maxNodes": 64}
        api.create(paths.GPU_POOLS, gpu_pool("tpu", provision=provision))


def gpu_pool(name: str, **spec: object) -> Json:
    return {"apiVersion": f"{names.GROUP}/{names.VERSION}", "kind": "GpuPool", "metadata": {"name": name}, "spec": spec}


def start_replica(plan: Plan, processes: Processes, api: Api, number: int) -> None:
    kubeconfig = api.write_kubeconfig(plan.home / f"gresgate-{number}.kubeconfig", api.token_for(NAMESPACE, "gresgate"))
    overrides = {"GRESGATE__KUBECONFIG": str(kubeconfig)}
    for listener in _LISTENERS:
        overrides[f"GRESGATE__{listener.upper()}__HOST"] = "127.0.0.1"
        overrides[f"GRESGATE__{listener.upper()}__PORT"] = str(plan.ports[f"{listener}-{number}"])
    options = (f"--config={plan.home / 'gresgate.yaml'}", f"--identity=gresgate-{number}")
    processes.launch(f"gresgate-{number}", [sys.executable, "-m", "gresgate", "serve", *options], overrides)

    scheduler = yaml.safe_load((plan.home / "scheduler.yaml").read_text())
    scheduler["clientConnection"]["kubeconfig"] = str(kubeconfig)
    scheduler["extenders"][0]["urlPrefix"] = f"http://127.0.0.1:{plan.ports[f'extender-{number}']}"
    config = plan.home / f"scheduler-{number}.yaml"
    config.write_text(yaml.safe_dump(scheduler))
    processes.launch(f"scheduler-{number}", [tool("kube-scheduler"), f"--config={config}", "--secure-port=0"])


def sharing_values(shape: Shape) -> Json:
    """Returns the chart's values that shared nodes need."""
    tenant = {"user": SHARED_USER, "wholeGpus": "Agent"}
    slurm = {"tenants": {"shared": tenant}, "loans": {"user": LOAN_USER, "idleSeconds": IDLE_SECONDS}}
    return {"slurm": slurm} if shape.shared_nodes else {}


def people_values(shape: Shape) -> Json:
    """Returns the chart's values for the tenant of alice and bob, whom only a lab with accounting has."""
    tenant = {"users": {person: person for person in PEOPLE}, "qos": [PEOPLE_QOS], "isolation": "MCS"}
    return {"slurm": {"tenants": {PEOPLE_NAMESPACE: tenant}}} if shape.accounting else {}


def _values(plan: Plan) -> Json:
    port = plan.ports["balancer" if plan.shape.replicas > 1 else "webhook-0"]
    slurm = {
        "url": plan.slurm_url,
        "tokenFile": str(plan.slurm_token),
        "user": SLURM_USER,
        "killWaitSeconds": KILL_WAIT_SECONDS,
        "tenants": {"hpc": {"user": TENANT_USER}},
    }
    gke = {"cluster": CLUSTER, "zone": ZONE, "endpoint": f"http://127.0.0.1:{plan.ports['cloud']}", "anonymous": True}
    return {
        "installation": "lab",
        "image": "gresgate:lab",
        "scheduler": {"image": "kube-scheduler:lab"},
        "replicas": plan.shape.replicas,
        "webhook": {"url": f"https://127.0.0.1:{port}/mutate"},
        "slurm": {} if plan.shape.slurm == "none" else slurm,
        "pools": {"gke": gke, **_HURRIED} if plan.shape.cloud else {},
    }


def _apply(plan: Plan, objects: list[Json], *options: str) -> None:
    connection = (f"--kubeconfig={plan.kubeconfig}", f"--cache-dir={plan.home / 'kubectl-cache'}")
    output_of(
        tool("kubectl"), *connection, "apply", "--server-side", "-f-", *options, stdin=yaml.safe_dump_all(objects)
    )

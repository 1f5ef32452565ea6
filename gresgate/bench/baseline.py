"""The cluster at its best without gresgate, in which the stock scheduler and the peer are timed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from gresgate.bench.peer import FEATURE_GATE
from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.api import pods_path
from gresgate.lab.lab import Lab
from gresgate.lab.processes import wait_for
from gresgate.lab.tools import tool
from gresgate.lab.user import container

_BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"


def tune_default_scheduler(lab: Lab) -> None:
    """Has it look at as few nodes as it can, since the peer's time goes into each node's devices."""
    kubeconfig = lab.plan.home / "control-plane/system:kube-scheduler"
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig), "qps": 1000, "burst": 2000},
        "leaderElection": {"leaderElect": False},
        "percentageOfNodesToScore": 1,
    }
    (config := lab.plan.home / "default-scheduler.json").write_text(json.dumps(settings))
    lab.processes.stop("default-scheduler")
    options = f"--config={config}", "--secure-port=0", f"--feature-gates={FEATURE_GATE}"
    lab.processes.launch("default-scheduler", [tool("kube-scheduler"), *options])


@contextmanager
def without_admission(lab: Lab) -> Iterator[None]:
    """Takes gresgate's webhooks and policies out of the API server for a while."""
    removed = [(path, item) for path in (paths.WEBHOOKS, _BINDINGS) for item in lab.api.items(path)]
    for path, item in removed:
        lab.api.delete(paths.named(path, item["metadata"]["name"]))
    wait_for(lambda: not _has_policies(lab), "the policies to go")
    yield
    for path, item in removed:
        lab.api.create(path, item | {"metadata": {"name": item["metadata"]["name"]}})
    wait_for(lambda: _has_policies(lab), "the policies to count again")


def _has_policies(lab: Lab) -> bool:
    refused = {"metadata": {"name": "probe"}, "spec": {"schedulerName": names.SCHEDULER, "containers": [container({})]}}
    return not lab.api.http.post(pods_path("default"), json=refused, params={"dryRun": "All"}).is_success

"""Labs for tests, and what tests look at in them."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

from gresgate.config import MIN_RECHECK_SECONDS
from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.plan import NAMESPACE
from gresgate.lab.processes import wait_for
from gresgate.lab.site.node import why_no_real_node
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.slurm.programs import why_no_real_slurm
from gresgate.lab.startup import up
from gresgate.lab.user import User, container
from tests.support.tiers import require

NEVER_READY = {"lab.gresgate.io/never-ready": "true"}
OWNERS = {
    "poddisruptionbudgets": "policy/v1",
    "cronjobs": "batch/v1",
    "jobs": "batch/v1",
    "deployments": "apps/v1",
    "daemonsets": "apps/v1",
    "statefulsets": "apps/v1",
}


@contextmanager
def running_lab(tmp_path_factory, shape):
    if shape.slurm == "real":
        require("real Slurm", why_no_real_slurm())
    if shape.site:
        require("a real kubelet", why_no_real_node())
    lab = up(tmp_path_factory.mktemp("lab"), shape)
    try:
        yield lab
    finally:
        lab.down()
    of_pods = lab.processes.logs.glob(f"{shape.real_node}/pods/{NAMESPACE}_*/*/*.log")
    for path in (*of_pods, *(lab.processes.logs / f"{name}.log" for name in (*lab.replicas, "player"))):
        log = path.read_text()
        assert "Traceback" not in log, f"{path.name}: {first_traceback(log)}"
    assert "restarted player" not in (lab.processes.logs / "restarter.log").read_text()


def first_traceback(log):
    """Returns the log's first traceback with its errors in front, for a report keeps only the start of a message."""
    traceback = log[log.index("Traceback") :][:20_000].replace("\\n", "\n")
    errors = re.findall(r"^[ |]*([\w.]+: .*)", traceback, re.MULTILINE)
    return "\n".join([*dict.fromkeys(errors), traceback])


def namespace(lab, name, labels={}, managed=True):  # noqa: B006
    labels = labels | ({names.MANAGED: "true"} if managed else {})
    if not lab.api.find(f"/api/v1/namespaces/{name}"):
        lab.api.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    wait_for(lambda: lab.api.find(f"/api/v1/namespaces/{name}/serviceaccounts/default"), "a service account")
    return User(lab.api, name)


def clear(lab):
    """Ends every pod but a site's own, and checks that all that they held comes back."""
    api, others = lab.api, {"fieldSelector": f"metadata.namespace!={NAMESPACE}"} if lab.plan.shape.site else {}
    for collection, version in OWNERS.items():
        for item in api.items(f"/apis/{version}/{collection}", **others):
            path = paths.namespaced(version, item["metadata"]["namespace"], collection)
            api.delete(paths.named(path, item["metadata"]["name"]), propagationPolicy="Background")

    def pods_have_gone():
        namespaces = {pod["metadata"]["namespace"] for pod in api.items(paths.PODS, **others)}
        for name in namespaces:
            # One request for hundreds of pods can outlast the client's patience.
            api.delete(paths.namespaced("v1", name, "pods"), gracePeriodSeconds="1", limit="50")
        return not namespaces

    wait_for(pods_have_gone, "every pod to go", 120)
    for name in {event["metadata"]["namespace"] for event in api.items("/api/v1/events")}:
        api.delete(paths.namespaced("v1", name, "events"))
    slurm = Operator(lab.plan)
    for job in slurm.live_jobs():
        if json.loads(slurm.job(job)["comment"] or "{}").get("gresgate") != "lab":
            slurm.scancel(job)
    wait_for(lambda: not slurm.live_jobs(), "every placeholder to end")
    wait_for(lambda: not any(r["spec"].get("allocations") for r in api.items(paths.GPU_NODES)), "allocations to go")
    wait_for(lambda: not any(lab.gpus(node.name) for node in lab.plan.shape.nodes), "every slice to be destroyed")


def gpu_node(lab, name):
    return lab.api.find(paths.named(paths.GPU_NODES, name))


def patch_node(lab, name, patch):
    lab.api.patch(paths.named(paths.NODES, name), patch)


def priority_class(lab, name, value, **fields):
    path = "/apis/scheduling.k8s.io/v1/priorityclasses"
    if not lab.api.find(paths.named(path, name)):
        lab.api.create(path, {"metadata": {"name": name}, "value": value, **fields})
        pod = {"metadata": {"name": name}, "spec": {"containers": [container({})], "priorityClassName": name}}
        trial = partial(lab.api.http.post, paths.namespaced("v1", "mig", "pods"), json=pod, params={"dryRun": "All"})
        wait_for(lambda: trial().is_success, "the API server to know the PriorityClass")
    return {"priorityClassName": name}


def pods_of(user, app, label="app"):
    """The pods of a workload that are not being deleted, by name."""
    pods = user.api.items(user.path("v1", "pods"), labelSelector=f"{label}={app}")
    return {pod["metadata"]["name"]: pod for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def ready_pods_of(user, app, label="app"):
    def is_ready(pod):
        return any((c["type"], c["status"]) == ("Ready", "True") for c in pod["status"].get("conditions", ()))

    return {name: pod for name, pod in pods_of(user, app, label).items() if is_ready(pod)}


def slices_seen(pod):
    """By container, as the stand-in kubelet resolved them through CDI."""
    return {s["name"]: s["containerID"].removeprefix("lab://") for s in pod["status"]["containerStatuses"]}


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def let_slurm_be_polled(lab, times=4):
    """Gives gresgate its chances to do what it must not. Each is a poll and a reconciler's recheck, which is slower."""
    polls = partial(lab.metric, "gresgate_slurm_calls_total", call="states")
    enough, rechecked = polls() + times, time.monotonic() + times * MIN_RECHECK_SECONDS
    wait_for(lambda: polls() >= enough and time.monotonic() >= rechecked, "polls", 60)


def is_untouched(user, name):
    pod = user.pod(name)
    return bool(pod) and "deletionTimestamp" not in pod["metadata"] and not user.condition(name, "DisruptionTarget")


def gresgate(lab, *words, kubeconfig=None, stdin=None):
    """Runs a command as a user would."""
    command = [sys.executable, "-m", "gresgate", *map(str, words), f"--kubeconfig={kubeconfig or lab.plan.kubeconfig}"]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr, done.stderr
    return done

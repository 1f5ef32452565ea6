"""No job, slice, reservation or cloud node is held for a pod that cannot use it, on the real control plane."""

import json
import ssl
import threading
from base64 import b64encode
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gresgate.certs.issuing import new_authority, new_leaf, pem
from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support.labs import clear, gpu_node, let_slurm_be_polled, namespace, on, patch_node
from tests.support.stories import MEDIUM, SMALL, WHOLE, apart, mounting

PATIENCE = 3
VALUES = {
    "mig": {"reserveAfterSeconds": 2, "unschedulableSeconds": PATIENCE},
    "pools": {"deleteAfterSeconds": 0.5, "idleSeconds": 1},
}
SHAPE = Shape(mig_nodes=1, slurm_nodes=2, gpus=2, cloud=True, slurm="real", values=VALUES)
H100S = {"type": "a3-highgpu-2g", "accelerator": "nvidia-h100-80gb", "gpus": 2}
TOLERANT = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
GPU, NIC, WEB = {"gpu": 1}, {"example.com/nic": 1}, {"app": "web"}
POLICIES = "/apis/admissionregistration.k8s.io/v1"


@pytest.fixture
def cloud(lab):
    """Gives a function that makes a GpuPool for a namespace of the same name."""
    made_before, pools = len(lab.order("cloud", "creations")), []

    def provisioning(name, machine=H100S, **spec):
        user = namespace(lab, name)
        provision = {"provider": "GKE", "namespaces": [name], "machines": [machine], "maxNodes": 9}
        lab.api.create(paths.GPU_POOLS, gpu_pool(name, provision=provision, **spec))
        pools.append(path := paths.named(paths.GPU_POOLS, name))
        wait_for(lambda: "status" in lab.api.get(path), "gresgate to see the GpuPool")
        return user

    provisioning.bought = lambda: len(lab.order("cloud", "creations")) - made_before
    yield provisioning
    clear(lab)
    for path in pools:
        lab.api.delete(path)
    wait_for(lambda: not lab.cloud_pools() and not lab.api.items(paths.POOL_CLAIMS), "every pool to be collected")


class Refusing(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = {"uid": review.pop("request")["uid"], "allowed": False, "status": {"message": "no claims here"}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": response}).encode())


@contextmanager
def refusing_webhook(folder):
    """Serves a webhook that gives no code with its refusal, which the API server passes on as 400."""
    leaf = new_leaf(authority := new_authority(now := datetime.now(UTC)), ["127.0.0.1"], now)
    (folder / "chain").write_bytes(pem(leaf.certificate) + leaf.key_pem)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "chain")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Refusing)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        yield {
            "url": f"https://127.0.0.1:{server.server_port}",
            "caBundle": b64encode(pem(authority.certificate)).decode(),
        }
    finally:
        server.shutdown()
        server.server_close()


def gang(user, name, limits=GPU, **spec):
    user.create_job(name, {"containers": [container(limits)], **spec}, pods=2)

    def both():
        found = [p["metadata"]["name"] for p in user.pods() if p["metadata"]["labels"].get("job-name") == name]
        return found if len(found) == 2 else None

    return wait_for(both, f"the pods of Job {name}")


def node_when_ready(user, name):
    return user.until_ready(name)["spec"]["nodeName"]


def holder(lab):
    return gpu_node(lab, "mig-0")["spec"].get("reservation", {}).get("pod", {}).get("name")


def fill_one_gpu(mig):
    mig.create("filler", WHOLE)
    mig.until_ready("filler")


def test_pods_of_a_namespace_that_a_pool_does_not_list_make_it_buy_nothing(lab, mig, cloud):
    team = cloud("listed", mig="Dynamic")
    spec = {"nodeSelector": {names.GPU_ACCELERATOR: H100S["accelerator"]}, **TOLERANT}
    for number in range(9):
        mig.create(f"guest-{number}", WHOLE, **spec)
    mig.until_waiting("guest-8", Reason.NO_CARVING_NODE)
    team.create("member", SMALL, **spec)
    team.until_ready("member")
    mig.until_waiting("guest-0", Reason.NO_CARVING_NODE, "does not list this namespace")
    assert cloud.bought() == 1


def test_a_claim_that_a_webhook_refuses_with_400_frees_its_room(lab, mig, tmp_path):
    fill_one_gpu(mig)
    user = namespace(lab, "refused", {"claims": "refused"})
    rule = {"apiGroups": ["resource.k8s.io"], "apiVersions": ["*"], "resources": ["resourceclaims"]}
    webhook = {
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "name": "claims.example.com",
        "rules": [rule | {"operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": {"claims": "refused"}},
    }
    with refusing_webhook(tmp_path) as client_config:
        path = f"{POLICIES}/validatingwebhookconfigurations"
        lab.api.create(path, {"metadata": {"name": "claims"}, "webhooks": [webhook | {"clientConfig": client_config}]})
        claims = paths.namespaced("resource.k8s.io/v1", "refused", "resourceclaims")
        probe = {"metadata": {"name": "probe"}, "spec": {}}
        wait_for(
            lambda: lab.api.http.post(claims, json=probe, params={"dryRun": "All"}).status_code == 400, "the webhook"
        )
        user.create("denied", WHOLE)
        user.until_waiting("denied", Reason.CLAIM_REFUSED, "no claims here")
        mig.create("other", WHOLE)
        mig.until_ready("other")
        lab.api.delete(f"{path}/claims")


def test_a_large_pod_that_was_released_and_lost_its_room_reserves_and_starts(lab, mig):
    fill_one_gpu(mig)
    beside = {"labelSelector": {"matchLabels": {"role": "friend"}}, "topologyKey": "kubernetes.io/hostname"}
    mig.create("large", WHOLE, affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside]}})
    mig.until_waiting("large", Reason.UNSCHEDULABLE)
    mig.create("small", SMALL)
    mig.until_ready("small")
    mig.create("friend", {}, {"role": "friend"}, **on("mig-0"))
    wait_for(lambda: holder(lab) == "large", "the large pod to reserve")
    mig.delete("small")
    mig.until_ready("large")


def test_adopted_nodes_that_others_fill_or_that_are_slurms_do_not_keep_a_pool_from_being_made(lab, cloud):
    resources = {"cpu": "8", "pods": "9", "nvidia.com/gpu": "2"}
    status = {"allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    lab.api.create(paths.NODES, {"metadata": {"name": "own", "labels": {"adopted": "yes"}}, "status": status})
    try:
        patch_node(lab, "hpc-0", {"metadata": {"labels": {"adopted": "yes"}}})
        wait_for(
            lambda: not lab.api.get(paths.named(paths.NODES, "own"))["spec"].get("taints"), "the node to be usable"
        )
        User(lab.api, "default").create("stranger", {"gpu": 2}, nodeName="own")
        team = cloud("adopting", nodeSelector={"matchLabels": {"adopted": "yes"}})
        wait_for(lambda: gpu_node(lab, "own") and gpu_node(lab, "hpc-0"), "the nodes to be adopted")
        assert all(node_when_ready(team, name).startswith(names.POOL_PREFIX) for name in gang(team, "train"))
    finally:
        User(lab.api, "default").delete("stranger", gracePeriodSeconds="0")
        lab.api.delete(paths.named(paths.NODES, "own"))
        patch_node(lab, "hpc-0", {"metadata": {"labels": {"adopted": None}}})


def test_a_slice_pod_that_anti_affinity_keeps_off_every_carved_node_gets_a_new_one(cloud):
    team = cloud("shy", mig="Dynamic")
    for name in ("first", "second"):
        team.create(name, SMALL, WEB, **apart(**WEB), **TOLERANT)
    assert node_when_ready(team, "first") == "mig-0"
    assert node_when_ready(team, "second").startswith(names.POOL_PREFIX) and cloud.bought() == 1


@pytest.mark.parametrize(
    ("limits", "spec", "reason", "most_released"),
    [(WHOLE, mounting("typo"), Reason.VOLUME_NOT_READY, 0), (WHOLE | NIC, {}, Reason.UNSCHEDULABLE, 2)],
)
def test_eight_stuck_pods_hold_empty_gpus_for_one_patience_at_most(mig, limits, spec, reason, most_released):
    for number in range(8):
        mig.create(f"stuck-{number}", limits, **spec)
    mig.create("wholesome", SMALL)
    mig.until_ready("wholesome")
    mig.until_waiting("stuck-7", reason)
    assert sum("schedulingGates" not in mig.pod(f"stuck-{n}")["spec"] for n in range(8)) == most_released


def test_replicas_with_anti_affinity_get_the_right_nodes_first_and_one_too_many_gets_no_job(lab, hpc, slurm):
    for name in "abc":
        hpc.create(name, GPU, WEB, **apart(**WEB))
    running = wait_for(lambda: (found := [n for n in "abc" if hpc.node_of(n)])[1:] and found, "two pods to be bound")
    (third,) = set("abc").difference(running)
    hpc.until_waiting(third, Reason.NO_SLURM_NODE, "anti-affinity")
    assert len(slurm.live_jobs()) == 2
    assert not any(Reason.JOB_GIVEN_BACK in hpc.events(name) for name in "abc")
    hpc.delete(running[0])
    hpc.until_ready(third)


def test_a_pod_whose_volume_is_missing_gets_no_job_until_it_is_there(lab, hpc, slurm):
    hpc.create("pod", {"gpu": 2}, **mounting("data"))
    hpc.until_waiting("pod", Reason.VOLUME_NOT_READY, "data does not exist")
    assert Reason.JOB_SUBMITTED not in hpc.events("pod")
    size, modes = {"storage": "1Gi"}, ["ReadWriteOnce"]
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["hpc-1"]}]}
    local = {"local": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
    lab.api.create(
        paths.VOLUMES, {"metadata": {"name": "disk"}, "spec": {"capacity": size, "accessModes": modes, **local}}
    )
    claim = {"accessModes": modes, "resources": {"requests": size}}
    lab.api.create(hpc.path("v1", "persistentvolumeclaims"), {"metadata": {"name": "data"}, "spec": claim})
    assert node_when_ready(hpc, "pod") == "hpc-1" and Reason.JOB_GIVEN_BACK not in hpc.events("pod")


def test_a_grant_that_the_scheduler_refuses_is_given_back_and_like_pods_get_no_job(lab, hpc, slurm):
    hpc.create("first", GPU | NIC)
    hpc.until_waiting("first", Reason.NO_SLURM_NODE, "Insufficient example.com/nic")
    assert "the scheduler refuses" in hpc.events("first")[Reason.JOB_GIVEN_BACK]
    hpc.create("second", GPU | NIC)
    hpc.until_waiting("second", Reason.NO_SLURM_NODE, "Insufficient example.com/nic")
    let_slurm_be_polled(lab)
    assert not slurm.live_jobs() and Reason.JOB_SUBMITTED not in hpc.events("second")
    nics = {"example.com/nic": "2"}
    lab.api.patch(paths.named(paths.NODES, "hpc-1") + "/status", {"status": {"capacity": nics, "allocatable": nics}})
    assert {node_when_ready(hpc, name) for name in ("first", "second")} == {"hpc-1"}


def test_no_pool_is_bought_for_a_pod_that_is_larger_than_its_machines(cloud):
    team = cloud("declared", H100S | {"cpus": 64})
    team.until_waiting(gang(team, "huge", GPU | {"cpu": 100})[0], Reason.POOL_NOT_ALLOWED, "only 64 CPUs")
    assert cloud.bought() == 0


def test_a_size_that_is_not_declared_costs_one_pool_which_is_given_back(lab, cloud):
    team = cloud("learned")
    team.until_waiting(gang(team, "huge", GPU | {"cpu": 100})[0], Reason.POOL_NOT_ALLOWED, "only 64 CPUs")
    wait_for(lambda: not lab.api.items(paths.POOL_CLAIMS), "the pool to go")
    team.until_waiting(gang(team, "again", GPU | {"cpu": 100})[0], Reason.POOL_NOT_ALLOWED, "only 64 CPUs")
    assert cloud.bought() == 1


def test_two_pods_with_anti_affinity_get_a_pool_of_two_nodes(cloud):
    team = cloud("pair")
    assert len({node_when_ready(team, name) for name in gang(team, "train", **apart(**{"job-name": "train"}))}) == 2


def test_a_rolling_updates_reservation_names_its_holder_and_lapses(lab, mig):
    template = {"metadata": {"labels": WEB}, "spec": {"containers": [container({"4g.40gb": 1})]}}
    spec = {"replicas": 2, "selector": {"matchLabels": WEB}, "template": template}
    lab.api.create(mig.path("apps/v1", "deployments"), {"metadata": {"name": "web"}, "spec": spec})
    path = mig.path("apps/v1", "deployments", "web")
    wait_for(lambda: lab.api.get(path)["status"].get("readyReplicas") == 2, "the replicas")
    lab.api.patch(path, {"spec": {"template": {"metadata": {"annotations": {"version": "2"}}}}})
    extra = wait_for(lambda: holder(lab), "the extra pod to reserve")
    other = namespace(lab, "other-team")
    for name in ("first", "second"):
        other.create(name, MEDIUM)
    other.until_ready("first"), other.until_ready("second")
    assert any(
        f"reserved for pod mig/{extra}" in other.events(n).get(Reason.NO_SLICE_FREE, "") for n in ("first", "second")
    )

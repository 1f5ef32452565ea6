"""The service from outside: its routes, its replicas, and what a tenant can and cannot do."""

import signal
import ssl
from base64 import b64decode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from gresgate.core import names
from gresgate.kube import paths
from gresgate.kube.client import Patch
from gresgate.lab.api import Api, ApiError, pod_path, pods_path
from gresgate.lab.plan import NAMESPACE, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from gresgate.web import MAX_BODY_BYTES
from tests.support.labs import gpu_node, is_untouched, namespace, on, slices_seen

SHAPE = Shape(mig_nodes=2, gpus=2, replicas=2, values={"slurm": {"exemptNamespaces": ["earlier"]}})
SMALL, NEVER = {"1g.10gb": 1}, {"7g.80gb": 3}
RBAC = "/apis/rbac.authorization.k8s.io/v1"
SECRET = paths.named(paths.namespaced("v1", NAMESPACE, "secrets"), "gresgate-tls")
LEASE = paths.named(paths.namespaced("coordination.k8s.io/v1", NAMESPACE, "leases"), "gresgate")


def bundle(lab):
    return b64decode(lab.api.get(paths.named(paths.WEBHOOKS, "gresgate"))["webhooks"][0]["clientConfig"]["caBundle"])


def client(lab, listener, replica=0):
    scheme, trust = (
        "https" if listener == "webhook" else "http",
        ssl.create_default_context(cadata=bundle(lab).decode()),
    )
    return httpx.Client(
        base_url=f"{scheme}://127.0.0.1:{lab.plan.ports[f'{listener}-{replica}']}",
        verify=trust,
        trust_env=False,
        timeout=30,
    )


def bind_role(lab, role, account):
    subject = {"kind": "ServiceAccount", "namespace": "default", "name": account}
    lab.api.create(paths.namespaced("v1", "default", "serviceaccounts"), {"metadata": {"name": account}})
    binding = {"metadata": {"name": account}, "roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]}
    lab.api.create(f"{RBAC}/clusterrolebindings", binding)
    return lab.api.token_for("default", account)


@pytest.fixture(scope="module")
def tenant_api(module_lab):
    rules = [{"apiGroups": [""], "resources": ["pods", "pods/resize", "pods/status", "events"], "verbs": ["*"]}]
    module_lab.api.create(f"{RBAC}/clusterroles", {"metadata": {"name": "tenant"}, "rules": rules})
    token = bind_role(module_lab, "tenant", "tenant")
    api = Api(module_lab.api.write_kubeconfig(module_lab.plan.home / "tenant", token))
    wait_for(lambda: api.answers(paths.PODS), "the tenant's rights")
    return api


@pytest.mark.parametrize(
    ("listener", "route"),
    [("webhook", "/mutate"), ("extender", "/filter"), ("extender", "/bind"), ("extender", "/preempt")],
)
@pytest.mark.parametrize(
    ("body", "status", "saying"),
    [
        (b"{", 400, "truncated"),
        (b"{}", 400, "missing required field"),
        (b"\xff\xfe", 400, "malformed"),
        (b'{"x":' + b"[" * 200_000, 400, "nested too deeply"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "larger than"),
    ],
    ids=["truncated", "empty", "binary", "deep", "large"],
)
def test_a_bad_body_is_refused_with_its_cause(module_lab, listener, route, body, status, saying):
    response = client(module_lab, listener).post(route, content=iter([body]))
    assert (response.status_code, saying in response.json()["detail"]) == (status, True)


def test_the_extender_is_served_on_its_own_listener_alone(lab):
    assert [client(lab, listener).post("/bind", json={}).status_code for listener in ("webhook", "status")] == [
        404,
        404,
    ]


def test_debug_routes_need_an_identity_and_the_role(lab, mig):
    mig.create("pod", NEVER)
    mig.until_waiting("pod", "NeverFits")

    def ask(token, path="/debug/pods"):
        return client(lab, "webhook").get(path, headers={"Authorization": f"Bearer {token}"} if token else {})

    assert [ask(token).status_code for token in ("", "nonsense", lab.api.token_for("default", "default"))] == [
        401,
        401,
        403,
    ]
    reader = bind_role(lab, "gresgate-debug", "reader")
    wait_for(lambda: ask(reader).is_success, "the role to count")
    assert [(pod["pod"]["name"], pod["reason"]) for pod in ask(reader).json()] == [("pod", "NeverFits")]
    assert len(ask(reader, "/debug/nodes").json()) == 2


def test_binds_that_race_on_two_replicas_never_give_a_slice_two_owners(lab, mig):
    """The schedulers are stopped, so that the test can send what two confused ones would."""
    for number in (0, 1):
        lab.processes.find(f"scheduler-{number}").suspend()
    try:
        pods = [mig.create(f"pod-{n}", SMALL) for n in range(28)]
        wait_for(lambda: not any("schedulingGates" in pod["spec"] for pod in mig.pods()), "all to be released")
        extenders = [client(lab, "extender", number) for number in (0, 1)]

        def bind(n):
            asked = {
                "PodName": f"pod-{n}",
                "PodNamespace": "mig",
                "PodUID": pods[n]["metadata"]["uid"],
                "Node": "mig-0",
            }
            return extenders[n % 2].post("/bind", json=asked).json().get("Error", "")

        with ThreadPoolExecutor(28) as threads:
            assert Counter(threads.map(bind, range(28))) == {"": 14, "gresgate: no room for 1g.10gb": 14}
    finally:
        for number in (0, 1):
            lab.processes.find(f"scheduler-{number}").resume()
    running = [mig.until_ready(f"pod-{n}") for n in range(28)]
    assert len({(pod["spec"]["nodeName"], slices_seen(pod)["main"]) for pod in running}) == 28


def test_an_allocation_whose_bind_never_landed_is_swept_after_the_pod_is_fenced(lab, mig):
    pod = mig.create("pod", SMALL, **on("nowhere"))
    mig.until_waiting("pod", "NoCarvingNode")
    place = {"gpu": gpu_node(lab, "mig-0")["status"]["gpus"][0]["uuid"], "profile": "1g.10gb", "start": 0, "size": 1}
    owner = {
        "pod": {"namespace": "mig", "name": "pod", "uid": pod["metadata"]["uid"]},
        "containers": ["main"],
        "claim": "c",
        "attempt": "1",
    }
    lab.api.patch(paths.named(paths.GPU_NODES, "mig-0"), {"spec": {"allocations": [place | owner]}})
    wait_for(lambda: not gpu_node(lab, "mig-0")["spec"]["allocations"], "the sweep")
    assert names.TOUCHED in mig.pod("pod")["metadata"]["annotations"]


def test_a_leader_that_is_told_to_end_hands_over(lab, mig):
    leader = lab.api.get(LEASE)["spec"]["holderIdentity"]
    lab.processes.stop(leader, signal.SIGTERM)
    assert lab.api.get(LEASE)["spec"].get("holderIdentity") != leader
    mig.create("pod", NEVER)
    mig.until_waiting("pod", "NeverFits")
    lab.start("gresgate")


def test_a_replica_that_is_told_to_end_has_its_clients_reconnect_and_works_on_meanwhile(lab):
    leader = lab.api.get(LEASE)["spec"]["holderIdentity"]
    with client(lab, "webhook", leader.removeprefix("gresgate-")) as kept, ThreadPoolExecutor(1) as pool:
        assert "connection" not in kept.get("/readyz").headers
        ending = pool.submit(lab.processes.stop, leader, signal.SIGTERM)
        try:
            wait_for(lambda: kept.get("/readyz").headers.get("connection") == "close", "the word to reconnect")
            renewed = lab.api.get(LEASE)["spec"]["renewTime"]
            wait_for(lambda: lab.api.get(LEASE)["spec"]["renewTime"] != renewed, "its loops to go on")
            assert lab.api.get(LEASE)["spec"]["holderIdentity"] == leader
            assert kept.get("/readyz").is_success  # on a new connection, as from a Service that lags
        finally:
            ending.result()
            lab.start("gresgate")


def test_while_gresgate_is_down_other_pods_start_and_running_ones_stay(lab, mig, hpc):
    mig.create("running", SMALL)
    mig.until_ready("running")
    lab.stop("gresgate")
    for user in (mig, hpc):
        user.create("plain", {"cpu": 1})
        user.until_ready("plain")
    with pytest.raises(ApiError, match="failed calling webhook"):
        mig.create("slice", SMALL)
    lab.start("gresgate")
    assert all(is_untouched(mig, name) for name in ("running", "plain"))


def test_pods_that_ran_before_their_namespace_was_managed_are_not_touched(lab):
    user = namespace(lab, "earlier", managed=False)
    user.create("old", {"gpu": 1})
    version = user.until_ready("old")["metadata"]["resourceVersion"]
    lab.api.patch("/api/v1/namespaces/earlier", {"metadata": {"labels": {names.MANAGED: "true"}}})
    lab.stop("gresgate")
    lab.start("gresgate")
    user.create("new", SMALL)
    user.until_ready("new")
    assert user.pod("old")["metadata"]["resourceVersion"] == version


def test_replicas_agree_on_one_new_ca_and_serve_it_without_a_restart(lab, mig):
    old = bundle(lab)
    lab.api.patch(SECRET, {"data": None})
    wait_for(lambda: bundle(lab) != old, "a new CA")

    def serves(replica):
        with suppress(httpx.ConnectError):
            return client(lab, "webhook", replica).get("/healthz").is_success

    wait_for(lambda: serves(0) and serves(1), "both replicas to serve it")
    assert bundle(lab) == b64decode(lab.api.get(SECRET)["data"]["ca.crt"])
    wait_for(
        lambda: (
            lab.api.http.post(
                pods_path("mig"), json={"metadata": {"name": "pod"}, "spec": {"containers": [container(SMALL)]}}
            ).is_success
        ),
        "admission",
    )


def test_a_tenant_cannot_remove_the_gate_or_change_our_marks_or_resize(tenant_api):
    user = User(tenant_api, "hpc")
    user.create("holder", {"gpu": 2, "cpu": 1})
    user.until_ready("holder")
    user.create("pod", {"gpu": 1}, {names.JOB: str(user.job_of("holder"))}, {names.GRANTED_NODE: "hpc-0"})
    user.until_waiting("pod", "SlurmPending")
    assert user.job_of("pod") != user.job_of("holder")
    forgeries = [
        ("", {"spec": {"schedulingGates": None}}),
        ("", {"metadata": {"labels": {names.JOB: "1"}}}),
        ("", {"metadata": {"annotations": {names.NEEDS_JOB: None}}}),
        ("/status", {"metadata": {"annotations": {names.GRANTED_NODE: "hpc-0"}}}),
    ]
    for subresource, patch in forgeries:
        with pytest.raises(ApiError, match="by gresgate alone"):
            tenant_api.patch(pod_path("hpc", "pod") + subresource, patch)
    with pytest.raises(ApiError, match="cannot be resized"):
        tenant_api.patch(
            pod_path("hpc", "holder") + "/resize", {"spec": {"containers": [container({"cpu": 9})]}}, Patch.STRATEGIC
        )
    assert tenant_api.patch(pod_path("hpc", "pod"), {"metadata": {"labels": {"own": "label"}}})["metadata"]["labels"][
        "own"
    ]


def test_a_tenant_cannot_borrow_a_claim_pose_as_a_daemon_set_or_use_our_scheduler_elsewhere(tenant_api):
    user = User(tenant_api, "mig")
    claim = user.create("victim", SMALL)["spec"]["resourceClaims"][0]["resourceClaimName"]
    with pytest.raises(ApiError, match="another pod's slice"):
        user.create("thief", {}, resourceClaims=[{"name": "loot", "resourceClaimName": claim}])
    with pytest.raises(ApiError, match="serves only namespaces"):
        User(tenant_api, "default").create("outsider", SMALL, schedulerName=names.SCHEDULER)
    with pytest.raises(ApiError, match="neither mirror pods"):
        mirrored = {"kubernetes.io/config.mirror": "1"}
        user.create("mirror", SMALL, {}, mirrored, schedulerName=names.SCHEDULER, nodeName="mig-0")
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "x", "uid": "1", "controller": True}
    pod = {"metadata": {"name": "poser", "ownerReferences": [owner]}, "spec": {"containers": [container({"gpu": 1})]}}
    assert tenant_api.create(pods_path("hpc"), pod, dryRun="All")["spec"]["schedulingGates"]


def test_an_agent_reports_only_on_its_own_node(lab):
    agent = Api(
        lab.api.write_kubeconfig(lab.plan.home / "agent", lab.api.token_for(NAMESPACE, "gresgate-agent", "mig-0"))
    )
    with pytest.raises(ApiError, match="only on its own node"):
        agent.patch(f"{paths.GPU_NODES}/mig-1/status", {"status": {"problem": "forged"}})
    with pytest.raises(ApiError, match="forbidden"):
        agent.patch(f"{paths.GPU_NODES}/mig-0", {"spec": {"allocations": []}})


def test_watches_resume_after_the_api_server_restarts(lab, mig):
    lab.processes.stop("apiserver")
    lab.processes.start("apiserver")
    lab.processes.wait_for("apiserver", lambda: lab.api.answers("/readyz"))
    mig.create("pod", NEVER)
    mig.until_waiting("pod", "NeverFits")

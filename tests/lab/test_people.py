"""Two people in one namespace, each as their own Slurm user, under real slurmdbd."""

import json

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.lab.api import Api, ApiError, pod_path
from gresgate.lab.plan import PEOPLE_NAMESPACE, PEOPLE_QOS, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container
from tests.support.labs import gresgate, is_untouched, pods_of, priority_class, ready_pods_of

pytestmark = pytest.mark.long

HUB = f"system:serviceaccount:{PEOPLE_NAMESPACE}:hub"
TENANT = {"delegates": [HUB], "contact": "the help desk", "qos": [PEOPLE_QOS, "normal"]}
TENANT["priorityClasses"] = {"spare": {"qos": "normal"}}
SHAPE = Shape(
    mig_nodes=0,
    slurm_mig_nodes=1,
    gpus=4,
    slurm="real",
    accounting=True,
    values={"slurm": {"tenants": {PEOPLE_NAMESPACE: TENANT}}},
)
GPU, SLICE = {"gpu": 1}, {"1g.10gb": 1}
POD = {"containers": [container(GPU)]}


@pytest.fixture
def alice(lab):
    return User(Api(lab.plan.kubeconfig_of("alice")), PEOPLE_NAMESPACE)


@pytest.fixture
def bob(lab):
    return User(Api(lab.plan.kubeconfig_of("bob")), PEOPLE_NAMESPACE)


@pytest.fixture
def admin(lab):
    return User(lab.api, PEOPLE_NAMESPACE)


def service_account(lab, admin, name):
    lab.api.create(admin.path("v1", "serviceaccounts"), {"metadata": {"name": name}})
    subject = {"kind": "ServiceAccount", "name": name, "namespace": PEOPLE_NAMESPACE}
    binding = {"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": "edit"}, "subjects": [subject]}
    lab.api.create(admin.path("rbac.authorization.k8s.io/v1", "rolebindings"), binding)
    kubeconfig = lab.api.write_kubeconfig(lab.plan.home / name, lab.api.token_for(PEOPLE_NAMESPACE, name))
    user = User(Api(kubeconfig), PEOPLE_NAMESPACE)
    wait_for(lambda: user.api.answers(user.path("v1", "pods")), "its role")
    return user


def runs_as(user, slurm, name):
    return slurm.job(user.until(name, "get a job", lambda: user.job_of(name)))["user_name"]


def only_pod(user, app, but=()):
    return wait_for(lambda: min(set(pods_of(user, app)) - set(but), default=None), f"a pod of {app}")


def test_two_people_are_limited_and_billed_apart(lab, alice, bob):
    run = lab.real_slurm.accounting.run
    run("sacctmgr -i modify user alice set GrpTRES=gres/gpu=1")
    alice.create("first", GPU)
    alice.until_ready("first")
    alice.create("second", GPU)
    alice.until_waiting("second", Reason.SLURM_PENDING, "AssocGrpGRES")
    for name, limits in (("own", GPU | {"gpu": 2}), ("slice", SLICE)):
        bob.create(name, limits)
        bob.until_ready(name)
    assert sorted(run("squeue -h -u alice -o %j").split()) == ["people/first", "people/second"]
    assert "alice" in gresgate(lab, "explain", "second", "-n", PEOPLE_NAMESPACE).stdout

    lab.real_slurm.command("scancel", "--user=alice", "--state=RUNNING")
    alice.until_gone("first")
    alice.until_ready("second")
    assert is_untouched(bob, "own")
    run("sacctmgr -i modify user alice set GrpTRES=gres/gpu=-1")

    def bill():
        rows = (line.split("|") for line in run("sacct -aXnP -o User,JobName,AllocTRES").splitlines())
        return {(user, job, tres) for user, job, all_ in rows for tres in all_.split(",") if tres.startswith("gres/")}

    expected = {
        ("alice", "people/first", "gres/gpu=1"),
        ("alice", "people/second", "gres/gpu=1"),
        ("bob", "people/own", "gres/gpu=2"),
        ("bob", "people/slice", "gres/mig=1"),
    }
    wait_for(lambda: bill() >= expected, "sacct to show each pod under its person")


def test_a_person_cancels_their_own_pod_and_not_anothers(alice, slurm):
    alice.create("pod", GPU)
    alice.until_ready("pod")
    slurm.scancel(alice.job_of("pod"), "bob")
    assert slurm.state(alice.job_of("pod")) == "RUNNING"
    slurm.scancel(alice.job_of("pod"), "alice")
    alice.until_gone("pod")


def test_the_pods_of_a_workload_run_as_the_person_who_made_it(alice, bob, slurm):
    alice.create_deployment("web", POD)
    bob.create_job("train", POD)
    template = {"metadata": {"labels": {"app": "nightly"}}, "spec": POD | {"restartPolicy": "Never"}}
    schedule = {"schedule": "* * * * *", "concurrencyPolicy": "Forbid", "jobTemplate": {"spec": {"template": template}}}
    bob.api.create(bob.path("batch/v1", "cronjobs"), {"metadata": {"name": "nightly"}, "spec": schedule})
    assert runs_as(alice, slurm, first := only_pod(alice, "web")) == "alice"
    bob.api.patch(bob.path("apps/v1", "deployments", "web"), {"spec": {"replicas": 2}})
    assert runs_as(alice, slurm, only_pod(alice, "web", but=[first])) == "alice"
    trained = wait_for(lambda: [p for p in bob.pods() if p["metadata"]["name"].startswith("train")], "the Job's pod")
    assert runs_as(bob, slurm, trained[0]["metadata"]["name"]) == "bob"
    assert runs_as(bob, slurm, min(wait_for(lambda: pods_of(bob, "nightly"), "the CronJob's pod", 75))) == "bob"


def test_nobody_takes_anothers_name_by_annotation_copy_or_owner_reference(alice, bob, slurm):
    with pytest.raises(ApiError, match="bob runs as bob, and may not name 'alice'"):
        bob.create("named", GPU, annotations={names.USER: "alice"})
    with pytest.raises(ApiError, match="may not name 'alice'"):
        bob.create_deployment("named", POD, annotations={names.USER: "alice"})
    bob.create("forged", GPU, annotations={names.RECORDED_USER: "alice"})
    assert runs_as(bob, slurm, "forged") == "bob"

    hers = alice.create_deployment("web", POD)
    original = alice.until_ready(only_pod(alice, "web"))
    metadata = {key: original["metadata"][key] for key in ("annotations", "ownerReferences")}
    metadata["ownerReferences"][0]["controller"] = False  # or the ReplicaSet would release it
    bob.api.create(bob.path("v1", "pods"), {"metadata": metadata | {"name": "copy"}, "spec": POD})
    assert runs_as(bob, slurm, "copy") == "bob"

    spec = json.loads(json.dumps(hers["spec"]).replace('"web"', '"stolen"'))
    bob.api.create(bob.path("apps/v1", "deployments"), {"metadata": {"name": "stolen"}, "spec": spec})
    assert runs_as(bob, slurm, only_pod(bob, "stolen")) == "bob"


def test_whoever_changes_a_template_runs_it_and_a_running_pod_stays_its_makers(alice, bob, slurm):
    alice.create_deployment("web", POD)
    (first,) = wait_for(lambda: ready_pods_of(alice, "web"), "her pod")
    image = [{"op": "replace", "path": "/spec/containers/0/image", "value": "his"}]
    with pytest.raises(ApiError, match="only alice, as whom it runs, may change"):
        bob.api.patch(pod_path(PEOPLE_NAMESPACE, first), image, "application/json-patch+json")
    with pytest.raises(ApiError):
        bob.api.patch(pod_path(PEOPLE_NAMESPACE, first), {"metadata": {"annotations": {names.RECORDED_USER: "bob"}}})
    image[0]["path"] = "/spec/template/spec/containers/0/image"
    bob.api.patch(bob.path("apps/v1", "deployments", "web"), image, "application/json-patch+json")
    assert runs_as(bob, slurm, only_pod(bob, "web", but=[first])) == "bob"


def test_a_stranger_is_refused_at_once_and_told_whom_to_ask(lab, admin):
    stranger = service_account(lab, admin, "stranger")
    for make in (lambda: stranger.create("pod", GPU), lambda: stranger.create_deployment("web", POD)):
        with pytest.raises(ApiError, match="has no Slurm user in namespace people; ask the help desk"):
            make()
    stranger.create("plain", {"cpu": 1})
    stranger.until_ready("plain")


def test_a_hub_names_its_user_but_never_root(lab, admin, slurm):
    hub = service_account(lab, admin, "hub")
    hub.create("notebook", SLICE, annotations={names.USER: "alice"})
    assert runs_as(hub, slurm, "notebook") == "alice"
    for name in ("root", "daemon", "carol"):
        with pytest.raises(ApiError, match=f"may not name '{name}'"):
            hub.create("other", SLICE, annotations={names.USER: name})


def test_a_priority_class_stands_for_a_qos(lab, alice, slurm):
    alice.create("usual", GPU)
    alice.create("spare", GPU, **priority_class(lab, "spare", -10))
    for name, qos in (("usual", PEOPLE_QOS), ("spare", "normal")):
        alice.until_ready(name)
        assert slurm.job(alice.job_of(name))["qos"] == qos

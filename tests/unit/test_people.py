"""Who is which Slurm user, and what the webhook records of it."""

import pytest
from pydantic import ValidationError

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.slurm.people import People, Request
from gresgate.core.slurm.tenants import Tenant
from gresgate.lab.user import container
from gresgate.webhook.people import recorded_on_workload

JOB_CONTROLLER = "system:serviceaccount:kube-system:job-controller"
USERS = {"*@example.edu": "*", "*@lab.example.edu": "lab-*", "guest@example.edu": "visitor", "*": "*"}
PEOPLE = People("team", Tenant(users=USERS), reserved=("slurmadm", "k8s-loans"))


@pytest.mark.parametrize(
    ("sender", "user"),
    [
        ("alice@example.edu", "alice"),
        ("alice@lab.example.edu", "lab-alice"),
        ("guest@example.edu", "visitor"),
        *((f"{name}@example.edu", "") for name in ("root", "ROOT", "0", "slurm", "slurmadm", "k8s-loans", "a b", "-o")),
        ("root@elsewhere", ""),
        ("system:serviceaccount:team:default", ""),
        ("system:anonymous", ""),
    ],
)
def test_a_name_maps_by_the_closest_entry_and_never_to_an_admin(sender, user):
    assert PEOPLE.user_of(sender) == user


@pytest.mark.parametrize(
    ("tenant", "why"),
    [
        ({}, "user is missing"),
        ({"users": {"alice": "root"}}, "root or to a uid"),
        ({"users": {"alice": "*"}}, "none in its key"),
        ({"users": {"alice": "alice"}, "isolation": "User"}, "choose MCS or Node"),
        ({"user": "a", "qos": ["low"], "priorityClasses": {"urgent": {"qos": "high"}}}, "may not use"),
    ],
)
def test_a_tenant_that_cannot_be_safe_is_refused(tenant, why):
    with pytest.raises(ValidationError, match=why):
        Tenant.model_validate(tenant)


def test_a_controller_hands_on_only_a_user_that_the_tenant_still_has():
    people = People("team", Tenant(users={"alice": "alice"}))
    assert people.user_for(Request(JOB_CONTROLLER, recorded="alice")) == "alice"
    with pytest.raises(Invalid, match="'bob' is no longer a Slurm user"):
        people.user_for(Request(JOB_CONTROLLER, recorded="bob"))
    with pytest.raises(Invalid, match="older than `users`"):
        people.user_for(Request(JOB_CONTROLLER))
    with_default = People("team", Tenant(user="k8s", users={"alice": "alice"}))
    assert with_default.user_for(Request(JOB_CONTROLLER)) == "k8s"


def job_set(user="", command="train", **spec):
    pod = {"containers": [container({"gpu": 1}) | {"command": [command]}]}
    template = {"metadata": {"annotations": {names.RECORDED_USER: user} if user else {}}, "spec": pod}
    jobs = [{"template": {"spec": {"template": template}}}]
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "spec": {"replicatedJobs": jobs, **spec}}


@pytest.mark.parametrize(
    ("new", "old", "people", "user"),
    [
        (job_set("alice"), {}, PEOPLE, "bob"),
        (job_set("alice", "steal"), job_set("alice"), PEOPLE, "bob"),
        (job_set("alice", suspend=True), job_set("alice"), PEOPLE, "alice"),
        (job_set("carol"), job_set("alice"), PEOPLE, "alice"),
        (job_set(), job_set("alice"), PEOPLE, "alice"),
        (job_set("alice"), {}, None, None),
    ],
    ids=["copied", "rewritten", "suspended", "forged", "applied again", "planted before the tenant has users"],
)
def test_a_template_records_whoever_decided_what_it_runs(new, old, people, user):
    (job,) = recorded_on_workload(new, old, "bob", people).manifest["spec"]["replicatedJobs"]
    assert job["template"]["spec"]["template"]["metadata"]["annotations"].get(names.RECORDED_USER) == user


def train_job(*users):
    forged = ({"template": {"metadata": {"annotations": {names.RECORDED_USER: user}}}} for user in users)
    patches = [{"manager": f"example.com/{n}", "trainingRuntimeSpec": spec} for n, spec in enumerate(forged)]
    return {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "spec": {"runtimePatches": patches}}


@pytest.mark.parametrize(("people", "users"), [(PEOPLE, [None, "bob"]), (None, [None])])
def test_a_train_job_passes_on_its_maker_and_no_forged_user(people, users):
    stored = recorded_on_workload(train_job("alice"), {}, "bob", people).manifest
    templates = (patch["trainingRuntimeSpec"]["template"] for patch in stored["spec"]["runtimePatches"])
    assert [template["metadata"]["annotations"].get(names.RECORDED_USER) for template in templates] == users
    assert recorded_on_workload(stored, stored, "carol", people).manifest == stored


def test_a_train_jobs_user_replaces_that_of_its_runtimes_author():
    owner = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "name": "it", "controller": True}
    made = job_set("alice") | {"metadata": {"annotations": {names.RECORDED_USER: "bob"}, "ownerReferences": [owner]}}
    (job,) = recorded_on_workload(made, {}, JOB_CONTROLLER, PEOPLE).manifest["spec"]["replicatedJobs"]
    assert job["template"]["spec"]["template"]["metadata"]["annotations"] == {names.RECORDED_USER: "bob"}

"""Tenants and the token, edited in the files of a service that keeps running."""

import pytest
import yaml

from gresgate.core import names
from gresgate.lab.api import ApiError
from gresgate.lab.plan import TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.inventory import token
from tests.support.labs import is_untouched, let_slurm_be_polled, namespace

SHAPE = Shape(mig_nodes=0, gpus=4, values={"slurm": {"tenants": {"late": {"user": TENANT_USER}}}})
GPU = {"gpu": 1}


@pytest.fixture
def config(lab):
    file = lab.plan.home / "gresgate.yaml"
    usual, started = file.read_text(), lab.processes.find("gresgate-0")
    yield file
    file.write_text(usual)
    wait_for(lambda: not lab.metric("gresgate_edit_refused"), "the usual tenants")
    assert lab.processes.find("gresgate-0") == started


def with_tenant(text, name, tenant):
    settings = yaml.safe_load(text)
    tenants = settings["slurm"]["tenants"] | {name: tenant}
    settings["slurm"]["tenants"] = {key: value for key, value in tenants.items() if value}
    return yaml.safe_dump(settings)


def refusal(user, **options):
    """Tries a GPU pod. One that is let in must have been given a job."""
    try:
        pod = user.create("trial", GPU, **options)
    except ApiError as error:
        return str(error)
    assert names.NEEDS_JOB in pod["metadata"]["annotations"]
    user.delete("trial")
    user.until_gone("trial")
    return ""


def test_a_tenant_is_removed_added_and_changed_with_no_pod_slipping_through(lab, config, slurm):
    user, usual = namespace(lab, "late"), config.read_text()
    user.create("old", GPU)
    user.until_ready("old")
    config.write_text(with_tenant(usual, "late", None))
    wait_for(lambda: "has given the pod no job" in refusal(user), "the tenant to go", 10)
    config.write_text(with_tenant(usual, "late", {"user": TENANT_USER, "partitions": ["grace"]}))
    wait_for(lambda: not refusal(user), "the tenant to be back", 10)
    user.create("new", GPU)
    user.until_ready("new")
    assert slurm.job(user.job_of("new"))["partition"] == "grace"
    assert is_untouched(user, "old")


@pytest.mark.parametrize("damage", [lambda text: text.replace("tenants", "tenant"), lambda text: "", lambda text: "{"])
def test_a_bad_edit_is_refused_and_the_last_good_one_stays(lab, config, hpc, damage):
    config.write_text(damage(config.read_text()))
    wait_for(lambda: lab.metric("gresgate_edit_refused", part="tenants"), "the refusal", 10)
    hpc.create("pod", GPU)
    hpc.until_ready("pod")


def test_a_token_file_that_is_spoilt_leaves_the_last_token_in_use_until_it_is_renewed(lab, hpc):
    let_slurm_be_polled(lab, 1)
    lab.plan.slurm_token.write_text("scontrol: error: no such user")
    wait_for(lambda: lab.metric("gresgate_edit_refused", part="token"), "the refusal", 10)
    hpc.create("pod", GPU)
    hpc.until_ready("pod")
    lab.plan.slurm_token.write_text(token(lab.plan, seconds=86400))
    wait_for(lambda: not lab.metric("gresgate_edit_refused", part="token"), "the new token", 10)

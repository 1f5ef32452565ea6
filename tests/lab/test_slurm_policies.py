"""Pods on a real Slurm that has a site's rules: a job_submit plugin, a Prolog, private jobs and a rate limit."""

import asyncio
import subprocess

import pytest
import yaml

from gresgate.config import SlurmSettings
from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.api import ApiError, pod_path
from gresgate.lab.plan import TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.slurm.rest import RestSlurm
from tests.support.labs import is_untouched, let_slurm_be_polled, namespace, patch_node
from tests.support.slurm import placeholder_sleeps

pytestmark = pytest.mark.long

TENANTS = {
    "misspelt": {"user": "no-such-user"},
    "leaving": {"user": "sys"},
    "sized": {"user": TENANT_USER, "defaultMemory": "3Gi", "maxPriority": 100},
}
SHAPE = Shape(mig_nodes=0, slurm_nodes=2, gpus=16, slurm="real", values={"slurm": {"tenants": TENANTS}})
GPU = {"gpu": 1}
RULES = """
JobSubmitPlugins=lua
Prolog={folder}/prolog
PrologFlags=Alloc
PrivateData=jobs
SlurmctldParameters=rl_enable,rl_log_freq=0
"""
PLUGIN = """
function slurm_job_submit(job, partitions, uid)
    if job.name == "hpc/forbidden" then return slurm.ERROR end
    if job.name == "hpc/endless" then return slurm.ESLURM_MISSING_TIME_LIMIT end
    if job.name == "hpc/rewritten" then job.comment = "cost centre 7" end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
PROLOG = "#!/bin/sh\nwhile [ -e {folder}/busy ]; do /bin/sleep 0.1; done\n"
FIRST_SCRIPT = """#!/bin/sh
trap 'ended=1' TERM
trap 'gone=1' USR1
until [ "$ended" ] && [ "$gone" ]; do sleep 60 & wait $!; done
"""
POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"


@pytest.fixture(scope="module", autouse=True)
def rules(module_lab):
    folder, daemons = module_lab.real_slurm.folder, [f"slurmd-{node.name}" for node in SHAPE.slurm_members]
    module_lab.stop("slurmctld")
    with (folder / "slurm.conf").open("a") as configuration:
        configuration.write(RULES.format(folder=folder))
    for name, text in {"job_submit.lua": PLUGIN, "prolog": PROLOG.format(folder=folder)}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    module_lab.start("slurmctld")
    for daemon in daemons:
        module_lab.processes.stop(daemon)
        module_lab.processes.start(daemon)
    module_lab.real_slurm.wait_until_ready()


def running(user, name, limits=GPU, **options):
    user.create(name, limits, **options)
    user.until_ready(name)
    return user.job_of(name)


def submits(lab):
    return lab.metric("gresgate_slurm_calls_total", call="submit")


def until_state(slurm, job, state):
    wait_for(lambda: slurm.state(job) == state, f"job {job} to be {state}")


def test_a_failed_pods_job_fails_with_its_exit_code(lab, hpc, slurm):
    job = running(hpc, "pod", restartPolicy="Never")
    wait_for(lambda: placeholder_sleeps(lab, job), "the script to start")
    lab.fail_pod("hpc", "pod")
    until_state(slurm, job, "FAILED")
    assert slurm.job(job)["exit_code"]["return_code"]["number"] == 137


def test_a_placeholder_of_the_first_release_is_cancelled_when_its_pod_has_finished(lab, hpc, slurm):
    newer = running(hpc, "pod", restartPolicy="Never")
    lab.stop("gresgate")
    older = slurm.sbatch("", TENANT_USER, script=FIRST_SCRIPT, comment=slurm.job(newer)["comment"])
    wait_for(lambda: placeholder_sleeps(lab, older), "the script to start")
    lab.fail_pod("hpc", "pod")
    stored = {"labels": {names.JOB: str(older)}, "annotations": {names.RUN: None}}
    lab.api.patch(pod_path("hpc", "pod"), {"metadata": stored})
    hpc.until("pod", "fail", lambda: hpc.pod("pod")["status"]["phase"] == "Failed")
    lab.start("gresgate")
    until_state(slurm, older, "CANCELLED")


@pytest.mark.parametrize(
    ("name", "words"), [("forbidden", "job_submit plugin"), ("endless", "Time limit specification required")]
)
def test_a_plugins_refusal_is_shown_and_tried_less_and_less_often(lab, hpc, name, words):
    before = submits(lab)
    hpc.create(name, GPU)
    hpc.until_waiting(name, "SlurmRefused", words)
    let_slurm_be_polled(lab, 8)
    assert submits(lab) - before <= 3


def test_a_pod_whose_comment_a_plugin_replaces_has_one_job_that_ends_with_it(lab, hpc, slurm):
    job = running(hpc, "rewritten")
    assert (slurm.job(job)["comment"], slurm.live_jobs()) == ("cost centre 7", [job])
    lab.stop("gresgate")
    hpc.delete("rewritten")
    hpc.until_gone("rewritten")
    lab.start("gresgate")
    until_state(slurm, job, "CANCELLED")


def test_a_pod_waits_for_its_nodes_prolog(lab, hpc):
    (busy := lab.real_slurm.folder / "busy").touch()
    try:
        hpc.create("pod", GPU)
        hpc.until_waiting("pod", "SlurmPending", "RUNNING (Prolog)")
        let_slurm_be_polled(lab)
        assert not hpc.node_of("pod")
    finally:
        busy.unlink()
    hpc.until_ready("pod")


def test_polling_private_jobs_does_not_count_against_their_users_rate_limit(lab, hpc):
    log = lab.processes.logs / "slurmctld.log"
    for n in range(16):
        hpc.create(f"pod-{n}", GPU)
    for n in range(16):
        hpc.until_ready(f"pod-{n}")
    before, reads = log.stat().st_size, lab.metric("gresgate_slurm_calls_total", call="job")
    wait_for(lambda: lab.metric("gresgate_slurm_calls_total", call="job") > reads + 50, "more reads than the limit")
    assert "rate limit exceeded" not in log.read_text(errors="replace")[before:]
    assert all(is_untouched(hpc, f"pod-{n}") for n in range(16))


def test_bytes_that_are_not_utf_8_in_a_strangers_job_or_drain_change_nothing(lab, hpc, slurm):
    def scontrol(*words):
        subprocess.run([lab.real_slurm.programs / "scontrol", *words], env=lab.real_slurm.environment, check=True)

    async def read(job):
        async with RestSlurm(SlurmSettings(url=lab.plan.slurm_url, token_file=lab.plan.slurm_token)) as client:
            return await client.job(job)

    stranger = slurm.sbatch("", hold=True)
    scontrol("update", f"job={stranger}", b"comment=caf\xe9")
    scontrol("update", "node=hpc-1", "state=drain", b"reason=caf\xe9")
    lab.stop("gresgate")
    lab.start("gresgate")
    running(hpc, "pod")
    assert asyncio.run(read(stranger)).states == ("PENDING",)
    scontrol("update", f"job={stranger}", "comment=")
    scontrol("update", "node=hpc-1", "state=undrain", "reason=none")


def test_a_misspelt_user_is_named_on_the_pod_and_leaves_no_job(lab, slurm):
    user = namespace(lab, "misspelt")
    user.create("pod", GPU)
    user.until_waiting("pod", "SlurmRefused", "does not know user 'no-such-user'")
    user.delete("pod")
    wait_for(lambda: not slurm.live_jobs(), "its job to be cancelled")


def test_a_pod_gets_its_tenants_default_memory_and_the_priority_that_it_asks_for(lab, slurm):
    user = namespace(lab, "sized")
    plain = slurm.job(running(user, "plain", annotations={names.SETTINGS_PREFIX + "priority": "77"}))
    modest = slurm.job(running(user, "modest", GPU | {"memory": "1Gi"}))
    assert [job["memory_per_node"]["number"] for job in (plain, modest)] == [3072, 1024]
    assert plain["priority"]["number"] == 77


def test_a_policy_that_denies_the_label_costs_one_job_and_is_named(lab, hpc, slurm):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}
    check = {"expression": "object.metadata.name != 'frozen'", "message": "this pod may not change"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    binding = {"policyName": "frozen", "validationActions": ["Deny"]}
    for path, spec in ((POLICIES, policy), (BINDINGS, binding)):
        lab.api.create(path, {"metadata": {"name": "frozen"}, "spec": spec})

    def is_denied():
        try:
            lab.api.patch(pod_path("default", "frozen"), {"metadata": {"labels": {"a": "b"}}})
        except ApiError:
            return True

    namespace(lab, "default", managed=False).create("frozen", {"cpu": 1})
    wait_for(is_denied, "the policy to apply")
    before = submits(lab)
    hpc.create("frozen", GPU)
    hpc.until_waiting("frozen", "JobLabelRefused", "this pod may not change")
    wait_for(lambda: not slurm.live_jobs(), "the job to be cancelled")
    let_slurm_be_polled(lab, 6)
    assert submits(lab) - before == 1
    lab.api.delete(paths.named(BINDINGS, "frozen"))
    hpc.until_ready("frozen")


def test_the_jobs_of_a_removed_tenant_end_with_their_pods(lab, slurm):
    user = namespace(lab, "leaving")
    jobs = {name: running(user, name) for name in ("early", "late")}
    lab.stop("gresgate")
    file = lab.plan.home / "gresgate.yaml"
    settings = yaml.safe_load(file.read_text())
    del settings["slurm"]["tenants"]["leaving"]
    file.write_text(yaml.safe_dump(settings))
    user.delete("early")
    user.until_gone("early")
    lab.start("gresgate")
    until_state(slurm, jobs["early"], "CANCELLED")
    assert is_untouched(user, "late")
    user.delete("late")
    until_state(slurm, jobs["late"], "CANCELLED")


def test_a_drain_outlives_its_deleted_node_and_leaves_no_reason_once_it_is_lifted(lab, slurm):
    node = lab.api.find(path := paths.named(paths.NODES, "hpc-1"))
    patch_node(lab, "hpc-1", {"spec": {"unschedulable": True}})
    wait_for(lambda: "DRAIN" in slurm.node("hpc-1")["state"], "the drain")
    lab.api.delete(path)
    let_slurm_be_polled(lab)
    assert "DRAIN" in slurm.node("hpc-1")["state"]
    lab.api.create(paths.NODES, node | {"metadata": {"name": "hpc-1", "labels": node["metadata"]["labels"]}})
    wait_for(lambda: "DRAIN" not in slurm.node("hpc-1")["state"], "the undrain")
    assert set(lab.real_slurm.command("sinfo", "-h", "-nhpc-1", "-o%E").split()) == {"none"}

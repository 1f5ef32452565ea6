"""Pods under real slurmdbd, set up and looked at with the commands of docs/slurm-setup.md."""

import json
import time
from base64 import b64decode
from datetime import datetime

import pytest

from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.errors import LabError
from gresgate.lab.plan import NAMESPACE, SLURM_USER, TENANT_USER, Shape
from gresgate.lab.processes import output_of, wait_for
from tests.support.labs import gresgate, is_untouched, let_slurm_be_polled, namespace, running_lab
from tests.support.slurm_manual import example

pytestmark = pytest.mark.long

GPU, SLICE = {"gpu": 1}, {"3g.40gb": 1}
TENANTS = {"newcomers": {"user": "bob", "accounts": ["hpc"]}}


@pytest.fixture(scope="module", params=["trixie", "forky"])
def module_lab(request, tmp_path_factory):
    """Its nodes are the manual's: one with eight whole H100s, and one with eight that are carved."""
    slurm = {"slurm": "real", "slurm_suite": request.param, "accounting": True}
    shape = Shape(mig_nodes=0, slurm_mig_nodes=1, gpus=8, values={"slurm": {"tenants": TENANTS}}, **slurm)
    with running_lab(tmp_path_factory, shape) as lab:
        yield lab


@pytest.fixture
def set_limits(lab):
    def run(gpus=8, slices=56):
        lab.real_slurm.accounting.run(example('modify user "$user"'), user=TENANT_USER, gpus=gpus, slices=slices)

    yield run
    run()


def sacct(lab, pod):
    """The pod's one row in the manual's listing, once it has ended."""

    def rows():
        listing = lab.real_slurm.accounting.run(example("sacct -X").strip() + " -P", user=TENANT_USER)
        header, *lines = (line.split("|") for line in listing.splitlines())
        jobs = (dict(zip(header, line, strict=True)) for line in lines)
        return [job for job in jobs if job["JobName"] == f"hpc/{pod}" and job["End"] != "Unknown"]

    (row,) = wait_for(rows, f"sacct to show the end of {pod}", 90)
    return row


def gres_in(row):
    return {tres for tres in row["AllocTRES"].split(",") if tres.startswith("gres/")}


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("request_", "tight", "raised"),
    [(GPU, {"gpus": 1}, {"gpus": 2}), (SLICE, {"slices": 5}, {"slices": 6})],
    ids=["gpus", "slices"],
)
def test_a_pod_over_a_limit_waits_until_another_ends_or_the_limit_is_raised(hpc, set_limits, request_, tight, raised):
    set_limits(**tight)
    hpc.create("first", request_)
    hpc.until_ready("first")
    for name in ("second", "third"):
        hpc.create(name, request_)
        hpc.until_waiting(name, Reason.SLURM_PENDING, "AssocGrpGRES")
    hpc.delete("first")
    hpc.until_ready("second")
    hpc.until_waiting("third", Reason.SLURM_PENDING, "AssocGrpGRES")
    assert not hpc.node_of("third")
    set_limits(**raised)
    hpc.until_ready("third")


def test_a_pod_with_no_association_is_refused_with_a_command_that_lets_it_start(lab, slurm):
    newcomer = namespace(lab, "newcomers")
    newcomer.create("pod", GPU)
    message = newcomer.until_waiting("pod", Reason.SLURM_REFUSED, "Invalid account")
    assert slurm.live_jobs() == []
    lab.real_slurm.accounting.run(message[message.index("sacctmgr") :] + " -i")
    newcomer.until_ready("pod")
    job = slurm.job(newcomer.job_of("pod"))
    assert (job["user_name"], job["account"]) == ("bob", "hpc")


def test_sacct_shows_each_pod_with_its_gpus_and_how_it_ended(lab, hpc, slurm):
    hpc.create("succeeded", {"gpu": 2}, annotations={"lab.gresgate.io/run-seconds": "3"})
    for name, limits in {"failed": SLICE, "deleted": GPU, "scancelled": {"1g.10gb": 1}}.items():
        hpc.create(name, limits, restartPolicy="Never")
        hpc.until_ready(name)
    lab.fail_pod("hpc", "failed")
    hpc.delete("deleted")
    slurm.scancel(hpc.job_of("scancelled"))
    rows = {name: sacct(lab, name) for name in ("succeeded", "failed", "deleted", "scancelled")}
    assert {name: (gres_in(row), row["State"].split()[0]) for name, row in rows.items()} == {
        "succeeded": ({"gres/gpu=2"}, "COMPLETED"),
        "failed": ({"gres/mig=3"}, "FAILED"),
        "deleted": ({"gres/gpu=1"}, "CANCELLED"),
        "scancelled": ({"gres/mig=1"}, "CANCELLED"),
    }
    killed = "9:0" if lab.plan.shape.slurm_suite == "trixie" else "137:0"  # the sacct of 24.11 takes off 128
    assert (rows["succeeded"]["ExitCode"], rows["failed"]["ExitCode"]) == ("0:0", killed)


def test_sacct_charges_the_time_that_a_pod_ran_and_not_the_time_that_it_waited(lab, hpc, set_limits):
    set_limits(gpus=0)
    hpc.create("timed", GPU, annotations={"lab.gresgate.io/run-seconds": "5"})
    hpc.until_waiting("timed", Reason.SLURM_PENDING, "AssocGrpGRES")
    let_slurm_be_polled(lab)
    allowed = int(time.time())
    set_limits(gpus=1)
    started = seconds(hpc.until_ready("timed")["status"]["containerStatuses"][0]["state"]["running"]["startedAt"])
    row = sacct(lab, "timed")
    finished = seconds(hpc.pod("timed")["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"])
    assert allowed <= seconds(row["Start"]) <= started < finished <= seconds(row["End"]) <= finished + 5


def test_pods_run_start_and_end_while_slurmdbd_is_down_and_are_recorded_afterwards(lab, hpc, slurm):
    for name, limits in {"lasting": SLICE, "ending": GPU}.items():
        hpc.create(name, limits)
        hpc.until_ready(name)
    lab.stop("slurmdbd")
    try:
        let_slurm_be_polled(lab)
        hpc.create("starting", GPU)
        hpc.until_ready("starting")
        lab.real_slurm.command("scancel", hpc.job_of("ending"))
        hpc.until_gone("ending")
        lab.stop("gresgate")
        lab.start("gresgate")
        hpc.delete("starting")
        wait_for(lambda: slurm.live_jobs() == [hpc.job_of("lasting")], "the deleted pod's job to end")
    finally:
        lab.start("slurmdbd")
    assert [gres_in(sacct(lab, name)) for name in ("ending", "starting")] == [{"gres/gpu=1"}] * 2
    assert is_untouched(hpc, "lasting") and slurm.state(hpc.job_of("lasting")) == "RUNNING"


def test_sbatch_is_refused_slices_and_still_gets_gpus_and_a_carved_nodes_cpus(lab, slurm):
    def sbatch(options):
        return int(lab.real_slurm.command("sbatch", "--uid=alice", "--parsable", "-D/", "-o/dev/null", *options))

    with pytest.raises(LabError, match="AssocMaxGRESPerJob"):
        sbatch(["--gres=mig:7", "--wrap=sleep 600"])
    jobs = [sbatch([option, "--wrap=sleep 600"]) for option in ("--gres=gpu:1", "--nodelist=hpc-mig-0")]
    wait_for(lambda: all(slurm.state(job) == "RUNNING" for job in jobs), "alice's other jobs to run")


def test_the_manuals_command_stores_a_token_that_acts_for_tenants_and_renews_it(lab):
    def stored():
        command = example("scontrol token").replace("username=slurm", f"username={SLURM_USER}")
        home = {"HOME": str(lab.plan.home)}
        output_of("sh", "-ec", f'. "$HOME/env"; {command}', environment=home)
        secret = lab.api.get(paths.named(paths.namespaced("v1", NAMESPACE, "secrets"), "slurm-token"))
        return b64decode(secret["data"]["token"]).decode()

    first = stored()
    renewed = wait_for(lambda: (token := stored()) != first and token, "a later token")
    (path := lab.plan.home / "renewed").write_text(renewed)
    done = gresgate(lab, "doctor", "-o", "json", f"--slurm-token-file={path}")
    passed = [finding["message"] for finding in json.loads(done.stdout)["findings"] if finding["result"] == "ok"]
    assert "Valid for 29 more days" in passed and any(message.startswith("hpc: Slurm took") for message in passed)


def test_the_labs_nodes_and_slurmrestd_are_the_manuals(lab):
    def in_the_lab(block):
        block = block.replace("gpu01", "hpc-0").replace("gpu02", "hpc-mig-0")
        block = block.replace("/dev/", f"{lab.real_slurm.folder}/devices/")
        return [set(line.split()) for line in block.splitlines() if not line.startswith("#")]

    for name in ("slurm.conf", "gres.conf"):
        lines = in_the_lab((lab.real_slurm.folder / name).read_text())
        assert all(any(printed <= line for line in lines) for printed in in_the_lab(example(f"# {name}")))
    variable, _, *options, _ = example("slurmrestd -a").split()
    process = lab.processes.find("slurmrestd")
    assert process.cmdline()[1:-1] == options and variable == f"SLURM_JWT={process.environ()['SLURM_JWT']}"

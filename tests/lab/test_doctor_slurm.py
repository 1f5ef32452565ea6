"""doctor's checks of Slurm, on real daemons. They need no Kubernetes."""

import asyncio
import re
from contextlib import contextmanager

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gresgate.commands.doctor.slurm import slurm
from gresgate.config import SlurmSettings
from gresgate.core.durations import UNLIMITED
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.core.objects.records import Metadata
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.lab.plan import KILL_WAIT_SECONDS, LOAN_USER, SHARED_USER, SLURM_USER, TENANT_USER, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.inventory import token
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.slurm.programs import why_no_real_slurm
from gresgate.lab.startup import lay_out
from gresgate.slurm import trial
from gresgate.slurm.api import SlurmError
from gresgate.slurm.rest import RestSlurm
from gresgate.slurm.transport import Transport
from tests.support.doctor import shared_record
from tests.support.slurm_manual import example
from tests.support.tiers import require

pytestmark = pytest.mark.long

NODES = [
    Node.of(msgspec.convert({"metadata": {"name": name, "uid": name, "resourceVersion": "1"}}, NodeManifest))
    for name in ("hpc-0", "hpc-mig-0", "shared-0")
]
CARVED = GpuNode(Metadata("hpc-mig-0"), GpuNodeSpec(carve=True))
LOANS = {"user": LOAN_USER}


@contextmanager
def slurm_alone(tmp_path_factory, **shape):
    require("real Slurm", why_no_real_slurm())
    lab = Lab(lay_out(tmp_path_factory.mktemp("slurm"), Shape(slurm="real", slurm_mig_nodes=1, **shape)))
    try:
        lab.real_slurm.launch()
        lab.real_slurm.wait_until_ready()
        yield lab
    finally:
        lab.down()


@pytest.fixture(scope="module", params=["trixie", pytest.param("forky", marks=pytest.mark.long)])
def accounted(request, tmp_path_factory):
    with slurm_alone(tmp_path_factory, accounting=True, slurm_suite=request.param) as lab:
        yield lab


@pytest.fixture(scope="module", params=["trixie", "forky"])
def lending(request, tmp_path_factory):
    with slurm_alone(tmp_path_factory, accounting=True, slurm_suite=request.param, shared_nodes=1, gpus=4) as lab:
        yield lab


@pytest.fixture
def plain(tmp_path_factory):
    with slurm_alone(tmp_path_factory) as lab:
        yield lab


def settings_of(lab, **settings):
    own = {"url": lab.plan.slurm_url, "token_file": lab.plan.slurm_token, "user": SLURM_USER}
    return SlurmSettings(**own | {"kill_wait_seconds": KILL_WAIT_SECONDS} | settings)


@pytest.fixture
def doctor(monkeypatch):
    """Gives the findings of one tenant by check. No trial job may be left, nor have run."""

    def run(lab, scontrol=True, settings={}, **tenant):  # noqa: B006
        async def findings():
            tenants, records = {"team": {"user": TENANT_USER} | tenant}, [CARVED]
            if lab.plan.shape.shared_nodes:
                tenants["shared"] = {"user": SHARED_USER, "whole_gpus": "Agent"}
                records.append(shared_record())
            return [finding async for finding in slurm(settings_of(lab, tenants=tenants, **settings), NODES, records)]

        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(lab.real_slurm.programs) if scontrol else "")
            for name, value in lab.real_slurm.environment.items():
                patch.setenv(name, value)
            found = asyncio.run(findings())
        assert all(finding.fix for finding in found if finding.result != "ok")
        jobs = lab.real_slurm.command("squeue", "-h", "-tall", f"-n{trial.NAME}", "-o%T/%N")
        assert set(jobs.split()) <= {"CANCELLED/", "DEADLINE/"}
        each_tenants = 2 * lab.plan.shape.shared_nodes  # slurm-tenant and slurm-memory
        assert len({finding.check for finding in found}) + each_tenants == len(found), found
        return {finding.check: finding for finding in sorted(found, key=lambda finding: finding.result != "ok")}

    return run


def not_ok(found):
    return {check: finding.result for check, finding in found.items() if finding.result != "ok"}


@contextmanager
def changed(lab, change, undo):
    lab.real_slurm.accounting.run(change)
    try:
        yield
    finally:
        lab.real_slurm.accounting.run(undo)


def reconfigure(lab, drop, add=""):
    conf = lab.real_slurm.folder / "slurm.conf"
    conf.write_text(re.sub(rf"^{drop}.*\n", "", conf.read_text(), flags=re.M) + add)
    lab.real_slurm.stop("slurmctld")
    lab.real_slurm.start("slurmctld")
    lab.real_slurm.wait_until_ready()


def test_the_manuals_set_up_passes_every_check(accounted, doctor):
    found = doctor(accounted, accounts=["hpc"], qos=["pods"], partitions=["k8s", "high"])
    assert not_ok(found) == {}
    assert found.keys() >= {"slurm-tenant", "slurm-memory", "slurm-sbatch-mig", "slurm-accounting", "slurm-kill-wait"}


def test_slurm_conf_is_read_over_rest_where_that_is_served_and_else_skipped(accounted, doctor):
    found = doctor(accounted, scontrol=False, settings={"kill_wait_seconds": 30}, isolation="MCS")
    unread = {"slurm-tuning": "skipped", "slurm-accounting": "skipped"}
    read = {"slurm-kill-wait": "failure"}
    assert not_ok(found) == (read if accounted.plan.shape.slurm_suite == "forky" else unread)


def test_isolation_by_mcs_fails_where_slurm_has_no_such_plugin(plain, doctor):
    assert doctor(plain, isolation="MCS")["slurm-mcs"].result == "failure"


def test_a_misspelt_user_is_named(accounted, doctor):
    finding = doctor(accounted, user="k8s-reserch")["slurm-tenant"]
    assert finding.result == "failure" and "k8s-reserch" in finding.message and "slurm.tenants.team.user" in finding.fix


def test_a_misspelt_user_is_named_though_slurm_without_accounting_takes_its_job(plain, doctor):
    finding = doctor(plain, user="k8s-reserch")["slurm-tenant"]
    assert finding.result == "failure" and "k8s-reserch" in finding.message and "slurm.tenants.team.user" in finding.fix


@pytest.mark.parametrize(
    ("tenant", "undo"),
    [
        ({"accounts": ["hpc", "science"]}, f"sacctmgr -i delete user {TENANT_USER} Account=science"),
        ({"qos": ["pods", "normal"]}, f"sacctmgr -i modify user {TENANT_USER} set QOS-=normal"),
    ],
    ids=["account", "qos"],
)
def test_the_fix_for_an_account_or_qos_that_the_user_lacks_works(accounted, doctor, tenant, undo):
    finding = doctor(accounted, **tenant)["slurm-tenant"]
    assert finding.result == "failure"
    with changed(accounted, re.search(r"`(sacctmgr .*?)`", finding.fix)[1] + " -i", undo):
        wait_for(lambda: doctor(accounted, **tenant)["slurm-tenant"].result == "ok", "the fix to work")


@pytest.mark.parametrize(
    ("change", "undo", "result"),
    [
        ("AllowGroups=alice", "AllowGroups=ALL", "failure"),
        ("AllowAccounts=science", "AllowAccounts=ALL", "failure"),
        ("AllowQos=normal", "AllowQos=ALL", "failure"),
        ("State=DOWN", "State=UP", "warning"),
        ("MaxTime=60", "MaxTime=INFINITE", "warning"),
    ],
)
def test_a_partition_that_takes_a_job_and_never_runs_it_is_named(accounted, doctor, change, undo, result):
    with changed(accounted, *(f"scontrol update PartitionName=high {setting}" for setting in (change, undo))):
        finding = doctor(accounted, partitions=["k8s", "high"], time_limit="4:00:00")["slurm-tenant"]
    assert finding.result == result and "partition high" in finding.message


def test_a_time_limit_that_slurm_refuses_is_named(accounted, doctor):
    change, undo = "MaxWall=60 Flags+=DenyOnLimit", "MaxWall=-1 Flags-=DenyOnLimit"
    with changed(accounted, *(f"sacctmgr -i modify qos pods set {setting}" for setting in (change, undo))):
        within, over = (doctor(accounted, time_limit=limit)["slurm-tenant"] for limit in ("1:00:00", "4:00:00"))
    assert (within.result, over.result) == ("ok", "failure") and "slurm.tenants.team.timeLimit" in over.fix


@pytest.mark.parametrize("limit", [None, "UNLIMITED", "30d"])
def test_a_trials_deadline_does_not_fail_a_tenant_whose_jobs_last_longer(accounted, doctor, limit):
    with changed(accounted, *(f"scontrol update PartitionName=k8s DefaultTime={time}" for time in (600, "INFINITE"))):
        assert doctor(accounted, time_limit=limit)["slurm-tenant"].result == "ok"


def test_a_tenant_that_may_not_take_slices_is_told_how_to(accounted, doctor):
    finding = doctor(accounted, user="alice")["slurm-tenant"]
    assert finding.result == "warning" and "modify user alice set MaxTRESPerJob=gres/mig=" in finding.fix


def test_one_user_who_can_take_slices_with_sbatch_is_found(accounted, doctor):
    with changed(accounted, *(f"sacctmgr -i modify user bob set MaxTRESPerJob=gres/mig={n}" for n in (7, -1))):
        finding = doctor(accounted)["slurm-sbatch-mig"]
    assert finding.result == "warning" and "bob" in finding.message


def test_a_limit_that_refuses_nothing_is_not_called_proven(accounted, doctor):
    with changed(accounted, *(f"sacctmgr -i modify qos normal set Flags{sign}=DenyOnLimit" for sign in "-+")):
        finding = doctor(accounted)["slurm-sbatch-mig"]
    assert finding.result == "skipped" and "DenyOnLimit" in finding.fix


def test_a_token_that_cannot_act_as_the_tenant_fails(accounted, doctor, tmp_path):
    (tmp_path / "token").write_text(token(accounted.plan, "alice"))
    found = doctor(accounted, settings={"token_file": tmp_path / "token"})
    assert found["slurm-tenant"].result == "failure" and "SlurmUser" in found["slurm-tenant"].fix


def test_an_outage_of_slurmdbd_is_named_and_nothing_untried_is_ok(accounted, doctor):
    accounted.real_slurm.stop("slurmdbd")
    try:
        found = doctor(accounted)
    finally:
        accounted.real_slurm.start("slurmdbd")
    assert not_ok(found) == {"slurm-partitions": "failure", "slurm-tenant": "skipped"}
    assert "slurmdbd" in found["slurm-partitions"].fix


def test_a_prolog_that_pods_cannot_wait_for_is_warned_of(accounted, doctor):
    assert "slurm-prolog" not in doctor(accounted)
    over_rest = accounted.plan.shape.slurm_suite == "forky"
    try:
        for flags, result in {"": "warning", "PrologFlags=Alloc,NoHold": "warning", "PrologFlags=Alloc": "ok"}.items():
            reconfigure(accounted, drop="Prolog", add=f"Prolog=/bin/true\n{flags}\n")
            assert doctor(accounted, scontrol=not over_rest)["slurm-prolog"].result == result, flags
    finally:
        reconfigure(accounted, drop="Prolog")


def test_the_manuals_partition_keeps_sbatch_from_slices_without_accounting(plain, doctor):
    assert not_ok(doctor(plain)) == {"slurm-sbatch-mig": "warning"}
    lines = example("AllowGroups").replace("gpu01", "hpc-0").replace("gpu02", "hpc-mig-0")
    reconfigure(plain, drop="PartitionName", add=lines.replace("k8s-pods", TENANT_USER))
    assert not_ok(doctor(plain, partitions=["gpu", "slices"])) == {}
    for partition in ("gpu", "slices"):
        with pytest.raises(LabError, match=r"node configuration is not available|group not permitted"):
            Operator(plain.plan).sbatch("mig:7", "mail", partition=partition)


def test_a_site_that_requires_a_time_limit_is_told_where_to_set_it(plain, doctor):
    reconfigure(plain, drop="JobSubmitPlugins", add="JobSubmitPlugins=require_timelimit\n")
    finding = doctor(plain)["slurm-tenant"]
    assert finding.result == "failure" and "slurm.tenants.team.timeLimit" in finding.fix
    assert doctor(plain, time_limit="4:00:00")["slurm-tenant"].result == "ok"


def test_a_pod_that_would_take_all_of_a_nodes_memory_is_warned_of(plain, doctor):
    reconfigure(plain, drop="DefMemPerCPU")
    assert doctor(plain)["slurm-memory"].result == "warning"
    assert doctor(plain, default_memory="8Gi")["slurm-memory"].result == "ok"
    reconfigure(plain, drop="DefMemPerCPU", add="DefMemPerGPU=1000\n")
    assert doctor(plain, mig="Static")["slurm-memory"].result == "ok"
    assert doctor(plain)["slurm-memory"].result == "warning", "it does not cover slices"


def test_the_manuals_set_up_for_sharing_passes_every_check(lending, doctor):
    found = doctor(lending, settings={"loans": LOANS | {"account": "loans", "qos": "pods", "partition": "k8s"}})
    assert not_ok(found) == {}
    assert found.keys() >= {"slurm-epilog", "slurm-autodetect", "slurm-file-order", "slurm-loans", "slurm-loan-time"}


@pytest.mark.parametrize(
    ("loans", "fix"),
    [
        ({"user": "k8s-lons"}, "slurm.loans.user"),
        ({"account": "hpc"}, f"sacctmgr add user {LOAN_USER} Account=hpc"),
        ({"qos": "normal"}, f"sacctmgr modify user {LOAN_USER} set QOS+=normal"),
        ({"partition": "nowhere"}, "slurm.loans.partition"),
    ],
)
def test_a_loan_that_slurm_refuses_is_named_with_its_fix(lending, doctor, loans, fix):
    finding = doctor(lending, settings={"loans": LOANS | loans})["slurm-loans"]
    assert (finding.result, fix in finding.fix) == ("failure", True)


@pytest.mark.parametrize(
    ("command", "change", "undo"),
    [
        ("scontrol update PartitionName=k8s", "MaxTime=600", "MaxTime=INFINITE"),
        ("sacctmgr -i modify qos pods set", "MaxWall=600", "MaxWall=-1"),
        (f"sacctmgr -i modify user {LOAN_USER} set", "MaxWall=600", "MaxWall=-1"),
        ("sacctmgr -i modify qos normal set MaxWall=600; scontrol update PartitionName=k8s", "QoS=normal", "QoS="),
    ],
    ids=["partition", "qos", "association", "partitions-qos"],
)
def test_a_loan_that_asks_for_more_time_than_slurm_gives_is_named(lending, doctor, command, change, undo):
    with changed(lending, f"{command} {change}", f"{command} {undo}"):
        unlimited, within = (
            doctor(lending, settings={"loans": LOANS | limit})["slurm-loans"] for limit in ({}, {"time_limit": 600})
        )
    assert (unlimited.result, within.result) == ("failure", "ok") and "slurm.loans.timeLimit" in unlimited.fix


def test_a_missing_epilog_and_a_short_timeout_are_read_from_slurm(lending, doctor):
    over_rest, own = lending.plan.shape.slurm_suite == "forky", f"Epilog={lending.plan.runtime}/epilog\n"
    cases = {"": "failure", f"{own}PrologEpilogTimeout=60\n": "warning", own: "ok"}
    for lines, result in cases.items():
        reconfigure(lending, drop="(Epilog=|PrologEpilogTimeout)", add=lines)
        assert doctor(lending, not over_rest, {"loans": LOANS})["slurm-epilog"].result == result, lines


async def interrupted_trial(lab, minutes=1):
    class Interrupted(Transport):
        async def call(self, name, method, *rest):
            if method == "DELETE":
                raise SlurmError("the connection broke")
            return await super().call(name, method, *rest)

    with pytest.raises(SlurmError, match="broke"):
        await trial.try_job(Interrupted(settings_of(lab)), trial.Request(TENANT_USER, minutes=minutes))
    return max(Operator(lab.plan).live_jobs())


async def test_a_trial_that_is_never_cancelled_is_held_has_a_deadline_and_is_not_the_services(plain):
    job_id = await interrupted_trial(plain)
    async with RestSlurm(settings_of(plain)) as service:
        assert (await service.job(job_id)).tag is None
    job = Operator(plain.plan).job(job_id)
    assert (job["job_state"], job["state_reason"]) == (["PENDING"], "JobHeldUser")
    assert job["deadline"]["number"] - job["submit_time"]["number"] == pytest.approx(
        trial.DEADLINE_SECONDS + 60, abs=30
    )


async def test_slurm_itself_ends_a_trial_that_is_never_cancelled(plain, monkeypatch):
    monkeypatch.setattr(trial, "DEADLINE_SECONDS", 5)
    jobs = [await interrupted_trial(plain, minutes) for minutes in (0, 240, UNLIMITED)]
    wait_for(lambda: set(map(Operator(plain.plan).state, jobs)) == {"DEADLINE"}, "their deadlines to end them", 150)


async def test_a_slurm_without_job_states_is_told_which_version_to_get(tmp_path):
    async def ping(_request):
        return web.json_response({"meta": {"slurm": {"release": "23.11.4"}}})

    old = web.Application()
    old.router.add_get("/slurm/v0.0.40/ping/", ping)
    (tmp_path / "key").write_bytes(b"k" * 32)
    async with TestServer(old, host="127.0.0.1") as server:
        settings = SlurmSettings(url=str(server.make_url("")), key_file=tmp_path / "key")
        failure, *rest = [finding async for finding in slurm(settings, NODES, ())]
    assert failure.result == "failure" and "23.11.4" in failure.message and "23.11.5" in failure.fix
    assert [finding.result for finding in rest] == ["skipped"]

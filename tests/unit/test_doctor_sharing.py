"""What doctor says of nodes that are shared GPU by GPU, from their records and from Slurm's files."""

import pytest
from msgspec.structs import replace

from gresgate.commands.doctor import slurm_tuning, trial
from gresgate.commands.doctor.sharing import sharing
from gresgate.commands.doctor.slurm_gres_conf import gres_conf
from gresgate.commands.doctor.slurm_loans import loan_settings
from gresgate.commands.doctor.slurm_nodes import common_nodes
from gresgate.commands.doctor.slurm_setup import Setup
from gresgate.config import Settings, SlurmSettings
from gresgate.core.mig.gpu_node import Loan, LoanState, SlurmGpus
from gresgate.core.objects.gres import parse_gres
from gresgate.core.objects.node import Node
from gresgate.core.objects.records import Metadata
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolSpec
from gresgate.core.pools.provision import Provision
from gresgate.core.slurm.nodes import NodeMap, SlurmNode
from gresgate.lab.source import EPILOG
from tests.support.doctor import STARTED, shared_record

AGENT = {"team": {"user": "team", "wholeGpus": "Agent"}}
SWAPPED = (1, 0, 2, 3)


def slurm_settings(**settings):
    return SlurmSettings.model_validate({"backend": "pyslurm"} | settings)


def faults(findings):
    findings = [finding for finding in findings if finding.result != "ok"]
    assert all(finding.fix for finding in findings)
    return findings


def examine(*records, pools=(), tenants=AGENT, **settings):
    return list(
        sharing(Settings(installation="test", slurm=slurm_settings(tenants=tenants), **settings), pools, records)
    )


def with_gpu(record, **changes):
    first, *others = record.status.gpus
    return replace(record, status=replace(record.status, gpus=(replace(first, **changes), *others)))


def setup_of(record, gres="gpu:4,mig:28", states=()):
    nodes = NodeMap({record.key: SlurmNode(record.key, frozenset(states), parse_gres(gres))}, [Node(record.key)])
    return Setup(slurm_settings(), nodes, {}, {}, {record.key: record})


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the findings of a gres.conf by check."""
    (tmp_path / "slurm.conf").write_text("ClusterName=Site\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    def findings(text, record=None, cluster="site", **node):
        (tmp_path / "gres.conf").write_bytes(text.encode())
        return {finding.check: finding for finding in gres_conf(setup_of(record or shared_record(), **node), cluster)}

    return findings


def results(found):
    return [finding.result for finding in found.values()]


def test_a_healthy_node_passes_every_check_and_a_cluster_without_one_gets_none():
    assert [(f.check, f.result) for f in examine(shared_record())] == [
        (check, "ok") for check in ("whole-gpus", "gpu-mode", "gpu-order", "slurm-fence")
    ]
    assert examine(tenants={"team": {"user": "team"}}) == []


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (GpuPoolSpec(mig="Dynamic", whole_gpus="Agent"), "mig: OnDemand"),
        (GpuPoolSpec(whole_gpus="Agent", provision=Provision("GKE", (), (), 1)), "move provision"),
        (GpuPoolSpec(mig="OnDemand", provision=Provision("GKE", (), (), 1)), "move provision"),
    ],
)
def test_a_pool_that_is_not_served_fails(spec, words):
    (finding,) = faults(examine(shared_record(), pools=[GpuPool(Metadata("odd"), spec)]))
    assert (finding.result, "GpuPool odd" in finding.message, words in finding.fix) == ("failure", True, True)


def test_a_namespace_needs_a_node_on_its_own_side_of_slurm():
    outside = shared_record(in_slurm=False, slurm=None)
    (tenant,) = faults(examine(outside, whole_gpu_namespaces=["other"]))
    (other,) = faults(examine(shared_record(), whole_gpu_namespaces=["other"]))
    assert "in Slurm, so team get" in tenant.message and "outside Slurm, so other get" in other.message


@pytest.mark.parametrize(
    ("changes", "ran_since", "result"),
    [
        ({"epilog_tried_since": STARTED}, 0, "failure"),
        ({"epilog_tried_since": STARTED}, STARTED - 9, "failure"),
        ({"epilog_tried_since": STARTED - 9}, STARTED - 9, "warning"),
        ({"on_demand": False}, 0, "warning"),
        ({"slurm": SlurmGpus(4, "PCI")}, 0, "warning"),
    ],
    ids=["tried", "gone-since-a-reconfigure", "not-yet-tried-again", "whole-gpus-alone", "external"],
)
def test_a_node_without_proof_of_the_fence_is_named(changes, ran_since, result):
    (finding,) = faults(examine(shared_record(ran_since=ran_since, **changes), shared_record("other")))
    assert (finding.check, finding.result, "shared-0" in finding.message) == ("slurm-fence", result, True)


@pytest.mark.parametrize(
    ("record", "words"),
    [(shared_record(minors=SWAPPED), "set gpuOrder"), (shared_record(slurm=SlurmGpus(3, "PCI", STARTED)), "counts 3")],
)
def test_a_doubt_about_the_order_fails(record, words):
    (finding,) = faults(examine(record))
    assert (finding.check, finding.result, words in finding.fix) == ("gpu-order", "failure", True)


@pytest.mark.parametrize(
    ("changes", "gpu", "expected"),
    [
        ({}, {"whole": False, "fixed": "it is in use"}, ["failure"]),
        ({"loans": (Loan("GPU-0", 7, "uid", "attempt", "boot", LoanState.OPEN),)}, {"whole": False}, []),
        ({"loans": (Loan("GPU-1", 7, "uid", "attempt", "boot", LoanState.OPEN),)}, {"whole": False}, ["failure"]),
        ({"in_slurm": False}, {"whole": False}, []),
        ({"in_slurm": False, "on_demand": False}, {"whole": False}, ["warning"]),
        ({}, {"fixed": "it needs a reset"}, ["warning"]),
        ({"on_demand": False}, {"fixed": "it needs a reset"}, []),
    ],
)
def test_a_gpu_in_a_mode_that_nothing_explains_is_named(changes, gpu, expected):
    found = faults(examine(with_gpu(shared_record(**changes), **gpu), tenants={}))
    assert [finding.result for finding in found] == expected
    assert all("GPU 0 of shared-0" in f.message and gpu.get("fixed", "") in f.message for f in found)


@pytest.mark.parametrize(
    ("loans", "tenant", "result"),
    [
        (None, {}, "failure"),
        ({}, {}, "ok"),
        ({"timeLimit": "4h"}, {"timeLimit": "4h"}, "failure"),
        ({"timeLimit": "4h"}, {"timeLimit": "4h", "mig": "Static"}, "ok"),
        ({"timeLimit": "4h"}, {"timeLimit": "1h"}, "warning"),
        ({"timeLimit": "4h"}, {"timeLimit": "1h", "maxTimeLimit": "3h"}, "ok"),
    ],
)
def test_loans_must_be_set_and_outlast_the_tenants_jobs(loans, tenant, result):
    loans = loans if loans is None else {"user": "loans"} | loans
    settings = slurm_settings(loans=loans, tenants={"team": {"user": "team"} | tenant})
    assert [finding.result for finding in loan_settings(settings, ["shared-0"])] == [result]
    assert list(loan_settings(settings, [])) == []


@pytest.mark.parametrize(
    ("configuration", "result"),
    [
        ({}, "skipped"),
        ({"KillWait": "30"}, "failure"),
        ({"Epilog": "(null)"}, "failure"),
        ({"Epilog": "/e", "PrologEpilogTimeout": "65534"}, "ok"),
        ({"Epilog": "/e", "PrologEpilogTimeout": "60"}, "warning"),
        ({"Epilog": "/e", "PrologEpilogTimeout": "60", "EpilogTimeout": "300"}, "ok"),
        ({"Epilog": "/e", "EpilogTimeout": "120 sec"}, "warning"),
    ],
)
def test_slurm_conf_needs_an_epilog_and_time_for_it(configuration, result):
    assert [finding.result for finding in slurm_tuning.epilog(configuration, ["shared-0"])] == [result]
    assert list(slurm_tuning.epilog(configuration, [])) == []


def test_the_bound_that_doctor_assumes_is_the_epilogs():
    assert f"GRESGATE_FENCE_SECONDS:-{slurm_tuning.EPILOG_SECONDS}}}" in EPILOG.read_text()


@pytest.mark.parametrize(("changes", "expected"), [({}, ["slurm-mcs"]), ({"wholeGpus": "Agent"}, [])])
def test_a_tenant_of_the_agents_needs_no_isolation(changes, expected):
    settings = slurm_settings(tenants={"team": {"user": "team", "isolation": "MCS"} | changes})
    found = slurm_tuning.tuning({"KillWait": "30", "SchedulerParameters": "batch_sched_delay=0"}, settings)
    assert [finding.check for finding in faults(found)] == expected


@pytest.mark.parametrize(
    ("gres", "on_demand", "expected"),
    [
        ("gpu:4,mig:28", True, []),
        ("gpu:4", True, ["failure"]),
        ("gpu:4", False, []),
        ("gpu:3,mig:28", True, ["warning"]),
    ],
)
def test_a_lending_node_needs_both_kinds_of_gres(gres, on_demand, expected):
    assert [f.result for f in faults(common_nodes(setup_of(shared_record(on_demand=on_demand), gres)))] == expected


@pytest.mark.parametrize(
    "text",
    [
        "Name=gpu File=/dev/nvidia[0-3]",
        '\ufeff# GPUs\r\nnodename=shared-[0-9] name=gpu \\\r\n  file="/dev/nvidia[0-3]" # AutoDetect=nvml\r\n\r\n',
        "AutoDetect=nvml\nNodeName=shared-0 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]\n",
        "NodeName=shared-0 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]\nAutoDetect=nvml\n",
        "NodeName=n AutoDetect=nvml\nName=gpu File=/dev/nvidia[0,1]\nName=mig\nName=gpu File=/dev/nvidia[2-3]",
    ],
)
def test_a_gres_conf_that_lists_the_gpus_passes_however_it_is_written(read, text):
    assert results(read(text)) == ["ok", "ok"]


def test_an_included_file_counts_and_one_that_includes_itself_is_not_read(read, tmp_path):
    (tmp_path / "more.conf").write_text("AutoDetect=nvml\n")
    assert read("Include more.conf\n")["slurm-autodetect"].result == "failure"
    assert results(read("Include gres.conf\n")) == ["skipped", "skipped"]


def test_autodetect_fails_only_a_lending_node(read):
    assert results(read("AutoDetect=nvml")) == ["failure", "ok"]
    assert results(read("AutoDetect=nvml", shared_record(on_demand=False))) == ["ok"]
    assert results(read("NodeName=other Name=gpu File=/dev/nvidia[0-3]")) == ["warning", "skipped"]


def test_another_clusters_files_and_an_external_node_are_not_judged(read):
    found = read("AutoDetect=nvml", cluster="other")
    assert results(found) == ["skipped", "skipped"] and "cannot be seen" in found["slurm-autodetect"].message
    assert read("AutoDetect=nvml", states=["EXTERNAL"]) == {}


@pytest.mark.parametrize(
    ("text", "order", "fix"),
    [
        ("Name=gpu File=/dev/nvidia[0-3]", "DeviceFile", ""),
        ("Name=gpu File=/dev/nvidia[0-3]", "PCI", "Set gpuOrder: DeviceFile"),
        ("Name=gpu File=/dev/nvidia[1,0,2-3]", "PCI", ""),
        ("AutoDetect=nvml", "PCI", ""),
        ("AutoDetect=nvml", "DeviceFile", "Set gpuOrder: PCI"),
        ("Name=gpu File=/dev/nvidia[3,0-2]", "DeviceFile", "ascending order"),
        ("Name=gpu File=/dev/nvidia[1-4]", "DeviceFile", "ascending order"),
    ],
)
def test_the_order_of_the_files_must_be_the_pools(read, text, order, fix):
    finding = read(text, shared_record(minors=SWAPPED, slurm=SlurmGpus(4, order, STARTED)))["slurm-file-order"]
    assert (finding.result, fix in finding.fix) == ("failure" if fix else "ok", True)


def test_slurm_counts_type_by_type_in_the_order_of_slurm_conf(read):
    text = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]"
    assert read(text, gres="gpu:a:2,gpu:b:2")["slurm-file-order"].result == "ok"
    assert read(text, gres="gpu:b:2,gpu:a:2")["slurm-file-order"].result == "failure"


def test_a_trial_pod_goes_through_each_of_the_agents_paths():
    tenants = AGENT | {"plugin": {"user": "plugin", "mig": "Static"}}
    settings = Settings(installation="test", slurm=slurm_settings(tenants=tenants), whole_gpu_namespaces=["other"])
    records = [shared_record(), shared_record("outside", in_slurm=False, on_demand=False)]
    assert list(trial._paths(settings, ["team", "plugin", "other"], [], records)) == [
        ("team", "nvidia.com/gpu"),
        ("team", "nvidia.com/mig-1g.10gb"),
        ("other", "nvidia.com/gpu"),
    ]

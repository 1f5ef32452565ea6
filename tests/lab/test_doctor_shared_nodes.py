"""doctor on a lab with a shared node of real Slurm, as its administrator runs it."""

import json
import time

import pytest

from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import gresgate
from tests.support.shared_nodes import GPU, HURRIED, NODE, SMALL, run

pytestmark = pytest.mark.long

SHAPE = Shape(slurm_nodes=1, shared_nodes=1, gpus=2, slurm="real", values={"slurm": HURRIED})
WITHOUT_ACCOUNTING = {"slurm-sbatch-mig": "warning"}


@pytest.fixture
def doctor(lab, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", lab.real_slurm.environment["SLURM_CONF"])
    monkeypatch.setenv("PATH", str(lab.real_slurm.programs), prepend=":")
    return lambda *options: json.loads(gresgate(lab, "doctor", "-o", "json", *options).stdout)["findings"]


def not_ok(findings):
    return {finding["check"]: finding["result"] for finding in findings if finding["result"] != "ok"}


def test_a_whole_gpu_pod_and_a_loan_raise_no_alarm(doctor, shared):
    run(shared, {"train": GPU, "notebook": SMALL})
    found = doctor()
    assert not_ok(found) == WITHOUT_ACCOUNTING
    checks = {"gpu-mode", "gpu-order", "slurm-fence", "slurm-epilog", "slurm-autodetect", "slurm-loans"}
    assert {finding["check"] for finding in found} >= checks


def test_trial_pods_get_a_whole_gpu_and_a_slice_of_the_shared_node(doctor):
    found = doctor("--run-pods=any")
    ran = [finding["message"].split(",")[0] for finding in found if finding["message"].startswith("A pod in shared")]
    assert not_ok(found) == WITHOUT_ACCOUNTING
    assert ran == [f"A pod in shared with nvidia.com/{name} ran on {NODE}" for name in ("gpu", "mig-1g.10gb")]


def test_a_node_whose_epilog_is_gone_is_doubted_and_fails_once_a_loan_has_tried_it(doctor, lab, shared):
    (lab.plan.root_of(NODE) / "no-epilog").touch()
    # Slurm gives slurmd's start in whole seconds, so an Epilog that ran earlier in that second would pass for proof.
    last_run = (lab.plan.root_of(NODE) / "run/gresgate/fence/epilog-ran").stat
    wait_for(lambda: time.time() > last_run().st_mtime + 1, "the second of the last Epilog to pass")
    lab.real_slurm.reconfigure()
    wait_for(lambda: not_ok(doctor()).get("slurm-fence") == "warning", "doctor to miss the proof")
    shared.create("notebook", SMALL)
    wait_for(lambda: not_ok(doctor()).get("slurm-fence") == "failure", "doctor to fail the node")
    (lab.plan.root_of(NODE) / "no-epilog").unlink()
    lab.prove_fences(NODE)
    shared.until_ready("notebook")
    assert not_ok(doctor()) == WITHOUT_ACCOUNTING

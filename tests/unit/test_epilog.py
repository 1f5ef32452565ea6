"""The Epilog itself, run as Slurm runs it: with no PATH."""

import os
import subprocess
import time

import pytest

from gresgate.lab.source import EPILOG


def start(*arguments, job="17", **environment):
    return subprocess.Popen(
        [EPILOG, *map(str, arguments)], env={"SLURM_JOB_ID": job, **environment}, stderr=subprocess.PIPE, text=True
    )


def outcome(epilog):
    _, complaint = epilog.communicate(timeout=30)
    return epilog.returncode, complaint


@pytest.fixture
def fence(tmp_path):
    (tmp_path / "the fence").mkdir()
    (tmp_path / "the fence/17").touch()
    return tmp_path / "the fence/17"


def test_another_job_passes_and_each_run_renews_the_proof(fence):
    proof = fence.with_name("epilog-ran")
    for _ in range(2):
        assert outcome(start(fence.parent, 600, job="170")) == (0, "")
        assert proof.stat().st_mtime > 1
        os.utime(proof, (1, 1))


def test_the_proof_is_left_even_before_the_agent_has_made_the_folder(tmp_path):
    assert outcome(start(tmp_path / "run/fence")) == (0, "")
    assert (tmp_path / "run/fence/epilog-ran").exists()


def test_no_job_fails_for_a_proof_that_cannot_be_left_or_a_bad_bound(fence):
    assert outcome(start(fence / "below a file", "soon")) == (0, "")


def test_a_run_without_a_job_proves_nothing(fence):
    code, complaint = outcome(start(fence.parent, job=""))
    assert (code, "SLURM_JOB_ID is not set" in complaint) == (0, True)
    assert not fence.with_name("epilog-ran").exists()


@pytest.mark.parametrize("bound", ["600", "2m", "08"])
def test_a_fenced_job_waits_until_its_fence_is_down(fence, bound):
    epilog = start(fence.parent, bound)
    with pytest.raises(subprocess.TimeoutExpired):
        epilog.wait(0.3)
    fence.unlink()
    code, complaint = outcome(epilog)
    assert (code, "whole number of seconds" in complaint) == (0, bound != "600")


def test_a_fence_that_stays_fails_the_epilog_after_the_bound_even_with_no_proof(fence):
    fence.with_name("epilog-ran").mkdir()
    began = time.monotonic()
    code, complaint = outcome(start(GRESGATE_FENCE_DIR=str(fence.parent), GRESGATE_FENCE_SECONDS="1"))
    assert time.monotonic() - began >= 1
    assert (code, "after 1 s, a GPU of job 17" in complaint, str(fence) in complaint) == (1, True, True)

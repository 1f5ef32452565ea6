"""Each benchmark at a tiny size, so that it keeps working. Counts are checked here; times are not."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gresgate.bench import schedule, soak
from gresgate.lab.slurm.programs import why_no_real_slurm
from tests.support.tiers import require

pytestmark = pytest.mark.long


def bench(*words):
    command = [sys.executable, "-m", "gresgate", "bench", *words, "-o", "json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_schedule():
    report = bench("schedule", "--nodes=2", "--rounds=1")
    rates = {contender: rate["median"] for contender, rate in report["pods_per_second"].items()}
    assert set(rates) == {"stock", "peer", "limit", "gresgate"}
    assert min(rates.values()) > 0
    for rival in ("peer", "limit"):
        assert report[f"ratio_to_{rival}"] == pytest.approx(rates["gresgate"] / rates[rival], abs=0.01)
    assert set(report["api_writes_per_pod"]) == set(rates), "one of them did not bind every pod"
    assert report["api_writes_per_pod"]["gresgate"]["median"] <= 6
    assert report["api_writes_per_pod"]["limit"]["median"] <= report["api_writes_per_pod"]["gresgate"]["median"]
    ratios = report["pods_that_are_not_ours"]["ratio_to_without_gresgate_by_round"]
    assert 0 < ratios["min"] < ratios["max"], "a round has several pairs of bursts"
    running = report["create_to_running"]
    expected = running["pods_per_second"]["median"] / rates["gresgate"]
    assert 0 < running["ratio_to_bound_without_agents"] == pytest.approx(expected, abs=0.01)


def test_schedule_compares_no_clusters_of_different_sizes(monkeypatch):
    monkeypatch.setattr(schedule, "_PLAYED_NODES", 1)
    running = schedule.measure(nodes=2, pods=4, rounds=1, longest=60, say=print)["create_to_running"]
    assert (running["nodes"], running["pods_per_second"]["median"] > 0) == (1, True)
    assert (running["ratio_to_bound_without_agents"], running["ratio_to_bound_without_agents_by_round"]) == (None, None)


def test_scale():
    report = bench("scale", "--nodes=20", "--rounds=1", "--seconds=2")
    assert (report["at_rest"]["writes"], report["at_rest"]["scheduler_attempts"]) == (0, 0)
    assert report["for_each_freed_slice"]["large"]["bound"] == "4 of 4"
    assert (report["finished_pods"], report["under_churn"]["pods_per_second"] > 0) == (200, True)
    assert report["seconds_until_a_preemption_shows"]["min"] > 0
    cpu, longest_ms = (
        report["cpu_ms_until_a_preemption_shows"],
        1000 * report["seconds_until_a_preemption_shows"]["max"],
    )
    assert 0 <= cpu["min"] <= cpu["max"] <= 2 * longest_ms + 40, "it counts only that time, in clock ticks of 10 ms"


def test_loans():
    require("real Slurm", why_no_real_slurm())
    report = bench("loans", "--samples=2", "--pods=2")
    starts = report["created_to_ready_seconds"]
    on_a_loan, carved = starts["on_a_loan"]["median"], starts["on_a_carved_node"]["median"]
    assert report["ratio_to_carved_node"] == pytest.approx(on_a_loan / carved, abs=0.02)
    assert (
        min(report[f"{step}_seconds"]["min"] for step in ("loan_running_to_pod_bound", "idle_time_over_to_gpu_free"))
        > 0
    )


def test_slurm():
    require("real Slurm", why_no_real_slurm())
    report = bench("slurm", "--jobs=30", "--samples=1", "--sweep=5", "--seconds=2", "--poll-seconds=0.2", "--rounds=2")
    sweep = report["sweep"]
    assert 0 < sweep["seconds"]["creates"] <= sweep["seconds"]["pods"]
    assert sweep["ratio_to_sbatch_by_round"]["min"] < sweep["ratio_to_sbatch_by_round"]["max"]
    assert sweep["api_writes_per_pod"]["min"] >= 2  # the create and the job's label
    assert report["at_rest"]["calls_per_second"] > 0
    assert report["calls_per_poll"]["all"] < 10
    assert report["running_to_bound_seconds"]["p95"] > 0


def test_soak():
    """A minute is too short for the leader to have warmed up, so growth is left to a longer run."""
    require("real Slurm", why_no_real_slurm())
    report = soak.measure(60, 0, print)
    assert (report["doubled"], report["leaked"]) == ([], [])
    assert report["kills"].keys() == {"gresgate", "agent", "apiserver", "slurmctld"}
    assert report["pods"]["succeeded"] > 50 and report["audits"] > 5


def test_an_interrupt_ends_the_soak():
    require("real Slurm", why_no_real_slurm())
    command = [sys.executable, "-m", "gresgate", "bench", "soak", "--seconds=120"]
    with tempfile.TemporaryDirectory() as kept:  # an interrupted lab keeps its logs
        Path(kept).chmod(0o755)  # for Slurm's users
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": kept}) as soaking:
            assert any("killing" in line for line in soaking.stderr)
            soaking.send_signal(signal.SIGINT)
            try:
                assert soaking.wait(90) == 130
            finally:
                soaking.terminate()

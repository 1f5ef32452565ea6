"""The replay behind `bench share`, on traces whose waits can be worked out by hand."""

import json

import pytest
from typer.testing import CliRunner

from gresgate.bench.share.comparison import best_split, measure
from gresgate.bench.share.replay import Rules, Site, replay
from gresgate.bench.share.trace import Request, Trace, generate
from gresgate.cli import app
from gresgate.core.scheduling import loans

ON_DEMAND = Rules(None)


def site(nodes, gpus=8, node_choice="first"):
    return Site(nodes, gpus, idle_seconds=60, switch_seconds=10, node_choice=node_choice)


def job(arrival, seconds, gpus=1, source="sbatch", nodes=1):
    return Request(arrival, seconds, gpus, (), source, nodes)


def slice_pod(arrival, seconds, *profiles):
    return Request(arrival, seconds, 0, profiles or ("3g.40gb",), "team")


def waits(requests, site, rules=ON_DEMAND):
    return [wait for _, wait in sorted(replay(requests, site, rules).waits)]


def share(*arguments):
    result = CliRunner().invoke(app, ["bench", "share", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_each_set_of_rules_makes_the_wait_that_it_must(tmp_path):
    """A fixed split leaves one node for whole GPUs. On demand, only the slice waits, for its GPU to switch."""
    trace = tmp_path / "trace.csv"
    trace.write_text(
        "arrival,seconds,gpus,profile,source\n"
        "0,1000,4,,sbatch\n"
        "100,1000,4,,team\n"  # by node, it waits 900 s for the sbatch job
        "200,1000,0,3g.40gb,team\n"
        "300,1000,4,,team\n"  # under either fixed split, it waits 700 s for that job
    )
    report = json.loads(share("--trace", trace, "--nodes", 2, "-o", "json"))
    assert report["mean_wait_seconds"] == {"by_node": 400, "by_gpu": 175, "on_demand": 2.5}
    assert report["share_waiting"] == {"by_node": 0.5, "by_gpu": 0.25, "on_demand": 0.25}
    assert report["mean_wait_seconds_of"]["slice_pods"] == {"by_node": 0, "by_gpu": 0, "on_demand": 10}
    assert (report["carved_nodes"], report["loans"]) == ({"by_node": 1, "by_gpu": 1}, 1)
    assert "175 s" in share("--trace", trace, "--nodes", 2)


def test_a_loan_keeps_its_gpu_until_it_has_been_idle_and_has_switched_back():
    assert waits([slice_pod(0, 100), job(20, 5)], site(1, gpus=1)) == [10, 10 + 100 + 60 + 10 - 20]


def test_it_is_the_production_planner_that_gives_a_loan_back(monkeypatch):
    monkeypatch.setattr(loans, "_idle_seconds", lambda *_: 1000)
    assert waits([slice_pod(0, 100), job(20, 5)], site(1, gpus=1)) == [10, 10 + 100 + 1000 + 10 - 20]


def test_slices_share_a_loan_and_use_an_idle_one_again():
    outcome = replay([slice_pod(0, 100), slice_pod(4, 100), slice_pod(150, 100)], site(2), ON_DEMAND)
    assert ([wait for _, wait in sorted(outcome.waits)], outcome.loans) == ([10, 6, 0], 1)


def test_a_loan_takes_its_turn_in_slurms_queue():
    requests = [job(0, 100), job(1, 100), slice_pod(2, 100), job(3, 100)]
    assert waits(requests, site(1, gpus=1)) == [0, 99, 208, 377]


def test_a_loan_goes_to_another_node_when_that_of_the_pods_job_is_full():
    assert waits([job(0, 1000, gpus=8), slice_pod(1, 100)], site(2)) == [0, 10]


def test_a_pod_whose_slices_need_two_gpus_has_two_borrowed():
    outcome = replay([slice_pod(0, 100, "7g.80gb", "7g.80gb")], site(2), ON_DEMAND)
    assert (outcome.total, outcome.loans) == (10, 2)


def test_a_small_job_passes_a_large_one_that_does_not_fit():
    assert waits([job(0, 100), job(1, 100, gpus=8, nodes=2), job(2, 200)], site(2)) == [0, 201, 0]


@pytest.mark.parametrize(("node_choice", "wait"), [("first", 990), ("fullest", 0)])
def test_slurms_choice_of_node_decides_whether_one_stays_empty(node_choice, wait):
    requests = [job(0, 10, gpus=8), job(1, 5000), job(20, 1000), job(30, 10, gpus=8)]
    assert waits(requests, site(2, node_choice=node_choice))[-1] == wait


@pytest.mark.parametrize("isolated", [True, False])
def test_the_search_finds_the_split_that_replaying_each_in_full_finds(isolated):
    requests, small = [request for request in generate(1).requests[:150] if request.gpus <= 2], site(8, gpus=2)
    totals = {carved: replay(requests, small, Rules(carved, isolated)).total for carved in range(1, 8)}
    carved, outcome = best_split(requests, small, isolated)
    assert outcome.total == totals[carved] == min(totals.values()) < max(totals.values())


def test_the_best_split_may_be_far_from_the_slices_share_of_the_work():
    requests = [job(0, 10**6), *(slice_pod(1, 10, "7g.80gb") for _ in range(3))]
    carved, outcome = best_split(requests, site(5, gpus=1), isolated=False)
    assert (carved, outcome.total) == (3, 0)


def test_where_no_node_can_be_spared_for_carving_a_slice_takes_a_whole_gpu():
    report = measure(Trace([slice_pod(0, 100), slice_pod(0, 100), job(500, 1)]), site(1, gpus=1))
    assert report["carved_nodes"] == {"by_node": 0, "by_gpu": 0}
    assert report["mean_wait_seconds_of"]["slice_pods"] == {"by_node": 50, "by_gpu": 50, "on_demand": 10}


def test_requests_that_could_never_fit_are_counted():
    too_large = [job(0, 1, gpus=9), job(0, 1, nodes=3), slice_pod(0, 1, "9g.90gb"), slice_pod(0, 1, *["7g.80gb"] * 9)]
    report = measure(Trace([job(0, 1), *too_large]), site(2))
    assert (report["requests"], report["skipped"]) == (1, {"too_large": 4})


def test_a_seed_gives_one_trace():
    assert generate(3) == generate(3) != generate(4)


@pytest.mark.long
def test_on_the_generated_trace_each_set_of_rules_beats_the_one_before():
    mean = json.loads(share("-o", "json"))["mean_wait_seconds"]
    assert 0 < mean["on_demand"] < mean["by_gpu"] < mean["by_node"]

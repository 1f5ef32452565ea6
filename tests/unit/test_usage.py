"""How hours are added up, and how long the cause of a pod's end is kept."""

import csv

import pytest

from gresgate.cli.usage import _period
from gresgate.commands.usage import Report, as_csv
from gresgate.core.errors import Invalid
from gresgate.core.reasons import Reason
from gresgate.core.report.history import MOST_KEPT, Ending, merged
from gresgate.core.report.usage import Site, UsageRow, Whose, rows_of, spans_of_jobs, spans_of_samples
from gresgate.core.slurm.gpu_jobs import AccountedJob

HOUR, DAY = 3600, 86400
SITE = Site("mig", lambda user: ["team"] if user == "pods" else [], lambda _node: "pool")


def job(name, gres, start, end, user="pods", waited=0):
    return AccountedJob(name, user, "account", ("node",), gres, (start - waited) * HOUR, start * HOUR, end * HOUR)


def hours(jobs, by, *windows):
    spans = [span for start, end in windows for span in spans_of_jobs(jobs, SITE, start * HOUR, end * HOUR)]
    rows = rows_of(spans, [by], 0, 100 * HOUR)
    return {row.group[by]: (row.gpu_hours, row.slice_hours, row.wait_hours, row.idle_loan_hours) for row in rows}


@pytest.mark.parametrize("windows", [[(2, 9)], [(2, 4), (4, 5), (5, 9)]])
def test_a_job_counts_once_and_only_within_the_period(windows):
    jobs = [job("x:team/sweep-x", {"gpu": 2}, 1, 6), job("team/notebook", {"mig": 3}, 7, 0, waited=1)]
    assert hours(jobs, "namespace", *windows) == {"team": (8, 6, 1, 0)}


def test_an_sbatch_job_cannot_name_itself_into_a_namespace():
    assert hours([job("team/pod", {"gpu": 1}, 1, 2, user="alice")], "namespace", (0, 9)) == {"": (1, 0, 0, 0)}


def test_a_loan_is_idle_while_no_slice_job_runs_beside_it():
    jobs = [job("gresgate-loan", {"gpu": 1}, 1, 6, user="loans"), job("team/a", {"mig": 1}, 2, 4)]
    assert hours(jobs, "profile", (0, 9)) == {"loan": (5, 0, 0, 3), "1g": (0, 2, 0, 0)}


def test_pods_are_taken_to_run_on_while_no_replica_is_scraped():
    spans = spans_of_samples(Whose("team"), "gpus", {HOUR: 2, 4 * HOUR: 1}, [HOUR, 4 * HOUR, 5 * HOUR], HOUR)
    assert [row.gpu_hours for row in rows_of(spans, [], 0, DAY)] == [7]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1"])
def test_a_name_is_no_formula_in_a_spreadsheet(name):
    text = as_csv(Report(0, 1, ["user", "account"], [UsageRow({"user": name, "account": 'a,"b'}, 1, 0, 0, 0)], []))
    assert list(csv.reader(text.splitlines()))[1][:3] == [f"'{name}", 'a,"b', "1.000000"]


@pytest.mark.parametrize(
    ("since", "until", "days"),
    [
        ("7d", None, (93, 100)),
        ("1970-01-02", "1970-02-01", (1, 31)),
        ("1970-01-02T02:00+02:00", "2100-01-01", (1, 100)),
    ],
)
def test_a_period_is_given_by_ages_or_dates(since, until, days):
    assert _period(since, until, 100 * DAY) == (days[0] * DAY, days[1] * DAY)


@pytest.mark.parametrize(("since", "until"), [("yesterday", None), ("", None), ("1d", "2d"), ("500d", None)])
def test_a_period_that_makes_no_sense_is_refused(since, until):
    with pytest.raises(Invalid, match="--since"):
        _period(since, until, 1000 * DAY)


def test_an_ending_is_kept_for_a_week_and_a_sweep_does_not_push_out_another_teams():
    mine = Ending("mine", "train", "train", at=0)
    sweep = [Ending("theirs", str(number), str(number), at=number + 1) for number in range(2 * MOST_KEPT)]
    kept = merged([mine, *sweep], now=6 * DAY)
    assert (len(kept), kept[0], kept[-1]) == (MOST_KEPT, mine, sweep[-1])
    assert merged([mine], now=8 * DAY) == []


@pytest.mark.parametrize("order", [1, -1])
def test_the_replica_that_evicted_a_pod_knows_best_why(order):
    seen, known = (
        Ending("a", "a", "a", 1, "EvictionByEvictionAPI"),
        Ending("a", "a", "a", 1, Reason.PREEMPTED, by="gresgate"),
    )
    assert merged([seen, known][::order], now=2) == [known]

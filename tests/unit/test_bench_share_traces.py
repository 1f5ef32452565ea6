"""The traces that `bench share` reads: its own CSV file, and the output of sacct."""

import pytest
from typer.testing import CliRunner

from gresgate.bench.share.trace import Request
from gresgate.bench.share.trace_file import MOST_BYTES, read_trace
from gresgate.cli import app
from gresgate.core.errors import Invalid

HEADER = "arrival,seconds,gpus,profile,source\n"
CSV = HEADER + "0,60,2,,sbatch\n5,30.5,0,1g.10gb,team\n"
REQUESTS = [Request(0, 60, 2), Request(5, 30.5, 0, ("1g.10gb",), "team")]

NOON, AT_NOON = 1767268800, "2026-01-01T12:00:00"
JOB = {
    "JobID": "7",
    "User": "ann",
    "Account": "vision",
    "Submit": AT_NOON,
    "Start": "2026-01-01T13:00:00",
    "ElapsedRaw": "60",
    "AllocTRES": "billing=8,cpu=8,gres/gpu=1,mem=64G,node=1",
}


@pytest.fixture
def read(tmp_path):
    def read(content, *tenants):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "trace", tenants)

    return read


def sacct(*jobs):
    """Prints jobs that differ from JOB as given. A field that is None is left out."""
    rows = [{name: value for name, value in (JOB | job).items() if value is not None} for job in jobs]
    return "".join("|".join(cells) + "\n" for cells in (rows[0], *(row.values() for row in rows)))


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.replace("\n", "\r\n").encode("utf-16"),
        CSV.replace("\n", "\r"),
        CSV.replace("\n", "\n\n") + ",,,,\n",
        CSV.replace(",", "; ").upper(),
        "GPU requests\n\n" + CSV.replace(",", "\t"),
        'source,note,"profile",gpus,seconds,arrival\n"team","two\nlines, too",1g.10gb,,30.5,5\nsbatch,,,2.0,60,0',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_requests(read, content):
    assert sorted(read(content).requests) == REQUESTS


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("soon,1,1,,a", "arrival 'soon' is not a number"),
        ("1,-1,1,,a", "seconds '-1' is not a number"),
        ("1,nan,1,,a", "seconds 'nan' is not a number"),
        ("1,1e99,1,,a", "seconds '1e99' is not a number"),
        ("1,1,0.5,,a", "gpus '0.5' is not a whole number"),
        ("1,1,0,,a", "gpus '0' asks for nothing"),
        ("1,1,1,1g.10gb,a", "gpus '1' must be 0"),
        ("1,1,0,small,a", "profile 'small' is not a MIG profile"),
        ("1,1,1,,", "source '' is empty"),
        ("1,1,1", "it has 3 field"),
        ("1,000,1,1,,a", "it has 6 field"),
        pytest.param("1,1,1,," + "a" * 200_000, "field larger", id="huge"),
        ("1,1,1,,caf\xe9", "it is not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    with pytest.raises(Invalid, match=f"trace: line 5: {cause}"):
        read(f"{CSV}\n{row}\n".encode("latin-1"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it has no header"),
        ("JobID      Submit\n", "it has no header.*--parsable2"),
        (HEADER, "it has no requests"),
        ("arrival,seconds,gpus\n", "lacks profile, source"),
        (HEADER.replace("source", "source,gpus"), "line 1: the column gpus is there twice"),
        (sacct({"Submit": None, "AllocTRES": None}), "lacks Submit, AllocTRES; run: sacct --allusers"),
        (sacct({"AllocTRES": "cpu=1"}), "none of its 1 job.*AccountingStorageTRES"),
    ],
)
def test_a_file_that_is_no_trace_is_told_what_one_needs(read, content, cause):
    with pytest.raises(Invalid, match=cause):
        read(content)


def test_a_file_past_the_limit_is_refused(read):
    with pytest.raises(Invalid, match="larger than 32 MiB"):
        read(bytes(MOST_BYTES + 1))


def test_the_command_fails_in_one_line(tmp_path):
    result = CliRunner().invoke(app, ["bench", "share", "--trace", str(tmp_path / "none")])
    assert (result.exit_code, result.stderr) == (2, f"gresgate: {tmp_path}/none: No such file or directory\n")


@pytest.mark.parametrize(
    ("tres", "asked"),
    [
        ("gres/gpu:a100=2,gres/gpu=2", [(2, (), 1)]),
        ("gres/gpu:a100=2", [(2, (), 1)]),
        ("gres/gpu=1,gres/gpumem=80G,gres/gpuutil=100", [(1, (), 1)]),
        ("gres/gpu=16,node=2", [(8, (), 2)]),
        ("gres/gpu=3,node=2", [(2, (), 2)]),
        ("gres/gpu:1g.10gb=2,gres/gpu=2", [(0, ("1g.10gb", "1g.10gb"), 1)]),
        ("gres/gpu:nvidia_h100_80gb_hbm3_1g.20gb=1", [(0, ("1g.20gb",), 1)]),
        ("gres/gpu:a100_3g.20gb=1,gres/gpu=1", [(0, ("3g.40gb",), 1)]),
        ("gres/gpu:2g.20gb=1,gres/gpu=2", [(1, (), 1), (0, ("2g.20gb",), 1)]),
        ("gres/mig=3", [(0, ("3g.40gb",), 1)]),
        ("gres/mig=10,node=2", [(0, ("1g.10gb", "4g.40gb"), 1)] * 2),
    ],
)
def test_a_jobs_tres_become_what_it_asks_of_each_node(read, tres, asked):
    assert [(r.gpus, r.slices, r.nodes) for r in read(sacct({"AllocTRES": tres})).requests] == asked


@pytest.mark.parametrize(
    "fields",
    [
        {"JobID": "7_12"},
        {"JobID": "7+1"},
        {"JobID": None, "JobIDRaw": "7"},
        {"ElapsedRaw": None, "Elapsed": "00:01:00"},
        {"ElapsedRaw": None, "End": "2026-01-01T13:01:00"},
        {"End": "Unknown"},
        {"Submit": str(NOON)},
        {"Submit": "2025-12-25T00:00:00", "Eligible": AT_NOON},
        {"Eligible": "Unknown"},
        {"AllocTRES": None, "ReqTRES": "gres/gpu=1", "NNodes": "1"},
        {"JobName": '"a|b', "State": "CANCELLED by 0"},
        {"JobName": "a|b", "Eligible": AT_NOON, "": ""},  # --parsable ends each line with a |
    ],
)
def test_sacct_may_spell_a_job_in_many_ways(read, fields):
    assert read(sacct(fields)).requests == [Request(NOON, 60, 1)]


def test_elapsed_has_days(read):
    assert read(sacct({"ElapsedRaw": None, "Elapsed": "2-03:04:05"})).requests[0].seconds == 183_845


def test_steps_are_no_jobs_and_the_jobs_that_are_left_out_are_counted(read):
    jobs = [
        {},
        {"JobID": "7.batch"},
        {},
        {"JobID": "8_[1-9%2]", "Start": "Unknown", "AllocTRES": ""},
        {"JobID": "9", "Start": "None"},
        {"JobID": "10", "AllocTRES": "cpu=4,node=1"},
        {"JobID": "11", "JobName": "gresgate-loan"},
        {"JobID": "12", "End": "Unknown"},
    ]
    trace = read(sacct(*({"JobName": "train", "ElapsedRaw": None, "End": "2026-01-01T13:01:00"} | job for job in jobs)))
    assert trace.requests == [Request(NOON, 60, 1)]
    assert trace.skipped == {"listed_twice": 1, "never_ran": 2, "no_gpus": 1, "loan": 1, "still_running": 1}


def test_the_jobs_of_a_tenant_are_pods(read):
    text = sacct({}, {"JobID": "8", "User": "bob"}, {"JobID": "9", "User": "cy", "Account": "physics"})
    assert [request.source for request in read(text, "ann", "vision").requests] == ["ann", "vision", "sbatch"]
    with pytest.raises(Invalid, match="no job has the user or account 'visoin'; did you mean 'vision'"):
        read(text, "visoin")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"Submit": "01/02/2026 12:00"}, "Submit '01/02/2026 12:00' is not a time.*SLURM_TIME_FORMAT"),
        ({"Submit": "Unknown"}, "Submit 'Unknown' is not a time"),
        ({"ElapsedRaw": "long"}, "ElapsedRaw 'long' is not a number"),
        ({"ElapsedRaw": "3.600"}, "ElapsedRaw '3.600' is not a whole number"),
        ({"JobID": "Total"}, "JobID 'Total' is not the id of a job"),
        ({"ElapsedRaw": ""}, "ElapsedRaw '' is empty"),
        ({"AllocTRES": "gres/gpu"}, "AllocTRES 'gres/gpu' is not a list of TRES"),
        ({"AllocTRES": "gres/gpu=two"}, "AllocTRES: 'gres/gpu=two' is not a GRES"),
        ({"AllocTRES": "gres/mig=999999999999"}, "AllocTRES: no node holds more"),
        ({"AllocTRES": "gres/gpu=1,node=many"}, "AllocTRES .* does not give a count"),
    ],
)
def test_a_bad_job_is_named_by_its_line(read, fields, cause):
    with pytest.raises(Invalid, match=f"line 3: {cause}"):
        read(sacct({}, {"JobID": "8"} | fields))

"""Turns the output of `sacct --parsable2` into requests."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime

from gresgate.bench.share.rows import Row, Table
from gresgate.bench.share.trace import SBATCH, Request, Trace, on_model, with_compute
from gresgate.core.errors import Invalid, suggestion
from gresgate.core.objects.demand import MAX_SLICES
from gresgate.core.objects.gres import Gres, parse_gres
from gresgate.core.objects.profiles import profile_of_gres_type

COMMAND = (
    "sacct --allusers --allocations --parsable2 --starttime now-30days "
    "--format JobID,User,Account,Submit,Eligible,Start,ElapsedRaw,NNodes,AllocTRES,JobName"
)
COLUMNS = ("jobid", "jobidraw", "submit", "start", "end", "elapsed", "elapsedraw", "alloctres", "reqtres", "state")

_NO_TIME = ("", "unknown", "none")
_JOB_ID = re.compile(r"\d", re.ASCII)  # and then perhaps _task, +part or .step
_ELAPSED = re.compile(r"(?:(?:(\d{1,5})-)?(\d{1,5}):)?(\d\d?):(\d\d)", re.ASCII)
_LOAN_NAME, _MIG_GRES = "gresgate-loan", "mig"
_MOST_NODES = 10_000


def trace_of(table: Table, tenants: Collection[str]) -> Trace:
    """`tenants` are the users and accounts whose jobs count as pods."""
    _check_columns(table.columns, bool(tenants))
    requests, skipped, owners, seen = [], Counter[str](), set(), set()
    for row in table.rows:
        job = row.get("JobID") or row.get("JobIDRaw")
        if not _JOB_ID.match(job):
            raise row.error("JobID" if "jobid" in row.cells else "JobIDRaw", "is not the id of a job")
        if "." in job:  # a step, which uses its job's GPUs
            continue
        owners |= {row.get("User"), row.get("Account")}
        run = row.get("Cluster"), job, row.get("Submit"), row.get("Start")
        if run in seen:
            skipped["listed_twice"] += 1
        elif isinstance(found := _requests_in(row, tenants), str):
            skipped[found] += 1
        else:
            requests += found
        seen.add(run)
    if unknown := sorted(set(tenants) - owners):
        raise Invalid(f"no job has the user or account {unknown[0]!r}; {suggestion(unknown[0], owners - {''})}")
    return Trace(requests, skipped)


def why_empty(trace: Trace) -> str:
    hint = "; sacct shows GPUs only if AccountingStorageTRES has gres/gpu" if "no_gpus" in trace.skipped else ""
    return f"none of its {sum(trace.skipped.values())} job(s) ran on a GPU{hint}"


def _check_columns(columns: Collection[str], needs_owner: bool) -> None:
    def has(*names: str) -> bool:
        return any(name.lower() in columns for name in names)

    needs = {
        "JobID": has("JobID", "JobIDRaw"),
        "Submit": has("Submit", "Eligible"),
        "ElapsedRaw": has("ElapsedRaw", "Elapsed") or (has("Start") and has("End")),
        "AllocTRES": has("AllocTRES", "ReqTRES"),
        "User": has("User", "Account") or not needs_owner,
    }
    if missing := [name for name, is_met in needs.items() if not is_met]:
        raise Invalid(f"its header lacks {', '.join(missing)}; run: {COMMAND}")


def _requests_in(row: Row, tenants: Collection[str]) -> list[Request] | str:
    """Returns what the job asked for, or else why it is skipped."""
    if row.get("JobName") == _LOAN_NAME:
        return "loan"  # the jobs of its slices stand for it
    if _never_ran(row):
        return "never_ran"
    column = "AllocTRES" if row.get("AllocTRES") else "ReqTRES"
    tres = _tres_in(row, column)
    nodes = _node_count(row, column, tres)
    try:
        gpus, slices = _devices(parse_gres(",".join(f"{k}={v}" for k, v in tres.items() if _is_device(k))), nodes)
    except Invalid as error:
        raise Invalid(f"line {row.line}: {column}: {error}") from None
    if not (gpus or slices):
        return "no_gpus"
    if (seconds := _seconds(row)) is None:
        return "still_running"
    # A job that was held, or that depended on another, did not wait for a GPU until it was eligible.
    if (arrival := _time(row, "Eligible") or _time(row, "Submit")) is None:
        raise row.error("Submit", "is not a time")
    source = next((name for name in (row.get("User"), row.get("Account")) if name in tenants), SBATCH)
    whole = [Request(arrival, seconds, gpus, (), source, nodes)] if gpus else []
    return whole + [Request(arrival, seconds, 0, slices, source)] * (nodes if slices else 0)


def _never_ran(row: Row) -> bool:
    has_no_start = "start" in row.cells and _time(row, "Start") is None
    got_nothing = "alloctres" in row.cells and not row.get("AllocTRES")
    return has_no_start or got_nothing or row.get("State").upper() == "PENDING"


def _tres_in(row: Row, column: str) -> dict[str, str]:
    pairs = [item.strip().partition("=") for item in row.get(column).lower().split(",") if item]
    if not all(name and value for name, _, value in pairs):
        raise row.error(column, "is not a list of TRES; write it like cpu=8,gres/gpu=2")
    return {name: value for name, _, value in pairs}


def _is_device(tres: str) -> bool:
    """Leaves out gres/gpumem and gres/gpuutil, which are measurements."""
    return tres.partition(":")[0] in ("gres/gpu", f"gres/{_MIG_GRES}")


def _node_count(row: Row, column: str, tres: dict[str, str]) -> int:
    column, text = (column, tres["node"]) if "node" in tres else ("NNodes", row.get("NNodes") or "1")
    match = re.fullmatch(r"(\d{1,5})(?:\.0*)?(k?)", text, re.ASCII | re.IGNORECASE)  # sacct writes 1024 as 1K
    if not match or (nodes := int(match[1]) * (1024 if match[2] else 1)) > _MOST_NODES:
        raise row.error(column, f"does not give a count of up to {_MOST_NODES} nodes")
    return max(nodes, 1)


def _devices(gres: Collection[Gres], nodes: int) -> tuple[int, tuple[str, ...]]:
    """Returns the whole GPUs and the slices on each node. The count without a type is the sum of those with one."""

    def total(name: str) -> int:
        typed = sum(item.units for item in gres if item.name == name and item.type)
        return max(typed, sum(item.units for item in gres if item.name == name and not item.type))

    static = [(on_model(profile), item.units) for item in gres if (profile := profile_of_gres_type(item.type))]
    if max([total(_MIG_GRES), *(units for _, units in static)]) > MAX_SLICES * nodes:
        raise Invalid(f"no node holds more than {MAX_SLICES} slices")
    slices = [profile for profile, units in static for _ in range(math.ceil(units / nodes))]
    slices += _slices_of(math.ceil(total(_MIG_GRES) / nodes))
    return math.ceil((total("gpu") - sum(units for _, units in static)) / nodes), tuple(sorted(slices))


def _slices_of(compute: int) -> Iterator[str]:
    """Guesses the fewest slices that make up a count of gresgate's own GRES, which adds up their compute."""
    for units in range(compute, 0, -1):
        if profile := with_compute(units):
            yield from [profile] * (compute // units)
            compute %= units


def _seconds(row: Row) -> float | None:
    """Returns how long the job ran, or has run so far, if the row says."""
    if row.get("ElapsedRaw"):
        seconds = row.number("ElapsedRaw")
        if "." in row.get("ElapsedRaw").removesuffix(".0"):  # a spreadsheet's 3.600 may be an hour
            raise row.error("ElapsedRaw", "is not a whole number; write it like 3600")
        return seconds
    if row.get("Elapsed"):
        if not (match := _ELAPSED.fullmatch(row.get("Elapsed"))):
            raise row.error("Elapsed", "is not a duration; write it like 1-02:30:00 or 02:30:00")
        return float(
            sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
        )
    if not {"start", "end"} <= row.cells.keys():
        raise row.error("ElapsedRaw" if "elapsedraw" in row.cells else "Elapsed", "is empty")
    start, end = _time(row, "Start"), _time(row, "End")
    if start is None or end is None:
        return None
    if end < start:
        raise row.error("End", "is before Start; if the clocks were put back, add the column ElapsedRaw")
    return end - start


def _time(row: Row, column: str) -> float | None:
    """Reads sacct's own format, or seconds since 1970. Only differences count, so any time zone will do."""
    if (text := row.get(column)).lower() in _NO_TIME:
        return None
    if text.isdecimal():
        return row.number(column)
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    raise row.error(column, "is not a time like 2026-01-31T09:30:00; run sacct with SLURM_TIME_FORMAT=standard")

"""Reads a site's trace: a CSV file of requests, or the output of sacct. The header says which it is."""

from collections.abc import Collection
from pathlib import Path

from gresgate.bench.share import sacct
from gresgate.bench.share.rows import Row, Table, table_in
from gresgate.bench.share.trace import SBATCH, Request, Trace, on_model
from gresgate.core.errors import Invalid
from gresgate.documents import text_of

MOST_BYTES = 32 * 2**20  # about 200,000 of sacct's jobs
_COLUMNS = ("arrival", "seconds", "gpus", "profile", "source")


def read_trace(path: Path, tenants: Collection[str] = ()) -> Trace:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise Invalid(f"it is larger than {MOST_BYTES // 2**20} MiB; replay a shorter period")
        return _trace_in(text_of(raw), tenants)
    except OSError as error:
        raise Invalid(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{path}: line {line}: it is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except Invalid as error:
        raise Invalid(f"{path}: {error}") from None


def _trace_in(text: str, tenants: Collection[str]) -> Trace:
    table = table_in(text, (*_COLUMNS, *sacct.COLUMNS))
    if table is None:
        raise Invalid(f"it has no header; it must begin with {','.join(_COLUMNS)}, or be made by: {sacct.COMMAND}")
    is_ours = len(set(_COLUMNS).intersection(table.columns)) > 1
    if is_ours and tenants:
        raise Invalid("--tenant is for sacct's output; here the column source names the tenants")
    trace = _trace_of(table) if is_ours else sacct.trace_of(table, tenants)
    if not trace.requests:
        raise Invalid("it has no requests" if is_ours else sacct.why_empty(trace))
    return trace


def _trace_of(table: Table) -> Trace:
    if missing := [name for name in _COLUMNS if name not in table.columns]:
        raise Invalid(f"its header lacks {', '.join(missing)}; it must have {','.join(_COLUMNS)}")
    return Trace([_request_in(row) for row in table.rows])


def _request_in(row: Row) -> Request:
    arrival, seconds = row.number("arrival"), row.number("seconds")
    gpus, profile = row.number("gpus") if row.get("gpus") else 0.0, row.get("profile").lower()
    if not gpus.is_integer():
        raise row.error("gpus", "is not a whole number; for a part of a GPU, give 0 and a profile")
    if bool(gpus) == bool(profile):
        raise row.error("gpus", "must be 0 in a row with a profile" if gpus else "asks for nothing, with no profile")
    if not row.get("source"):
        raise row.error("source", f"is empty; write {SBATCH} or the name of a tenant")
    try:
        slices = (on_model(profile),) if profile else ()
    except Invalid as error:
        raise Invalid(f"line {row.line}: profile {error}") from None
    return Request(arrival, seconds, int(gpus), slices, row.get("source").lower())

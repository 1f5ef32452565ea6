"""Prints what was used in a period."""

import csv
import io

from rich.console import RenderableType
from rich.text import Text

from gresgate.commands.terminal import table
from gresgate.core.objects.records import Record
from gresgate.core.report.usage import Key, UsageRow

_MEASURES = ("GPU-hours", "slice-hours", "wait-hours", "idle-loan-hours")
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Report(Record, frozen=True, omit_defaults=False):
    start: int
    end: int
    by: list[Key]
    rows: list[UsageRow]
    missing: list[str]  # what is not counted, and why


def as_text(report: Report) -> RenderableType:
    rows = ((*(name or "-" for name in row.group.values()), *(f"{n:.2f}" for n in _hours(row))) for row in report.rows)
    headings = [heading.upper() for heading in (*report.by, *_MEASURES)]
    return table(headings, rows) if report.rows else Text("No GPU was used.")


def as_csv(report: Report) -> str:
    """Writes a name that a spreadsheet would take for a formula with an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*report.by, *_MEASURES])
    for row in report.rows:
        cells = ("'" * name.lstrip(" ").startswith(_FORMULA_SIGNS) + name for name in row.group.values())
        writer.writerow([*cells, *(f"{hours:.6f}" for hours in _hours(row))])
    return text.getvalue()


def _hours(row: UsageRow) -> tuple[float, ...]:
    return row.gpu_hours, row.slice_hours, row.wait_hours, row.idle_loan_hours

"""The result of one of doctor's checks, and how it is printed."""

from collections.abc import Iterable
from typing import Literal

from rich.text import Text

from gresgate.commands.terminal import printable
from gresgate.core.objects.records import Record

Result = Literal["ok", "skipped", "warning", "failure"]
_COLOURS = {"ok": "green", "skipped": "dim", "warning": "yellow", "failure": "red"}


class Finding(Record, frozen=True, omit_defaults=False):
    check: str
    result: Result
    message: str
    fix: str = ""


def as_text(findings: Iterable[Finding]) -> Text:
    lines = []
    for finding in findings:
        result = (f"{finding.result:<9}", _COLOURS[finding.result])
        lines.append(Text.assemble(result, (f"{finding.check:<18}", "bold"), printable(finding.message)))
        if finding.fix:
            lines.append(Text.assemble((f"{'Fix: ':>27}", "dim"), printable(finding.fix)))
    return Text("\n").join(lines)

"""Reads a table with a header, as people save it. Each row knows its line, so that an error can name it."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from gresgate.core.errors import Invalid

_DELIMITERS = "|,;\t"
_LINES_ABOVE_HEADER = 20
_FREE_TEXT = ("jobname", "comment", "submitline", "constraints", "workdir")
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_LARGEST = 10**10  # of seconds, three centuries. Milliseconds since 1970 are more, and so are refused.


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by the column's name, in lower case

    def get(self, column: str) -> str:
        return self.cells.get(column.lower(), "")

    def number(self, column: str) -> float:
        if not (_NUMBER.fullmatch(self.get(column)) and float(self.get(column)) <= _LARGEST):
            raise self.error(column, f"is not a number from 0 to {_LARGEST}; write it like 3600 or 0.5")
        return float(self.get(column))

    def error(self, column: str, problem: str) -> Invalid:
        return Invalid(f"line {self.line}: {column} {self.get(column)[:80]!r} {problem}")


class Table(NamedTuple):
    columns: list[str]
    rows: Iterator[Row]


def table_in(text: str, known: Collection[str]) -> Table | None:
    """Finds the header, which is the first line to have two of the known columns."""
    lines = io.StringIO(text, newline=None)
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        delimiter = max(_DELIMITERS, key=line.count)
        columns = [_bare(cell).lower() for cell in line.split(delimiter)]
        if len(set(columns).intersection(known)) > 1:
            if twice := sorted(name for name in known if columns.count(name) > 1):
                raise Invalid(f"line {number}: the column {twice[0]} is there twice")
            return Table(columns, _rows(lines, delimiter, columns, number))
    return None


def _rows(lines: Iterator[str], delimiter: str, columns: list[str], header_line: int) -> Iterator[Row]:
    # sacct quotes nothing, so a quote in a job's name must not swallow the lines after it.
    reader = csv.reader(lines, delimiter=delimiter, quotechar=None if delimiter == "|" else '"', skipinitialspace=True)
    line = header_line + 1
    try:
        for cells in reader:
            bare = [_bare(cell) for cell in cells]
            if any(bare) and [cell.lower() for cell in bare] != columns:
                yield _row(line, _rejoined(bare, columns) if delimiter == "|" else bare, columns)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"line {line}: {error}") from None


def _rejoined(cells: list[str], columns: list[str]) -> list[str]:
    """Gives the fields that are too many to the column of free text, where sacct does not escape a |."""
    start = next((columns.index(name) for name in _FREE_TEXT if name in columns), None)
    if start is None or len(cells) <= len(columns):
        return cells
    end = start + len(cells) - len(columns) + 1
    return [*cells[:start], "|".join(cells[start:end]), *cells[end:]]


def _row(line: int, cells: list[str], columns: list[str]) -> Row:
    if any(cells[len(columns) :]) or any(columns[len(cells) :]):
        raise Invalid(f"line {line}: it has {len(cells)} field(s), and the header has {len(columns)}")
    return Row(line, dict(zip(columns, cells, strict=False)))


def _bare(cell: str) -> str:
    return cell.strip().strip('"').strip()

"""Text from the cluster, made safe for a terminal."""

from collections.abc import Collection, Iterable

from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Draws a table as kubectl does."""
    drawn = Table(*headings, box=None, pad_edge=False)
    for column in drawn.columns[:-1]:
        column.no_wrap = True
    for row in rows:
        drawn.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    return drawn

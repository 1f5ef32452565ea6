"""How benchmarks report."""

import os
import platform
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from gresgate.lab.lab import Lab

Report = dict[str, Any]


def spread(samples: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
    return {name: round(value, 3) for name, value in figures.items()}


def with_p95(samples: Sequence[float]) -> dict[str, float]:
    return spread(samples) | {"p95": round(sorted(samples)[-1 - len(samples) // 20], 3)}


def ratio(these: Sequence[float], those: Sequence[float]) -> float | None:
    """Divides the medians, or returns None if there is nothing to divide by."""
    divisor = statistics.median(those) if those else 0
    return round(statistics.median(these) / divisor, 2) if divisor else None


def compared(name: str, these: Sequence[float], those: Sequence[float]) -> Report:
    """Returns the ratio of the medians, and its range over the rounds."""
    rounds = [this / that for this, that in zip(these, those, strict=False) if that]
    return {name: ratio(these, those), f"{name}_by_round": spread(rounds) if rounds else None}


def machine(lab: Lab) -> Report:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "kubernetes": lab.api.get("/version")["gitVersion"],
        "python": platform.python_version(),
        "cpu": f"{len(os.sched_getaffinity(0))} x {model[1] if model else platform.machine()}",
    }


def table(report: Report) -> Table:
    drawn = Table("Measure", "Value (range)", box=None)
    for row in _rows(report, ""):
        drawn.add_row(*row)
    return drawn


def _rows(report: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in report.items():
        name = prefix + key.replace("_", " ")
        if not isinstance(value, dict):
            yield name, str(value)
        elif "median" in value:
            yield name, ("{median:g} ({min:g} to {max:g})" + ", p95 {p95:g}" * ("p95" in value)).format(**value)
        else:
            yield from _rows(value, f"{name}: ")

"""The production code keeps the design's promises under faults, and would not without each of its rules."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.simulation.__main__ import MUTANTS


def simulate(storm, *arguments):
    command = [sys.executable, "-m", "tests.simulation", "--storm", storm, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("storm", "seeds"),
    [
        ("fleet", 15),
        ("sharing", 15),
        ("priority", 4),
        pytest.param("fleet", 200, marks=pytest.mark.long),
        pytest.param("sharing", 150, marks=pytest.mark.long),
        pytest.param("priority", 30, marks=pytest.mark.long),
    ],
)
def test_every_promise_is_kept_and_a_seed_always_plays_the_same(storm, seeds):
    lines = simulate(storm, 0, seeds)
    assert sum(": kept" in line for line in lines) == seeds
    assert simulate(storm, seeds - 3, 3) == lines[-3:]


@cache
def hunts(storm, is_rare):
    """One process plays them all, since it takes longer to start than to catch most."""
    names = [name for name, mutant in MUTANTS[storm].items() if mutant.is_rare == is_rare]
    return dict(line.split(": ", 1) for line in simulate(storm, 0, 200, *names))


@pytest.mark.parametrize(
    ("storm", "name"),
    [
        pytest.param(storm, name, id=name, marks=[pytest.mark.long] * mutant.is_rare)
        for storm, mutants in MUTANTS.items()
        for name, mutant in mutants.items()
    ],
)
def test_a_promise_is_broken_when(storm, name):
    mutant = MUTANTS[storm][name]
    outcome = hunts(storm, mutant.is_rare)[name]
    assert ": promise " in outcome
    assert mutant.caught_by in outcome

"""The production reconcilers keep the design's promises under faults, and would not without each of its race rules."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.mutants import MUTANTS


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("seeds", [15, pytest.param(200, marks=pytest.mark.long)])
def test_every_promise_is_kept_and_a_seed_always_plays_the_same(seeds):
    lines = simulate(0, seeds)
    assert sum(": kept" in line for line in lines) == seeds
    assert simulate(seeds - 3, 3) == lines[-3:]


@pytest.fixture(scope="module")
def hunts():
    """One process plays them all, since it takes longer to start than to catch most."""
    return dict(line.split(": ", 1) for line in simulate(0, 200, *MUTANTS))


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_promise_is_broken_when(mutant, hunts):
    assert ": promise " in hunts[mutant]
    assert MUTANTS[mutant].caught_by in hunts[mutant]

"""The production reconcilers keep the design's promises under faults, and would not without each of its race rules."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.mutants import MUTANTS

SEEDS = 200


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_every_promise_is_kept_and_a_seed_always_plays_the_same():
    done = simulate(0, SEEDS)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("kept") == SEEDS
    assert simulate(SEEDS - 5, 5).stdout.splitlines() == done.stdout.splitlines()[-5:]


@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_promise_is_broken_when(mutant):
    assert ": promise " in simulate(MUTANTS[mutant].likely_seed, 3 * SEEDS, mutant).stderr

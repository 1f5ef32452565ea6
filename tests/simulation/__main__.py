"""Plays storms, and prints a line for each."""

import argparse
import gc
import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.simulation import fleet_mutants, priority_mutants, sharing_mutants
from tests.simulation.clock import run_in_virtual_time
from tests.simulation.fleet_storm import FleetStorm
from tests.simulation.mutants import Outdated, mutated
from tests.simulation.priority_storm import PriorityStorm
from tests.simulation.promises import Broken
from tests.simulation.sharing_storm import SharingStorm

STORMS = {"fleet": FleetStorm, "sharing": SharingStorm, "priority": PriorityStorm}
# By the storm that catches them.
MUTANTS = {"fleet": fleet_mutants.MUTANTS, "sharing": sharing_mutants.MUTANTS, "priority": priority_mutants.MUTANTS}


def play(kind, seed, favoured=()):
    """Returns whether every promise was kept, and a line that says how it went."""

    async def storm(folder):
        return await STORMS[kind](seed, Path(folder), favoured).run()

    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
            return True, f"seed {seed}: kept, over {run_in_virtual_time(storm(folder))} changes"
    except Broken as broken:
        return False, f"seed {seed}: {broken} {broken.__notes__[0]}"
    except Exception as error:
        traceback.print_exc()
        return False, f"seed {seed}: {error!r}"


def play_all(kind, seeds):
    broken = []
    for seed in seeds:
        kept, line = play(kind, seed)
        print(line, flush=True)
        broken += [] if kept else [seed]
    if broken:
        sys.exit(f"broken seeds: {broken}")


def hunt(kind, name, seeds):
    mutant = MUTANTS[kind][name]
    try:
        with mutated(mutant):
            outcomes = (play(kind, seed, mutant.favoured.split()) for seed in seeds)
            outcome = next((line for kept, line in outcomes if not kept and mutant.caught_by in line), "not caught")
    except Outdated as why:
        outcome = str(why)
    print(f"{name}: {outcome}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--storm", choices=STORMS, default="fleet", help="the kind of storm")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("mutants", nargs="*", help="each is played until a seed breaks a promise")
    arguments = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # sets of strings must iterate in the same order every time
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    gc.freeze()
    gc.set_threshold(100_000)  # at its default the collector takes a fifth of the time
    seeds = range(arguments.first, arguments.first + arguments.count)
    for name in arguments.mutants:
        hunt(arguments.storm, name, seeds)
    if not arguments.mutants:
        play_all(arguments.storm, seeds)


if __name__ == "__main__":
    main()

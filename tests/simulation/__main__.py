"""Plays storms, and prints a line for each.

python -m tests.simulation FIRST COUNT          plays every seed, and ends by listing those that broke a promise
python -m tests.simulation FIRST COUNT MUTANT…  plays each mutant's storms until one breaks a promise
"""

import gc
import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.simulation.clock import run_in_virtual_time
from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.promises import Broken
from tests.simulation.storm import Storm


def play(seed, favoured=()):
    """Returns whether every promise was kept, and a line that says how it went."""

    async def storm(folder):
        return await Storm(seed, Path(folder), favoured).run()

    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
            return True, f"seed {seed}: kept, over {run_in_virtual_time(storm(folder))} changes"
    except Broken as broken:
        return False, f"seed {seed}: {broken} {broken.__notes__[0]}"
    except Exception as error:
        traceback.print_exc()
        return False, f"seed {seed}: {error!r}"


def play_all(seeds):
    broken = []
    for seed in seeds:
        kept, line = play(seed)
        print(line, flush=True)
        broken += [] if kept else [seed]
    if broken:
        sys.exit(f"broken seeds: {broken}")


def hunt(mutant, seeds):
    with mutated(mutant):
        outcomes = (play(seed, MUTANTS[mutant].favoured.split()) for seed in seeds)
        print(f"{mutant}: {next((line for kept, line in outcomes if not kept), 'not caught')}", flush=True)


def main(first, count, *mutants):
    if os.environ.get("PYTHONHASHSEED") != "0":  # sets of strings must iterate in the same order every time
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    gc.freeze()
    gc.set_threshold(100_000)  # at its default the collector takes a fifth of the time
    seeds = range(int(first), int(first) + int(count))
    for mutant in mutants:
        hunt(mutant, seeds)
    if not mutants:
        play_all(seeds)


if __name__ == "__main__":
    main(*sys.argv[1:])

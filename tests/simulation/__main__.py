"""python -m tests.simulation FIRST COUNT [MUTANT]: one line a seed, and stops at the first broken promise."""

import gc
import os
import sys
import tempfile
from pathlib import Path

from tests.simulation.clock import run_in_virtual_time
from tests.simulation.mutants import mutate
from tests.simulation.promises import Broken
from tests.simulation.storm import Storm


async def weather_the_storm(seed):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        return await Storm(seed, Path(folder)).run()


def main(first, count, mutant=None):
    if os.environ.get("PYTHONHASHSEED") != "0":  # sets of strings must iterate in the same order every time
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    if mutant:
        mutate(mutant)
    gc.freeze()
    gc.set_threshold(100_000)  # at its default the collector takes a fifth of the time
    for seed in range(int(first), int(first) + int(count)):
        try:
            print(f"seed {seed}: kept, over {run_in_virtual_time(weather_the_storm(seed))} changes", flush=True)
        except Broken as broken:
            sys.exit(f"seed {seed}: {broken} {broken.__notes__[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])

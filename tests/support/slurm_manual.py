"""The examples of docs/slurm-setup.md, for tests to run as they are printed."""

import re
from pathlib import Path

BLOCKS = re.findall(r"^```\w*\n(.*?)^```", (Path(__file__).parents[2] / "docs/slurm-setup.md").read_text(), re.M | re.S)


def example(saying):
    (block,) = (block for block in BLOCKS if saying in block)
    return block

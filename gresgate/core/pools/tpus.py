"""The TPU slice that a pod's selectors describe."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gresgate.core import names
from gresgate.core.errors import Invalid

# The dimensions of each accelerator's topologies, and the start of its machine types.
_KNOWN = {
    "tpu-v4-podslice": (3, "ct4p-hightpu"),
    "tpu-v5p-slice": (3, "ct5p-hightpu"),
    "tpu-v5-lite-podslice": (2, "ct5lp-hightpu"),
    "tpu-v6e-slice": (2, "ct6e-standard"),
    "tpu7x": (3, "tpu7x-standard"),
}
_TOPOLOGY = re.compile(r"[1-9][0-9]{0,2}(x[1-9][0-9]{0,2}){1,2}")


class TpuSlice(NamedTuple):
    accelerator: str
    topology: str
    hosts: int
    machine_type: str  # empty for an accelerator that is newer than the table


def tpu_slice(selector: Mapping[str, str], chips_a_host: int) -> TpuSlice:
    """Reads the slice from a pod's node selector.

    A pod takes all the chips of its host, so its request says how large a host is.
    """
    accelerator, topology = selector.get(names.TPU_ACCELERATOR, ""), selector.get(names.TPU_TOPOLOGY, "")
    if not (accelerator and topology):
        raise Invalid(f"a pod that asks for {names.TPU} must select {names.TPU_ACCELERATOR} and {names.TPU_TOPOLOGY}")
    if not _TOPOLOGY.fullmatch(topology):
        raise Invalid(f"{names.TPU_TOPOLOGY}: {topology!r} is not a topology; write it like 2x4 or 2x2x4")
    sides = [int(side) for side in topology.split("x")]
    dimensions, family = _KNOWN.get(accelerator, (len(sides), ""))
    if dimensions != len(sides):
        raise Invalid(
            f"{names.TPU_TOPOLOGY}: {topology!r} has {len(sides)} dimensions, and {accelerator} has {dimensions}"
        )
    hosts, spare = divmod(math.prod(sides), chips_a_host)
    if spare:
        raise Invalid(f"the {math.prod(sides)} chips of topology {topology} do not divide into pods of {chips_a_host}")
    return TpuSlice(accelerator, topology, hosts, family and f"{family}-{chips_a_host}t")


def is_placed_by_policy(accelerator: str) -> bool:
    """Says whether GKE takes the topology of such a slice from a workload policy, and refuses it in the request."""
    return accelerator == "tpu7x"

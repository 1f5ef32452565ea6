"""How tightly slices are packed.

Seeded requests arrive at eight nodes of eight H100s, hold a slice for a while and leave. One that does not fit on
arrival is turned away. gresgate's contender is the gate's own inventory, and sees no more than the others do.
"""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import product
from statistics import mean
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from rich.console import Console
from rich.progress import track
from rich.table import Table

from gresgate.core.mig.gpu_node import Gpu, GpuNode, GpuNodeSpec, GpuNodeStatus, GpuState
from gresgate.core.objects.demand import Demand, SliceRequest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.objects.records import Metadata
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.search import Search
from gresgate.lab.played.models import MODELS

NODES, GPUS_A_NODE, SLOTS = 8, 8, 8
LOADS = (0.8, 0.9)
_MODEL = MODELS["h100-80gb"].model
_ASKED = ("1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb")
_MIXES = {"uniform": (1, 1, 1, 1, 1, 1), "small": (30, 25, 20, 10, 10, 5), "large": (5, 10, 10, 20, 25, 30)}
_SIZE = {p.name: p.size for p in _MODEL.profiles}
_MASKS = {p.name: [(2**p.size - 1) << start for start in p.starts] for p in _MODEL.profiles if p.name in _ASKED}


class Request(NamedTuple):
    arrives: float
    profile: str
    lasts: float


class Contender(Protocol):
    def take(self, number: int, profile: str) -> bool: ...

    def free(self, number: int) -> None: ...


class Gresgate:
    def __init__(self) -> None:
        self._inventory = Inventory()
        self._pods = {
            name: Pod(PodRef("", "", ""), claim="-", demand=Demand(slices=(SliceRequest(name, ()),))) for name in _ASKED
        }
        for name in map(str, range(NODES)):
            gpus = tuple(Gpu(f"{name}/{index}", index, _MODEL.name, GpuState.READY) for index in range(GPUS_A_NODE))
            status = GpuNodeStatus("boot", surveyed=True, models=(_MODEL,), gpus=gpus)
            record = GpuNode(Metadata(name), GpuNodeSpec("pool", carve=True, in_slurm=False), status)
            self._inventory.update_node(name, Node(name, boot_id="boot"), record)

    def take(self, number: int, profile: str) -> bool:
        pod = replace(self._pods[profile], ref=PodRef("", "", str(number)))
        if placement := Search(pod, self._inventory).best(self._inventory.nodes):
            self._inventory.assume(pod, placement)
        return placement is not None

    def free(self, number: int) -> None:
        self._inventory.forget(str(number))


class Baseline:
    """Takes the free place of least `cost(slots in use on its GPU, its slots)`, and the first among equals."""

    def __init__(self, cost: Callable[[int, int], Any]) -> None:
        self._cost = cost
        self._used = [0] * (NODES * GPUS_A_NODE)
        self._held: dict[int, tuple[int, int]] = {}

    def take(self, number: int, profile: str) -> bool:
        places = ((used, mask) for used in dict.fromkeys(self._used) for mask in _MASKS[profile] if not used & mask)
        if (best := min(places, key=lambda place: self._cost(*place), default=None)) is None:
            return False
        gpu, mask = self._held[number] = self._used.index(best[0]), best[1]
        self._used[gpu] |= mask
        return True

    def free(self, number: int) -> None:
        gpu, mask = self._held.pop(number)
        self._used[gpu] ^= mask


@cache
def _still_possible(used: int) -> int:
    return sum(mask.bit_count() for masks in _MASKS.values() for mask in masks if not mask & used)


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "emptiest_gpu": lambda: Baseline(lambda used, _: used.bit_count()),
    "first_fit": lambda: Baseline(lambda *_: 0),
    "least_loss": lambda: Baseline(
        lambda used, mask: (_still_possible(used) - _still_possible(used | mask), -used.bit_count())
    ),
    "gresgate": Gresgate,
}


def workload(mix: str, load: float, seed: int, requests: int) -> Iterator[Request]:
    """Offers `load` times the cluster's slots. Durations are log-normal, with a mean of 1."""
    dice, weights, now = random.Random(seed), _MIXES[mix], 0.0
    mean_size = sum(_SIZE[name] * weight for name, weight in zip(_ASKED, weights, strict=True)) / sum(weights)
    for _ in range(requests):
        now += dice.expovariate(load * NODES * GPUS_A_NODE * SLOTS / mean_size)
        yield Request(now, dice.choices(_ASKED, weights)[0], dice.lognormvariate(-0.5, 1))


def turned_away(contender: Contender, requests: list[Request]) -> float:
    """Returns the share of slots that is turned away. The first tenth fills the cluster, and is not counted."""
    departures: list[tuple[float, int]] = []
    outcomes = []
    for number, request in enumerate(requests):
        while departures and departures[0][0] <= request.arrives:
            contender.free(heapq.heappop(departures)[1])
        if placed := contender.take(number, request.profile):
            heapq.heappush(departures, (request.arrives + request.lasts, number))
        outcomes.append((_SIZE[request.profile], placed))
    counted = outcomes[len(requests) // 10 + 1 :]
    return sum(size for size, placed in counted if not placed) / sum(size for size, _ in counted)


def measure(seeds: Iterable[int], requests: int) -> dict[str, Any]:
    runs: dict[tuple[float, str, str], list[float]] = {}
    seeds = list(seeds)
    for load, mix, seed in track(
        list(product(LOADS, _MIXES, seeds)), "Packing", console=Console(stderr=True), transient=True
    ):
        arrivals = list(workload(mix, load, seed, requests))
        for name, contender in CONTENDERS.items():
            runs.setdefault((load, mix, name), []).append(turned_away(contender(), arrivals))
    shares = {
        str(load): {mix: {name: mean(runs[load, mix, name]) for name in CONTENDERS} for mix in _MIXES} for load in LOADS
    }

    def ratio(mixes: dict[str, dict[str, float]]) -> float | None:
        ours, theirs = (sum(mix[name] for mix in mixes.values()) for name in ("gresgate", "first_fit"))
        return ours / theirs if theirs else None

    ratios = {load: ratio(mixes) for load, mixes in shares.items()}
    return {"ratio_to_first_fit": ratios, "turned_away": shares, "seeds": seeds, "requests": requests}


def table(report: dict[str, Any]) -> Table:
    ratios = ", ".join(
        f"{ratio:.2f} at load {load}" for load, ratio in report["ratio_to_first_fit"].items() if ratio is not None
    )
    headings = (name.replace("_", " ") for name in CONTENDERS)
    result = Table(
        "load",
        "mix",
        *headings,
        title="Share of requested slots turned away",
        caption=f"gresgate to first fit: {ratios}",
    )
    for load, mixes in report["turned_away"].items():
        for mix, shares in mixes.items():
            result.add_row(load, mix, *(f"{share:.1%}" for share in shares.values()))
    return result

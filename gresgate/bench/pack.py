"""How tightly slices are packed.

Seeded requests arrive at eight nodes of eight H100s, hold a slice for a while and leave. One that does not fit on
arrival is turned away. gresgate's contender is the gate's own inventory, and sees no more than the others do. One
more contender runs the gate's whole cycle with half of the pods movable, and admits a request once its moves are done.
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

from gresgate.core import names
from gresgate.core.mig.gpu_node import Allocation, Gpu, GpuNode, GpuNodeSpec, GpuNodeStatus, GpuState, reserving
from gresgate.core.objects.demand import Demand, SliceRequest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.core.objects.records import Metadata, OwnerReference
from gresgate.core.scheduling.inventory import Inventory, Placement
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.state import State
from gresgate.lab.played.models import MODELS

NODES, GPUS_A_NODE, SLOTS = 8, 8, 8
LOADS = (0.8, 0.9)
LOAD_WITH_MOVES = 0.9  # one only, for that contender takes longer than all the others together
_MODEL = MODELS["h100-80gb"].model
_ASKED = ("1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb")
_MIXES = {"uniform": (1, 1, 1, 1, 1, 1), "small": (30, 25, 20, 10, 10, 5), "large": (5, 10, 10, 20, 25, 30)}
_WITH_MOVES = "half_movable"
_MEAN_SECONDS = 3600  # of a request, which matters only beside the pause between moves
_POLICY = Policy("bench", frozenset(_ASKED), (), reserve_after_seconds=120, unschedulable_seconds=30)
_DEMANDS = {name: Demand(slices=(SliceRequest(name, ()),)) for name in _ASKED}
_SIZE = {p.name: p.size for p in _MODEL.profiles}
_MASKS = {p.name: [(2**p.size - 1) << start for start in p.starts] for p in _MODEL.profiles if p.name in _ASKED}


class Request(NamedTuple):
    arrives: float
    profile: str
    lasts: float


class Contender(Protocol):
    def take(self, number: int, profile: str, now: float = 0) -> bool: ...

    def free(self, number: int) -> None: ...


class Gresgate:
    def __init__(self) -> None:
        self._inventory = Inventory()
        _add_nodes(self._inventory)

    def take(self, number: int, profile: str, now: float = 0) -> bool:
        pod = _pod(number, profile)
        if placement := Search(pod, self._inventory).best(self._inventory.nodes):
            self._inventory.assume(pod, placement)
        return placement is not None

    def free(self, number: int) -> None:
        self._inventory.forget(str(number))


class GresgateWithMoves:
    """Plays the API server, the extender and the pods' controllers around the gate's cycle. They take no time."""

    def __init__(self) -> None:
        self._state = State(_POLICY)
        self._cluster = self._state.cluster
        self._pods: dict[str, Pod] = {}  # by controller
        self.now = 0.0
        self.admitted = self.moves = 0
        _add_nodes(self._cluster)

    def take(self, number: int, profile: str, now: float = 0) -> bool:
        self.now = now * _MEAN_SECONDS
        controller = OwnerReference("batch/v1", "Job", "", str(number))
        pod = replace(_pod(number, profile), controller=controller, movable=number % 2 == 0)
        if placement := Search(pod, self._cluster).best(self._cluster.nodes):  # as a cycle would, at half the cost
            self._bind(replace(pod, created=self.now), placement)
        else:
            self._create(pod)
            while self._cycle():
                pass
        if not self._pods[str(number)].node:
            self.free(number)
            return False
        self.admitted += 1
        return True

    def free(self, number: int) -> None:
        self._delete(self._pods.pop(str(number)))

    def _cycle(self) -> bool:
        """Carries out one plan, and says whether it did anything."""
        self._state.cycle(self.now)
        plan = self._state.last
        for _, error in plan.failures:
            raise error
        for admission in plan.admit:
            assert admission.placement
            self._bind(admission.pod, admission.placement)
        for victim in (victim for eviction in plan.evict for victim in eviction.victims):
            self.moves += 1
            self._delete(victim)
            self._create(replace(victim, ref=PodRef("", "", f"moved-{self.moves}"), node=""))
        wanted = plan.reservations
        stale = [n for n in {*wanted, *self._cluster.reserved} if self._spec(n).reservations != wanted.get(n, ())]
        for name in stale:
            self._store(name, **reserving(wanted.get(name, ())))
        return bool(plan.evict or stale or plan.again_at == self.now or plan.admit)

    def _create(self, pod: Pod) -> None:
        self._update(replace(pod, created=self.now, gates=(names.GATE,)))

    def _bind(self, pod: Pod, to: Placement) -> None:
        new = (Allocation(p.gpu, p.profile, p.start, p.size, pod.ref, (), pod.claim, "") for p in to.places)
        self._store(to.node, allocations=(*self._spec(to.node).allocations, *new))
        self._update(replace(pod, node=to.node, gates=(), started=self.now))

    def _update(self, pod: Pod) -> None:
        assert pod.controller
        self._pods[pod.controller.uid] = pod
        self._state.update_pod(pod, True, self.now)

    def _delete(self, pod: Pod) -> None:
        self._state.update_pod(pod, False, self.now)
        if pod.node:
            self._store(pod.node, allocations=tuple(a for a in self._spec(pod.node).allocations if a.pod != pod.ref))

    def _spec(self, name: str) -> GpuNodeSpec:
        return self._cluster.nodes[name].record.spec

    def _store(self, name: str, **changes: Any) -> None:
        node = self._cluster.nodes[name]
        self._cluster.update_node(name, node.node, replace(node.record, spec=replace(node.record.spec, **changes)))


def _add_nodes(inventory: Inventory) -> None:
    for name in map(str, range(NODES)):
        gpus = tuple(Gpu(f"{name}/{index}", index, _MODEL.name, GpuState.READY) for index in range(GPUS_A_NODE))
        status = GpuNodeStatus("boot", surveyed=True, models=(_MODEL,), gpus=gpus)
        record = GpuNode(Metadata(name), GpuNodeSpec("pool", carve=True, in_slurm=False), status)
        inventory.update_node(name, Node(name, boot_id="boot"), record)


def _pod(number: int, profile: str) -> Pod:
    return Pod(PodRef("", "", str(number)), claim="-", demand=_DEMANDS[profile])


class Baseline:
    """Takes the free place of least `cost(slots in use on its GPU, its slots)`, and the first among equals."""

    def __init__(self, cost: Callable[[int, int], Any]) -> None:
        self._cost = cost
        self._used = [0] * (NODES * GPUS_A_NODE)
        self._held: dict[int, tuple[int, int]] = {}

    def take(self, number: int, profile: str, now: float = 0) -> bool:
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
        if placed := contender.take(number, request.profile, request.arrives):
            heapq.heappush(departures, (request.arrives + request.lasts, number))
        outcomes.append((_SIZE[request.profile], placed))
    counted = outcomes[len(requests) // 10 + 1 :]
    return sum(size for size, placed in counted if not placed) / sum(size for size, _ in counted)


def measure(seeds: Iterable[int], requests: int) -> dict[str, Any]:
    runs: dict[tuple[float, str], dict[str, list[float]]] = {}
    seeds, moves, admitted = list(seeds), 0, 0
    for load, mix, seed in track(
        list(product(LOADS, _MIXES, seeds)), "Packing", console=Console(stderr=True), transient=True
    ):
        arrivals, contenders = list(workload(mix, load, seed, requests)), {n: make() for n, make in CONTENDERS.items()}
        with_moves = GresgateWithMoves()
        for name, contender in (contenders | ({_WITH_MOVES: with_moves} if load == LOAD_WITH_MOVES else {})).items():
            runs.setdefault((load, mix), {}).setdefault(name, []).append(turned_away(contender, arrivals))
        moves, admitted = moves + with_moves.moves, admitted + with_moves.admitted
    shares = {
        str(load): {mix: {name: mean(each) for name, each in runs[load, mix].items()} for mix in _MIXES}
        for load in LOADS
    }

    def ratio(load: float, contender: str) -> float | None:
        ours, theirs = (sum(mix[name] for mix in shares[str(load)].values()) for name in (contender, "first_fit"))
        return ours / theirs if theirs else None

    return {
        "ratio_to_first_fit": {str(load): ratio(load, "gresgate") for load in LOADS},
        _WITH_MOVES: {
            "load": LOAD_WITH_MOVES,
            "ratio_to_first_fit": ratio(LOAD_WITH_MOVES, _WITH_MOVES),
            "moves_per_admitted_pod": moves / admitted,
        },
        "turned_away": shares,
        "seeds": seeds,
        "requests": requests,
    }


def table(report: dict[str, Any]) -> Table:
    ratios = ", ".join(
        f"{ratio:.2f} at load {load}" for load, ratio in report["ratio_to_first_fit"].items() if ratio is not None
    )
    caption, moving, columns = f"gresgate to first fit: {ratios}", report[_WITH_MOVES], (*CONTENDERS, _WITH_MOVES)
    if (ratio := moving["ratio_to_first_fit"]) is not None:
        caption += f"\nWith half movable: {ratio:.2f}, for {moving['moves_per_admitted_pod']:.3f} moves a pod admitted"
    headings = (name.replace("_", " ") for name in columns)
    result = Table("load", "mix", *headings, title="Share of requested slots turned away", caption=caption)
    for load, mixes in report["turned_away"].items():
        for mix, shares in mixes.items():
            result.add_row(load, mix, *(f"{shares[name]:.1%}" if name in shares else "" for name in columns))
    return result

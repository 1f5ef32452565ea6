"""Decides where a pod's slices should go among the GPUs of one node."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gresgate.core.mig.geometry import Layout, Option
from gresgate.core.mig.gpu_node import Place
from gresgate.core.objects.profiles import parse_profile

# Hardest-first placement rarely needs to go back at all. The bound keeps a hopeless request from stalling the service.
_DEAD_ENDS = 200

Cost = tuple[float, int]
_Step = tuple[int, Option]  # the GPU's position, and the place on it


class Packing(NamedTuple):
    cost: Cost
    places: tuple[Place, ...]  # in the order of the profiles asked for


def pack(gpus: Mapping[str, Layout], profiles: tuple[str, ...]) -> Packing | None:
    """Returns the cheapest places that it finds for all the slices, or None if they do not fit."""
    layouts, uuids = tuple(gpus.values()), tuple(gpus)
    steps = _search(layouts, profiles)
    if steps is None:
        return None
    cost = sum(option.loss for _, option in steps), -sum(layouts[gpu].slots_used for gpu, _ in steps)
    return Packing(cost, tuple(Place(uuids[gpu], o.profile.name, o.start, o.profile.size) for gpu, o in steps))


def can_pack(layouts: tuple[Layout, ...], profiles: tuple[str, ...]) -> bool:
    return _search(layouts, profiles) is not None


def cost_on(layout: Layout, option: Option) -> Cost:
    """Ranks a place. Between equal losses the fuller GPU wins, which leaves whole GPUs for large slices."""
    return option.loss, -layout.slots_used


def hardest_first(profiles: Sequence[str]) -> list[int]:
    return sorted(range(len(profiles)), key=lambda i: parse_profile(profiles[i]), reverse=True)


@lru_cache(maxsize=1024)  # sixteen times as many save a tenth of the searches, and look like a leak for an hour
def _search(layouts: tuple[Layout, ...], profiles: tuple[str, ...]) -> tuple[_Step, ...] | None:
    order = hardest_first(profiles)
    dead_ends: set[tuple[int, ...]] = set()

    def place(layouts: tuple[Layout, ...], done: int) -> list[_Step] | None:
        if done == len(order):
            return []
        position = tuple(sorted(map(id, layouts)))
        if position in dead_ends:
            return None
        for gpu, option in _choices(layouts, profiles[order[done]]):
            if len(dead_ends) > _DEAD_ENDS:
                return None
            rest = place((*layouts[:gpu], option.after, *layouts[gpu + 1 :]), done + 1)
            if rest is not None:
                return [(gpu, option), *rest]
        dead_ends.add(position)
        return None

    steps = place(layouts, 0)
    return None if steps is None else tuple(steps[order.index(i)] for i in range(len(order)))


def _choices(layouts: tuple[Layout, ...], profile: str) -> Iterator[_Step]:
    steps = ((layouts.index(layout), option) for layout in dict.fromkeys(layouts) for option in layout.options(profile))
    return iter(sorted(steps, key=lambda step: cost_on(layouts[step[0]], step[1])))

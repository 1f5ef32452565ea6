"""Finds nodes by the layouts of their GPUs. Layouts are few, so a search costs the same at any cluster size."""

from bisect import bisect_left, insort
from collections.abc import Container, Iterator, Set
from operator import attrgetter, itemgetter

from gresgate.core.mig.geometry import Layout
from gresgate.core.mig.packing import Cost, cost_on

_Ranking = list[tuple[Cost, list[list[str]]]]  # cheapest first: for each cost, the nodes of each layout that has it


class LayoutIndex:
    def __init__(self) -> None:
        self._nodes_with: dict[Layout, list[str]] = {}  # sorted: filling in one order lets the last nodes drain
        self._rankings: dict[str, _Ranking] = {}  # by profile

    def update(self, name: str, before: Set[Layout], after: Set[Layout]) -> None:
        for layout in before - after:
            names = self._nodes_with[layout]  # it stays when it is empty, so that the rankings stay true
            del names[bisect_left(names, name)]
        for layout in after - before:
            if layout not in self._nodes_with:
                self._nodes_with[layout] = []
                for profile, ranking in self._rankings.items():
                    self._rank(layout, profile, ranking)
            insort(self._nodes_with[layout], name)

    def tightest_first(self, profile: str, among: Container[str]) -> Iterator[str]:
        """Yields the nodes that have a place for the profile, in the order of their best GPU."""
        seen: set[str] = set()
        for equals in filter(any, map(itemgetter(1), self._ranking(profile))):
            for names in sorted(equals):
                for name in filter(among.__contains__, names):
                    if name not in seen:
                        seen.add(name)
                        yield name

    def emptiest_first(self) -> Iterator[str]:
        """Yields the nodes by their emptiest GPU. A node comes once for each layout that it has."""
        layouts = sorted(self._nodes_with, key=attrgetter("slots_used"))
        return (name for layout in layouts for name in self._nodes_with[layout])

    def _ranking(self, profile: str) -> _Ranking:
        if profile in self._rankings:
            return self._rankings[profile]
        ranking: _Ranking = []
        for layout in self._nodes_with:
            self._rank(layout, profile, ranking)
        if ranking:  # users can make up any number of profiles that no GPU offers
            self._rankings[profile] = ranking
        return ranking

    def _rank(self, layout: Layout, profile: str, ranking: _Ranking) -> None:
        if options := layout.options(profile):
            cost = cost_on(layout, options[0])
            position = bisect_left(ranking, cost, key=itemgetter(0))
            if position == len(ranking) or ranking[position][0] != cost:
                ranking.insert(position, (cost, []))
            ranking[position][1].append(self._nodes_with[layout])

"""A GpuPool's status, added up from its nodes."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from gresgate.core.mig.geometry import Layout


def free_slices(layouts: Counter[Layout]) -> dict[str, int]:
    """Counts how many slices of each profile could be carved, were it the only one asked for."""
    free: Counter[str] = Counter()
    for layout, gpus in layouts.items():
        for profile in layout.model.profiles:
            free[profile.name] += gpus * _capacity(layout, profile.name)
    return dict(sorted(free.items()))


def overlaps(name: str, selections: Iterable[tuple[str, ...]]) -> str:
    """Describes the nodes that this GpuPool shares with others.

    Each selection lists the pools that select one node, the winner first.
    """
    tally = Counter(pools for pools in selections if name in pools)
    return "; ".join(
        f"{' and '.join(pools)} select the same {nodes} node(s), and {pools[0]} has them"
        for pools, nodes in sorted(tally.items())
    )


@cache
def _capacity(layout: Layout, profile: str) -> int:
    options = layout.options(profile)
    return 1 + _capacity(options[0].after, profile) if options else 0

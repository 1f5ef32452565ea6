"""The order of a job's nodes. Each pod of a gang stores its index in it, so it may never change.

It is the order of ClusterShell's NodeSet, which the first release used, but which takes seconds for a thousand names
like x1000c0s1b0n0. Names that differ only in their numbers are merged into blocks such as r[1-2]n[1,3], and the largest
block comes first.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import product
from operator import or_

_NUMBER = re.compile(r"[0-9]+")
_Numbers = tuple[str, ...]  # of one name, as they are spelt
_Axes = list[list[str]]  # for each number of a pattern, the values that it takes, in ascending order
_Block = tuple[int, ...]  # for each axis, a bit for each of the values that the block has


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    by_pattern: dict[str, set[_Numbers]] = defaultdict(set)
    for name in names:
        by_pattern[_NUMBER.sub("%s", name.replace("%", "%%"))].add(tuple(_NUMBER.findall(name)))
    return tuple(
        pattern % numbers for pattern in sorted(by_pattern) for numbers in _block_by_block(by_pattern[pattern])
    )


def _block_by_block(names: set[_Numbers]) -> Iterable[_Numbers]:
    axes = [sorted(set(values), key=lambda value: (len(value), value)) for values in zip(*names, strict=True)]
    if math.prod(map(len, axes)) == len(names):
        return product(*axes)
    bits = [{value: 1 << place for place, value in enumerate(axis)} for axis in axes]
    blocks = [tuple(map(dict.__getitem__, bits, numbers)) for numbers in names]
    rank = cache(partial(_rank, axes=axes))
    blocks.sort(key=rank)
    for merge in (_merge_neighbours, partial(_merge_any, lines_through=cache(_lines_through))):
        while len(merged := merge(blocks)) < len(blocks):
            blocks = sorted(merged, key=rank)
    return (numbers for block in blocks for numbers in product(*map(_values, block, axes)))


def _rank(block: _Block, axes: _Axes) -> tuple[int, list[tuple[int, str, str]]]:
    """Sorts by size, and then on each axis by length, first value and last value. Here values compare as text."""
    spans = [
        (-bits.bit_count(), axis[(bits & -bits).bit_length() - 1], axis[bits.bit_length() - 1])
        for bits, axis in zip(block, axes, strict=True)
    ]
    return -math.prod(map(int.bit_count, block)), spans


def _merge_neighbours(blocks: list[_Block]) -> list[_Block]:
    """Merges each run of blocks in which the next differs on one axis only from what has been merged so far."""
    merged = blocks[:1]
    for block in blocks[1:]:
        if sum(map(int.__ne__, merged[-1], block)) == 1:
            merged[-1] = tuple(map(or_, merged[-1], block))
        else:
            merged.append(block)
    return merged


def _merge_any(blocks: list[_Block], lines_through: Callable[[_Block], list[_Block]]) -> list[_Block]:
    """Lets each block go once through those after it, and take in any that differs from it on one axis only."""
    left = dict(enumerate(blocks))
    places_on: dict[_Block, list[int]] = defaultdict(list)
    for place, block in left.items():
        for line in lines_through(block):
            places_on[line].append(place)

    def partners(block: _Block, after: int) -> list[int]:
        return [p for line in lines_through(block) for p in places_on.get(line, ()) if p > after and p in left]

    for place in range(len(blocks)):
        last = place
        while place in left and (found := partners(left[place], last)):
            last = min(found)
            left[place] = tuple(map(or_, left[place], left.pop(last)))
    return list(left.values())


def _lines_through(block: _Block) -> list[_Block]:
    """Returns the block with each axis blanked in turn. Two blocks can be merged if they share one of these."""
    return [(*block[:axis], 0, *block[axis + 1 :]) for axis in range(len(block))]


def _values(bits: int, axis: list[str]) -> Iterator[str]:
    while bits:
        yield axis[(bits & -bits).bit_length() - 1]
        bits &= bits - 1

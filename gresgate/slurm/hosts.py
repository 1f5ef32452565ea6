"""Slurm's host lists, such as gpu[001-200]."""

import math
import re
from functools import lru_cache
from itertools import product

from gresgate.slurm.api import SlurmError
from gresgate.slurm.host_order import in_order

_MAX_HOSTS = 2**17  # twice what a Slurm cluster can have
_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_ITEM = rf"(?:[^\[\],]|\[{_RANGE}(?:,{_RANGE})*+\])++"
_LIST = re.compile(rf"(?:{_ITEM}(?:,{_ITEM})*+)?")


def expand(hosts: str) -> tuple[str, ...]:
    """Returns the names in a host list, in alphabetical order."""
    return tuple(sorted(names_in(hosts)))


@lru_cache(maxsize=32)  # the jobs of like pods exclude the same nodes, and then share one set
def names_in(hosts: str) -> frozenset[str]:
    return frozenset(as_listed(hosts))


def as_listed(hosts: str) -> list[str]:
    """Returns the names in a host list, in the list's own order."""
    if not _LIST.fullmatch(hosts):
        raise SlurmError(f"unreadable host list: {hosts[:100]!r}")
    names: list[str] = []
    for item in re.findall(_ITEM, hosts):
        names += _expand_item(item, _MAX_HOSTS - len(names)) if "[" in item else (item,)
    return names


@lru_cache(maxsize=1024)
def in_gang_order(hosts: str) -> tuple[str, ...]:
    """Returns a job's nodes in the order in which the pods of its gang take them."""
    return in_order(names_in(hosts))


def _expand_item(item: str, most: int) -> list[str]:
    pieces = re.split(r"[\[\]]", item)  # text and ranges, in turn
    brackets = [[_numbers(span) for span in piece.split(",")] for piece in pieces[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets) > most:
        raise SlurmError(f"a host list names more than {_MAX_HOSTS} nodes")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[str(n).zfill(width) for numbers, width in spans for n in numbers] for spans in brackets]
    return ["".join(parts) for parts in product(*choices)]


def _numbers(span: str) -> tuple[range, int]:
    """Returns the numbers of 008-012, and their width."""
    first, _, last = span.partition("-")
    if not (numbers := range(int(first), int(last or first) + 1)):
        raise SlurmError(f"unreadable host list: the range {span} runs backwards")
    return numbers, len(first)

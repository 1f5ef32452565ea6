"""Slurm's host lists."""

import random
import time
import timeit
from itertools import product

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from gresgate.slurm.host_order import in_order
from gresgate.slurm.hosts import expand, in_gang_order

PATTERNS = ["login", "n{}", "n-{}", "N{}x", "{}n", "r{}n{}", "r{}-n{}.ib", "ip-10-{}-{}", "x{}c{}s{}"]
IRREGULAR = {
    "cray": [f"x{1000 + n % 37}c{n % 8}s{n % 7}b{n % 2}n[0-1]" for n in range(5000)],
    "cloud": [f"ip-10-{n % 13}-{n % 251}-{n * 7 % 241}" for n in range(15000)],
}


@pytest.mark.parametrize("hosts", ["a", "n[8-12]", "n[008-012,099-100]x", "r[1-2]n[1,3-4],b,r1n1", "10.0.0.[1-3]"])
def test_a_list_names_what_clustershell_says_it_does(hosts):
    assert expand(hosts) == tuple(sorted(NodeSet(hosts)))


@pytest.mark.parametrize("naming", IRREGULAR)
def test_thousands_of_irregular_names_take_milliseconds(naming):
    hosts, began = ",".join(IRREGULAR[naming]), time.thread_time()
    names = expand(hosts)
    assert time.thread_time() - began < 0.1
    assert len(names) == len(set(IRREGULAR[naming])) * (2 if naming == "cray" else 1)


def test_the_order_of_a_gangs_nodes_does_not_depend_on_how_slurm_spells_them():
    assert in_gang_order("n10,n9,a") == in_gang_order("a,n[9-10]") == ("a", "n9", "n10")


@st.composite
def host_lists(draw):
    """Names of a few patterns, with so few values on each axis that they merge in many ways. Some have brackets."""
    spans = ["0", "1", "2", "9", "10", "01", "007", "[0-2]", "[1,10]", "[8-11]", "[01-02]"]
    items = []
    for pattern in draw(st.lists(st.sampled_from(PATTERNS), min_size=1, max_size=3)):
        axis = st.lists(st.sampled_from(spans), min_size=1, max_size=4, unique=True)
        numbers = st.tuples(*(st.sampled_from(draw(axis)) for _ in range(pattern.count("{}"))))
        items += [pattern.format(*values) for values in draw(st.lists(numbers, min_size=1, max_size=12))]
    return ",".join(draw(st.permutations(items)))


@given(host_lists())
def test_a_gangs_nodes_are_in_the_order_that_the_first_release_had_from_clustershell(hosts):
    assert in_gang_order(hosts) == tuple(NodeSet(hosts))


@pytest.mark.parametrize("seed", range(20))
def test_a_scattered_part_of_a_grid_is_in_clustershells_order_too(seed):
    chance = random.Random(seed)
    grid = [f"x{x}c{c}s{s}n{n}" for x, c, s, n in product((9, 10, 11), range(3), range(4), range(2))]
    hosts = ",".join(chance.sample(grid, chance.randrange(10, len(grid))))
    assert in_gang_order(hosts) == tuple(NodeSet(hosts))


def test_the_order_stays_whatever_later_versions_of_clustershell_do():
    assert in_gang_order("r1n1,r2n[1-2],r10n3,r3n9") == ("r2n1", "r2n2", "r1n1", "r10n3", "r3n9")


@pytest.mark.parametrize("naming", IRREGULAR)
def test_a_gang_on_a_thousand_irregular_names_is_put_in_order_in_milliseconds(naming):
    names = random.Random(0).sample(expand(",".join(IRREGULAR[naming])), 1000)
    assert min(timeit.repeat(lambda: in_order(names), timer=time.thread_time, number=1, repeat=3)) < 0.1
    assert sorted(in_gang_order(",".join(names))) == sorted(names)

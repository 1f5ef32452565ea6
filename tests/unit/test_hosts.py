"""Slurm's host lists."""

import time

import pytest
from ClusterShell.NodeSet import NodeSet

from gresgate.slurm.hosts import expand, in_gang_order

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

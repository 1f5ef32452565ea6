"""Where slices go."""

import gc
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gresgate.core.mig.geometry import layout_of
from gresgate.core.mig.gpu_node import Place
from gresgate.core.mig.packing import pack
from gresgate.core.objects.profiles import parse_profile
from gresgate.core.scheduling.search import Search
from gresgate.lab.played.gpus import EmulatedGpus
from gresgate.lab.played.models import MODELS
from tests.support.records import carved, inventory_of, slice_pod

H100 = MODELS["h100-80gb"].model
PLAIN = ("1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb")


def test_an_h100_has_298_layouts_of_which_19_are_full():
    def next_places(taken):
        options = (o for name in PLAIN for o in layout_of(H100, taken).options(name))
        return [Place("gpu", o.profile.name, o.start, o.profile.size) for o in options]

    seen, fresh = set(), {frozenset()}
    while fresh:
        seen |= fresh
        fresh = {taken | {place} for taken in fresh for place in next_places(taken)}
    assert (len(seen), sum(not next_places(taken) for taken in seen)) == (298, 19)


@given(st.data(), st.sampled_from(sorted(MODELS)), st.integers(1, 3))
def test_the_hardware_takes_whatever_is_packed(data, model, gpus):
    hardware = EmulatedGpus("node", MODELS[model], gpus)
    names = st.sampled_from([profile.name for profile in MODELS[model].model.profiles])
    for gpu in hardware.gpus:
        hardware.enable_mig(gpu.uuid)
    for profiles in data.draw(st.lists(st.lists(names, min_size=1, max_size=4), max_size=8)):
        if packing := pack({c.uuid: layout_of(c.model, c.instances) for c in hardware.cards()}, tuple(profiles)):
            assert [place.profile for place in packing.places] == profiles
            for place in packing.places:
                hardware.create(place)


@pytest.mark.parametrize(
    "profiles",
    [("3g.40gb", "4g.40gb"), ("1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"), ("1g.20gb", *["2g.20gb"] * 3)],
)
def test_slices_that_fill_a_gpu_in_only_one_way_are_found(profiles):
    assert pack({"gpu": layout_of(H100)}, profiles)


def test_profile_names_that_users_make_up_take_bounded_memory():
    def blocks_after_asking_for(compute):
        for gigabytes in range(1, 5000):
            assert not layout_of(H100).options(name := f"{compute}g.{gigabytes}gb")
            assert parse_profile(name).gigabytes == gigabytes
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after_asking_for(8)
    assert blocks_after_asking_for(9) - full < 1000


def test_fourteen_small_pods_touch_two_gpus_of_sixteen():
    inventory = inventory_of(carved("a", 8), carved("b", 8))
    for n in range(14):
        pod = slice_pod({"1g.10gb": 1}, f"pod-{n}")
        inventory.assume(pod, Search(pod, inventory).anywhere())
    assert len({placement.places[0].gpu for placement in inventory.assumed.values()}) == 2


def test_preferred_affinity_outweighs_packing():
    inventory = inventory_of(carved("a"), carved("b"))
    inventory.assume(first := slice_pod({"1g.10gb": 1}, "first"), Search(first, inventory).fit("a"))
    wish = {"weight": 1, "preference": {"matchExpressions": [{"key": "name", "operator": "In", "values": ["b"]}]}}
    picky = slice_pod(
        {"1g.10gb": 1}, affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    )
    assert [Search(pod, inventory).best_preferred("ab").node for pod in (slice_pod({"1g.10gb": 1}), picky)] == [
        "a",
        "b",
    ]

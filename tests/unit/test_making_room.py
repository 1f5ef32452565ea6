"""Stories about turns, caps, preemption and moves."""

from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import Place, Reservation
from gresgate.core.objects.budgets import Budget
from gresgate.core.objects.constraints import PodSelector
from gresgate.core.objects.records import OwnerReference
from gresgate.core.objects.switches import FOREVER, Switches
from gresgate.core.reasons import Reason
from gresgate.core.scheduling.evictions import forecast
from gresgate.core.scheduling.inventory import Placement
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.state import State
from gresgate.extender.choice import Unfit, choose
from tests.support.records import carved
from tests.support.stories import HOST, MEDIUM, POLICY, SMALL, WHOLE, Story, machine, pod

LARGE = {"4g.40gb": 1}
SIZES = {"1g.10gb": 1, "2g.20gb": 2, "3g.40gb": 4, "4g.40gb": 4, "7g.80gb": 8}


class Site(Story):
    """Nodes in one pool, of one GPU each by default."""

    def __init__(self, *nodes, policy=POLICY, gpus=1, **pool):
        super().__init__(policy=policy)
        self.now = 1000
        self.add_gpu_pool("pool", **pool)
        for name in nodes:
            self.set_node(machine(name), carved(name, gpus))

    def put(self, name, node, profile, start, movable=False, age=0, gpu=0, **spec):
        controller = OwnerReference("batch/v1", "Job", name, f"job-{name}")
        made = pod(name, {profile: 1}, **spec)
        self.create(replace(made, started=self.now - age, created=1, movable=movable, controller=controller))
        uuid = self.nodes[node][1].status.gpus[gpu].uuid
        self.bind(name, Placement(node, (Place(uuid, profile, start, SIZES[profile]),)))

    def victims(self):
        self.settle()
        return {victim.key for eviction in self.state.last.evict for victim in eviction.victims}

    def evict(self):
        victims = self.victims()
        for name in victims:
            self.change(name, kill_time=self.now + 30)
        self.settle()
        return victims

    def bind_admitted(self):
        self.settle()
        admitted = [name for name in self.cluster.assumed if not self.pods[name].node]
        for name in admitted:
            self.bind(name)
        return admitted

    def budget(self, allowed, **labels):
        self.cluster.budgets["b"] = Budget("b", PodSelector(("team",), tuple(labels.items())), allowed)


def preempting(*nodes, gpus=1):
    return Site(*nodes, gpus=gpus, preemption="LowerPriority")


def urgent(name="urgent", limits=LARGE, priority=100, **spec):
    return pod(name, limits, priority=priority, **spec)


def test_a_sweep_delays_another_namespace_by_one_turn_at_most():
    site = Site("a")
    site.create(*(pod(f"sweep-{n:03}", WHOLE, namespace="big") for n in range(200)))
    (running,) = site.bind_admitted()
    site.settle(after=600)  # so that the sweep has reserved the GPU
    site.create(pod("single", WHOLE, namespace="small"))
    order = []
    for _ in range(3):
        site.settle()
        site.delete(running)
        (running,) = site.bind_admitted()
        order.append(running)
    assert order == ["sweep-001", "single", "sweep-002"]


@pytest.mark.parametrize(("weights", "expected"), [({}, [7, 7]), ({"x": 6}, [12, 2])])
def test_namespaces_share_by_weight(weights, expected):
    site = Site("a", "b", policy=POLICY._replace(weights=weights))
    site.create(*(pod(f"{team}-{n}", SMALL, namespace=team) for team in "xy" for n in range(20)))
    admitted = site.bind_admitted()
    assert [sum(name.startswith(team) for name in admitted) for team in "xy"] == expected


def test_priority_goes_before_turns():
    site = Site("a", "b")
    site.put("held", "a", "7g.80gb", 0, namespace="rich")
    site.create(pod("poor", WHOLE, namespace="poor"), urgent(limits=WHOLE, namespace="rich"))
    assert site.bind_admitted() == ["urgent"]


def test_a_cap_counts_all_profiles_together_and_lifts_when_a_pod_leaves():
    site = Site("a", "b", maxGpusByNamespace={"team": 1})
    site.start(*(pod(f"small-{n}", SMALL) for n in range(4)))
    site.create(pod("whole", WHOLE), pod("half", MEDIUM), pod("other", MEDIUM, namespace="other"))
    assert sorted(site.bind_admitted()) == ["half", "other"]
    site.create(pod("fifth", SMALL))
    assert site.settle() == {"whole": Reason.NAMESPACE_AT_CAP, "fifth": Reason.NAMESPACE_AT_CAP}
    site.delete("small-0")
    assert site.bind_admitted() == ["fifth"]


def test_the_lowest_priority_goes_before_the_fewest_pods():
    site = preempting("a", "b")
    site.put("one", "a", "7g.80gb", 0, priority=5)
    for n in range(3):
        site.put(f"low-{n}", "b", "1g.10gb", n, priority=1)
    site.create(urgent())
    assert site.victims() == {"low-0", "low-1", "low-2"}


def test_the_fewest_pods_go_before_the_least_work_and_only_those_in_the_way():
    site = preempting("a", "b")
    site.put("old", "a", "2g.20gb", 0, age=900)
    site.put("beside", "a", "3g.40gb", 4)
    site.put("young-0", "b", "1g.10gb", 0)
    site.put("young-1", "b", "1g.10gb", 1)
    site.create(urgent())
    assert site.victims() == {"old"}


def test_among_equals_the_least_work_is_lost():
    site = preempting("a", "b")
    site.put("old", "a", "7g.80gb", 0, age=900)
    site.put("young", "b", "7g.80gb", 0, age=5)
    site.create(urgent())
    assert site.victims() == {"young"}


def test_the_room_is_kept_for_the_preemptor_and_both_sides_are_told():
    site = preempting("a")
    site.put("low", "a", "7g.80gb", 0)
    assert forecast(urgent(), site.cluster, site.now).message == "Room would be made on node a, by preempting team/low"
    site.create(pod("older", WHOLE, priority=0), urgent())
    site.settle()
    assert site.state.last.evict[0].why.message == "Preempted by pod team/urgent, which has priority 100"
    assert site.verdict("urgent").message == "Room is being made on node a, by preempting team/low"
    assert (site.evict(), site.victims(), site.holders()) == ({"low"}, set(), {"a": "urgent"})
    site.delete("low")
    assert site.bind_admitted() == ["urgent"]
    site.settle()
    assert site.holders() == {}


def test_an_older_pod_that_left_the_gate_and_lost_its_room_does_not_take_the_room_that_is_made():
    site = preempting("a")
    site.put("low", "a", "7g.80gb", 0)
    site.create(older := pod("older", WHOLE, priority=urgent().priority, preemptionPolicy="Never"))
    site.refuse(older.key, "0/1 nodes are available: 1 gresgate: no room for 7g.80gb.")
    site.settle(after=1)
    site.change(older.key, shown=(Reason.NO_SLICE_FREE, site.verdict(older.key).message))
    site.create(urgent())
    assert site.evict() == {"low"}
    site.delete("low")
    with pytest.raises(Unfit, match="no room"):
        choose(site.pods[older.key], ["a"], site.cluster)
    assert site.bind_admitted() == ["urgent"]


def test_nobody_is_evicted_until_the_ledger_has_the_reservation():
    site = preempting("a")
    site.put("low", "a", "7g.80gb", 0)
    site.create(urgent())
    site.state.cycle(site.now)
    assert (list(site.state.last.reservations), site.state.last.evict) == (["a"], [])


def test_room_that_is_being_made_is_not_reserved_for_a_higher_pod_that_cannot_use_it_yet():
    site = preempting("a")
    site.put("low", "a", "4g.40gb", 0)
    site.put("stays", "a", "3g.40gb", 4, priority=1000)
    site.create(urgent("patient", WHOLE, priority=500, preemptionPolicy="Never"))
    site.settle(after=POLICY.reserve_after_seconds - 1)
    site.create(urgent())
    assert site.evict() == {"low"}
    site.settle(after=2)
    assert site.holders() == {"a": "urgent"}
    site.delete("low")
    assert site.bind_admitted() == ["urgent"]
    site.settle()
    assert site.holders() == {"a": "patient"}


def test_a_reservation_does_not_move_to_a_gpu_that_is_emptied_for_another_pod():
    site = preempting("a", "b")
    site.put("stays", "a", "4g.40gb", 0, priority=1000)
    site.put("first", "b", "4g.40gb", 0)
    site.put("second", "b", "1g.10gb", 4)
    site.create(urgent("patient", WHOLE, namespace="other", preemptionPolicy="Never"))
    site.settle(after=POLICY.reserve_after_seconds)
    site.create(urgent(limits=WHOLE))
    assert site.evict() == {"first", "second"}
    site.delete("first")
    site.settle()
    assert site.holders() == {"a": "patient", "b": "urgent"}


@pytest.mark.parametrize(
    "spec",
    [
        {"priority": 0},
        {"preemptionPolicy": "Never"},
        {"nodeSelector": {"no": "such"}},
        {"limits": {"7g.80gb": 2}},
        {"limits": LARGE | {"cpu": 60}},  # which the pod beside the victim keeps from it
        {"limits": LARGE | {"example.com/dongle": 1}},
    ],
)
def test_nothing_is_evicted_for_a_pod_that_may_not_preempt_or_still_could_not_start(spec):
    site = preempting("a")
    site.put("low", "a", "4g.40gb", 0)
    site.create(pod("busy", {"cpu": 10}, ours=False, nodeName="a", priority=1000))
    site.create(urgent(**spec))
    assert (site.victims(), site.holders()) == (set(), {})


def test_a_pool_preempts_only_if_it_says_so_and_no_admin_has_paused():
    site = Site("a")
    site.put("low", "a", "7g.80gb", 0)
    site.create(urgent())
    assert site.victims() == set()
    site.add_gpu_pool("pool", preemption="LowerPriority")
    site.cluster.switches = Switches(paused_until=FOREVER)
    assert site.victims() == set()
    site.cluster.switches = Switches()
    assert site.victims() == {"low"}


def test_nothing_is_evicted_for_a_pod_at_its_cap():
    site = Site("a", "b", preemption="LowerPriority", maxGpusByNamespace={"team": 1})
    site.put("own", "a", "7g.80gb", 0, priority=100)
    site.put("low", "b", "7g.80gb", 0, namespace="other")
    site.create(urgent())
    assert site.victims() == set()


def test_a_budget_holds_across_preemptors():
    site = preempting("a", "b", "c")
    for node in "ab":
        site.put(f"guarded-{node}", node, "7g.80gb", 0, labels={"app": "web"})
    site.put("dearer", "c", "7g.80gb", 0, priority=5)
    site.budget(1, app="web")
    site.create(*(urgent(f"urgent-{n}", WHOLE) for n in range(3)))
    assert site.victims() == {"guarded-a", "dearer"}


def test_a_victim_that_the_api_server_refuses_is_replaced_by_another():
    site = preempting("a", "b")
    site.put("cheap", "a", "7g.80gb", 0)
    site.put("dearer", "b", "7g.80gb", 0, priority=5)
    site.create(urgent())
    assert site.victims() == {"cheap"}
    site.state.spare([site.pods["cheap"]], site.now + 60, site.now)
    assert (site.victims(), site.holders()) == ({"dearer"}, {"b": "urgent"})


def test_several_pods_share_the_room_of_one_victim():
    site = preempting("a", "b")
    site.put("first", "a", "7g.80gb", 0)
    site.put("second", "b", "7g.80gb", 0, age=10)
    site.create(*(urgent(f"urgent-{n}", SMALL) for n in range(7)))
    assert site.evict() == {"first"}
    site.delete("first")
    while site.bind_admitted():
        assert site.victims() == set()
    assert {each.node for name, each in site.pods.items() if name != "second"} == {"a"}


def crowded(*other_nodes):
    """Fills node a. The cheapest victim holds slots 4 and 5, and the next cheapest slots 0 to 3."""
    site = preempting("a", *other_nodes)
    site.put("front", "a", "4g.40gb", 0, priority=5)
    site.put("back", "a", "2g.20gb", 4)
    site.put("stays", "a", "1g.10gb", 6, priority=1000)
    return site


@pytest.mark.parametrize("priority", [100, 50])
def test_nobody_is_evicted_for_a_pod_whose_room_an_earlier_preemptor_could_spoil(priority):
    site = crowded()
    site.create(urgent("first", {"2g.20gb": 1}))
    assert site.evict() == {"back"}
    site.create(urgent("second", priority=priority))
    assert site.victims() == set()
    site.delete("back")
    assert site.victims() == set(), "the first is admitted, but the extender has yet to choose its slots"
    assert (site.bind_admitted(), site.evict()) == (["first"], {"front"})
    site.delete("front")
    assert site.bind_admitted() == ["second"]


@pytest.mark.parametrize("second", [{"limits": {"2g.20gb": 1}}, {"priority": 101}])
def test_a_pod_of_the_same_profile_or_of_higher_priority_does_not_wait_for_an_earlier_preemptor(second):
    site = crowded()
    site.create(urgent("first", {"2g.20gb": 1}))
    assert site.evict() == {"back"}
    site.create(urgent("second", **second))
    assert site.victims() == {"front"}


def test_a_pod_does_not_wait_for_an_earlier_preemptor_that_has_gone():
    site = crowded()
    site.create(urgent("first", {"2g.20gb": 1}), urgent("second"))
    site.state.cycle(site.now)
    assert list(site.state.last.evictions.by_pod) == ["first"]
    site.delete("first")
    assert site.victims() == {"front"}


@pytest.mark.parametrize(("priority_on_b", "victims"), [(10, {"back", "dearer"}), (1000, set())])
def test_unlike_members_of_a_gang_get_victims_on_different_gpus(priority_on_b, victims):
    site, gang = crowded("b"), {names.GANG: "training"}
    site.put("dearer", "b", "7g.80gb", 0, priority=priority_on_b)
    site.create(urgent("head", {"2g.20gb": 1}, annotations=gang), urgent("worker", annotations=gang))
    assert site.victims() == victims


def two_preemptors_on_a_node():
    site = preempting("a", gpus=2)
    site.put("large", "a", "4g.40gb", 0, priority=5)
    site.put("small", "a", "2g.20gb", 4, gpu=1)
    site.put("stays", "a", "3g.40gb", 4, priority=1000)
    site.put("stays-too", "a", "4g.40gb", 0, priority=1000, gpu=1)
    site.create(urgent("first", {"2g.20gb": 1}), urgent("second"))
    assert site.evict() == {"large", "small"}
    return site


def test_a_preemptor_does_not_start_on_the_gpu_that_is_cleared_for_another_and_does_not_hold_that_one_up():
    site = two_preemptors_on_a_node()
    site.delete("large")
    assert site.bind_admitted() == ["second"]
    site.delete("small")
    assert site.bind_admitted() == ["first"]


def test_the_extender_and_the_reason_go_by_the_reservation_of_each_gpu():
    site = two_preemptors_on_a_node()
    site.delete("large")
    site.create(pod("low", {"2g.20gb": 1}))
    assert choose(site.pods["second"], ["a"], site.cluster)[0].places[0].gpu == "a/0"
    with pytest.raises(Unfit, match="no room"):
        choose(site.pods["first"], ["a"], site.cluster)
    assert "reserved for pod team/second," in Search(site.pods["low"], site.cluster).obstacle("a").why


def test_a_higher_pod_that_drains_one_gpu_does_not_keep_a_preemptor_off_another():
    site = preempting("a", gpus=2)
    site.put("stays", "a", "1g.10gb", 0, priority=1000)
    site.put("low", "a", "4g.40gb", 0, gpu=1)
    site.put("stays-too", "a", "3g.40gb", 4, gpu=1, priority=1000)
    site.create(urgent("patient", WHOLE, priority=500, preemptionPolicy="Never"))
    site.settle(after=POLICY.reserve_after_seconds)
    site.create(urgent())
    assert site.evict() == {"low"}
    site.delete("low")
    assert site.bind_admitted() == ["urgent"]


def test_a_new_leader_evicts_nobody_else_while_the_victim_ends():
    site = preempting("a", "b")
    site.put("first", "a", "7g.80gb", 0)
    site.put("second", "b", "7g.80gb", 0, age=10)
    site.create(urgent())
    assert site.evict() == {"first"}
    pools, site.state = site.cluster.gpu_pools, State(POLICY)
    site.cluster = site.state.cluster
    site.cluster.gpu_pools.update(pools)
    for node, record in list(site.nodes.values()):
        site.set_node(node, record)
    site.create(*site.pods.values())
    assert (site.victims(), site.holders()) == (set(), {"a": "urgent"})


def test_an_eviction_is_called_off_when_its_pod_goes_or_finds_other_room():
    site = preempting("a", "b")
    site.put("low", "a", "7g.80gb", 0)
    site.put("high", "b", "7g.80gb", 0, priority=100)
    site.create(urgent("gone"))
    assert site.victims() == {"low"}
    site.delete("gone")
    assert (site.victims(), site.holders()) == (set(), {})
    site.create(urgent())
    assert site.victims() == {"low"}
    site.delete("high")
    assert (site.victims(), site.holders(), site.bind_admitted()) == (set(), {}, ["urgent"])


def test_a_node_whose_victim_never_ends_is_given_up():
    site = preempting("a", "b")
    site.put("stuck", "a", "7g.80gb", 0)
    site.put("next", "b", "7g.80gb", 0, age=10)
    site.create(urgent())
    assert site.evict() == {"stuck"}
    site.settle(after=89)
    assert site.victims() == set()
    site.settle(after=2)
    assert site.victims() == {"next"}


def test_a_gang_goes_whole_or_not_at_all():
    site, gang = preempting("a", "b"), {names.GANG: "training"}
    site.put("worker-0", "a", "7g.80gb", 0, annotations=gang)
    site.put("worker-1", "b", "7g.80gb", 0, annotations=gang, priority=200)
    site.create(urgent())
    assert site.victims() == set()
    site.create(urgent("top", priority=300))
    assert site.victims() == {"worker-0", "worker-1"}


@pytest.mark.parametrize(("members", "victims"), [(2, {"low-a", "low-b"}), (3, set())])
def test_a_gang_preempts_only_if_all_of_it_would_start(members, victims):
    site = preempting("a", "b")
    for node in "ab":
        site.put(f"low-{node}", node, "7g.80gb", 0)
    site.create(*(urgent(f"worker-{n}", WHOLE, annotations={names.GANG: "training"}) for n in range(members)))
    assert site.victims() == victims


def scattered(**pool):
    site = Site("a", "b", **pool)
    site.put("movable", "a", "1g.10gb", 0, movable=True)
    site.put("fixed", "b", "4g.40gb", 0)
    return site


def replacement_of(site, name):
    return replace(site.pods[name], ref=pod(f"{name}-2", SMALL).ref, node="", gates=(names.GATE,), created=site.now)


def test_a_moved_pod_has_its_place_kept_and_does_not_come_back():
    site = scattered()
    site.create(pod("whole", WHOLE))
    again = replacement_of(site, "movable")
    assert site.evict() == {"movable"}
    site.create(pod("rival", MEDIUM, namespace="other"))
    assert site.bind_admitted() == []
    site.create(again)
    assert site.bind_admitted() == ["movable-2"]
    site.delete("movable")
    assert site.bind_admitted() == ["whole"]
    assert (site.pods["movable-2"].node, site.pods["whole"].node) == ("b", "a")


def test_a_move_goes_before_a_preemption():
    site = scattered(preemption="LowerPriority")
    site.change("movable", priority=500)
    site.create(urgent(limits=WHOLE))
    assert site.victims() == {"movable"}
    assert site.state.last.evict[0].why.reason is Reason.MOVED


def test_no_pod_is_moved_without_a_place_a_mark_and_a_budget():
    for hindrance in (
        lambda site: site.put("filler", "b", "3g.40gb", 4),
        lambda site: site.change("movable", movable=False),
        lambda site: site.budget(0),
    ):
        hindrance(site := scattered())
        site.create(pod("whole", WHOLE))
        assert site.victims() == set()


def test_no_pod_is_moved_onto_a_gpu_that_drains_for_another():
    site = scattered()
    site.change("movable", priority=500)
    site.change_ledger("b", reservation=Reservation(pod("large", WHOLE).ref, 10, ("b/0",)))
    assert forecast(pod("whole", WHOLE), site.cluster, site.now) is None
    site.change_ledger("b", reservation=None)
    assert forecast(pod("whole", WHOLE), site.cluster, site.now).message.endswith("by moving team/movable")


def test_no_waiting_pod_reserves_the_gpu_that_a_moved_pod_is_to_go_to():
    site = scattered()
    site.put("beside", "a", "3g.40gb", 4)
    site.budget(0)
    site.create(urgent(nodeSelector={HOST: "a"}), pod("patient", WHOLE))
    site.settle(after=POLICY.reserve_after_seconds)
    assert site.holders() == {"a": "urgent"}
    site.budget(1)
    again = replacement_of(site, "movable")
    site.settle(after=1)
    assert (site.evict(), site.holders()) == ({"movable"}, {"a": "urgent"})
    site.create(replace(again, created=site.now))
    assert site.bind_admitted() == ["movable-2"]
    site.settle()
    assert site.holders() == {"a": "urgent", "b": "patient"}


def test_nobody_is_preempted_for_a_pod_whose_room_a_move_could_spoil():
    site = preempting("a", "b")
    site.put("front", "a", "4g.40gb", 0)
    site.put("movable", "a", "2g.20gb", 4, movable=True, priority=500)
    site.put("stays", "a", "1g.10gb", 6, priority=1000)
    site.put("fixed", "b", "4g.40gb", 0, priority=1000)
    site.create(pod("first", {"2g.20gb": 1}, nodeSelector={HOST: "a"}))
    assert site.evict() == {"movable"}
    site.create(urgent("second"))
    assert (site.victims(), site.holders()) == (set(), {"a": "first"})


def test_moves_pause_and_a_replacement_stays_put():
    site = Site("a", "b", "c")
    site.put("one", "a", "1g.10gb", 0, movable=True)
    site.put("two", "b", "1g.10gb", 0, movable=True, age=5)
    site.put("fixed", "c", "4g.40gb", 0)
    site.create(pod("whole-0", WHOLE), pod("whole-1", WHOLE))
    again = replacement_of(site, "one")
    assert site.evict() == {"one"}
    site.delete("one")
    site.create(again)
    assert sorted(site.bind_admitted()) == ["one-2", "whole-0"]
    site.settle(after=59)
    assert site.victims() == set()
    site.settle(after=1)
    assert "one-2" not in site.victims()


def test_each_kind_of_blocked_pod_gets_one_look_for_a_move_and_then_the_gate_rests():
    site = scattered()
    site.create(*(pod(f"huge-{n}", WHOLE, namespace=f"team-{n}", nodeSelector={HOST: "b"}) for n in range(20)))
    site.create(pod("last", WHOLE, namespace="z"))
    assert [site.settle(after=1) and site.victims() for _ in range(3)] == [set(), set(), {"movable"}]
    site.delete("last")
    for _ in range(65):
        site.settle(after=1)
    assert site.state.last.again_at > site.now + 30


@dataclass(frozen=True)
class Wish:
    profile: str
    priority: int
    movable: bool


WISHES = st.builds(Wish, st.sampled_from(sorted(SIZES)), st.integers(0, 2), st.booleans())


@settings(max_examples=150, deadline=None)
@given(st.lists(WISHES, min_size=4, max_size=16))
def test_every_eviction_serves_a_start_and_evictions_come_to_an_end(wishes):
    site, made = preempting("a", "b", "c"), 0
    for number, wish in enumerate(wishes):
        controller = OwnerReference("batch/v1", "Job", "job", f"job-{number}")
        new = pod(f"pod-{number}", {wish.profile: 1}, priority=wish.priority)
        site.create(replace(new, movable=wish.movable, controller=controller))
        for _ in range(50):
            while site.bind_admitted():
                pass
            site.settle(after=61)
            if not (evictions := site.state.last.evict):
                break
            gone = [victim for eviction in evictions for victim in eviction.victims]
            for eviction in (each for each in evictions if each.why.reason is Reason.PREEMPTED):
                assert all(victim.priority < eviction.reservation.priority for victim in eviction.victims)
            for victim in gone:
                site.delete(victim.key)
            while site.bind_admitted():
                pass
            assert all(site.pods[eviction.reservation.pod.uid].node for eviction in evictions)
            for victim in gone:
                made += 1
                site.create(
                    replace(victim, ref=pod(f"again-{made}", SMALL).ref, node="", gates=(names.GATE,), created=0)
                )
        else:
            raise AssertionError("the evictions never end")

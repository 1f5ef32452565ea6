"""What holds for the scheduling cycle whatever the cluster, on seeded random ones."""

import random

import pytest
from msgspec.structs import replace

from gresgate.core.objects.node import Taint
from gresgate.core.scheduling.cycle import plan
from gresgate.core.scheduling.search import Search
from tests.support.records import carved
from tests.support.stories import POLICY, SMALL, WHOLE, ZONE, Story, apart, machine, mounting, pod, spread

SEEDS = range(40)
CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


def some_node(rng, name):
    taints = rng.choice([(), (), (), (CORDON,), (Taint("team", "NoSchedule"),)])
    return machine(name, {ZONE: rng.choice("123")}, rng.choice([8, 64]), taints=taints, ready=rng.random() < 0.9)


def some_pod(rng, name):
    limits = {rng.choice(sorted(POLICY.profiles)): rng.choice([1, 1, 1, 2]), "cpu": rng.choice([0, 6, 30])}
    app = {"app": rng.choice("ab")}
    specs = [
        apart(**app),
        apart(ZONE, **app),
        spread(**app),
        {"nodeSelector": {ZONE: "1"}},
        mounting("typo"),
        *[{}] * 6,
    ]
    return pod(name, limits, {"app": rng.choice("abc")}, priority=rng.choice([0, 0, 1]), **rng.choice(specs))


def step(story, rng, name):
    """Makes one thing happen."""
    nodes, pods = sorted(story.nodes), sorted(story.pods)
    match rng.randrange(10):
        case 0 if len(nodes) < 6:
            story.set_node(some_node(rng, name), carved(name, rng.choice([1, 2])))
        case 1 if nodes:
            chosen = rng.choice(nodes)
            story.set_node(some_node(rng, chosen), story.nodes[chosen][1])
        case 2 if nodes and rng.random() < 0.2:
            story.delete_node(rng.choice(nodes))
        case 3 | 4 if pods:
            story.delete(rng.choice(pods))
        case 5 if nodes:
            spec = apart(ZONE, app="a") if rng.random() < 0.3 else {}
            story.create(pod(name, {"cpu": 5}, {"app": "b"}, ours=False, nodeName=rng.choice(nodes), **spec))
        case _:
            story.create(some_pod(rng, name))


def history(seed):
    """Yields the same story again after each few events. What a cycle admits is bound before the next."""
    rng, story = random.Random(seed), Story()
    for name in "xy":
        story.set_node(some_node(rng, name), carved(name))
    for turn in range(25):
        for event in range(rng.randrange(1, 5)):
            step(story, rng, f"n{turn}-{event}")
        yield story, rng
        story.settle()
        for name in sorted(story.cluster.assumed):
            story.bind(name)


def from_scratch(story, rng):
    """Gives a new gate the same objects, in any order."""
    fresh = Story()
    events = [lambda n=n: fresh.set_node(*n) for n in story.nodes.values()]
    events += [lambda p=p: fresh.create(p) for p in story.pods.values()]
    for event in rng.sample(events, len(events)):
        event()
    return fresh


def decisions(story):
    story.settle()
    return {name: story.verdict(name) for name in story.pods}, story.cluster.assumed


@pytest.mark.parametrize("seed", SEEDS)
def test_the_incremental_result_equals_one_from_scratch_in_any_order_of_events(seed):
    for story, rng in history(seed):
        first, second = from_scratch(story, rng), from_scratch(story, rng)
        assert decisions(first) == decisions(second)
        assert decisions(story) == decisions(first)


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_admitted_passes_the_filter_in_turn_and_what_waits_fits_nowhere(seed):
    for story, rng in history(seed):
        judge = from_scratch(story, rng).cluster
        decided = plan(story.cluster, story.state.queue, POLICY, story.now, story.state.last)
        for admission in decided.admit:
            assert Search(admission.pod, judge).fit(admission.placement.node) == admission.placement
            judge.assume(admission.pod, admission.placement)
        for waiting in (each for wait in decided.wait for each in wait.pods if not each.constraints.spread):
            assert not any(map(Search(waiting, judge).fit, judge.nodes))


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_a_namespace_holds_the_slots_that_are_allotted_or_assumed_for_it(seed):
    for story, _ in history(seed):
        story.settle()
        places = [place for placement in story.cluster.assumed.values() for place in placement.places]
        places += (allocation for _, record in story.nodes.values() for allocation in record.spec.allocations)
        assert story.cluster.shares.of("team") == sum(place.size for place in places) / 8


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_planning_changes_nothing(seed):
    for story, _ in history(seed):
        arguments = story.cluster, story.state.queue, POLICY, story.now, story.state.last
        assert plan(*arguments).admit == plan(*arguments).admit and story.cluster.assumed == {}


@pytest.fixture(scope="module")
def large():
    return Story(*(f"node-{number}" for number in range(3000)))


def effort_of_each_cycle(story):
    efforts = []
    while not efforts or story.state.last.again_at == story.now:
        before = story.cluster.effort
        story.state.cycle(story.now)
        efforts.append(story.cluster.effort - before)
    return efforts


def test_a_cycle_does_bounded_work_and_then_only_as_much_as_has_changed(large):
    large.create(*(pod(f"lost-{n}", SMALL, nodeSelector={"rack": str(n)}) for n in range(10)), pod("z", WHOLE))
    efforts = effort_of_each_cycle(large)
    assert len(efforts) >= 10 and max(efforts) < 2 * len(large.nodes)
    assert list(large.reasons().values()) == ["NoCarvingNode"] * 10 + ["Admitted"]
    node, record = large.nodes["node-7"]
    large.set_node(replace(node, labels={"rack": "3"}), record)
    assert effort_of_each_cycle(large) == [0] and large.reasons()["lost-3"] == "Admitted"


def test_preferred_affinity_costs_the_gate_nothing(large):
    wish = {"weight": 1, "preference": {"matchExpressions": [{"key": "rack", "operator": "Exists"}]}}
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    large.create(*(pod(f"picky-{n}", SMALL, affinity=affinity) for n in range(50)))
    assert sum(effort_of_each_cycle(large)) < len(large.nodes) and large.reasons()["picky-49"] == "Admitted"


def test_a_pod_that_waits_for_room_does_not_check_the_full_nodes_that_change():
    story = Story(*(f"node-{number:02}" for number in range(60)))
    story.start(*(pod(f"running-{number}", WHOLE) for number in range(60)))
    story.create(pod("waiting", WHOLE))
    story.settle()
    for node, record in list(story.nodes.values())[1:]:
        story.set_node(replace(node, version=2), record)
    assert effort_of_each_cycle(story) == [0] and story.reasons()["waiting"] == "NoSliceFree"

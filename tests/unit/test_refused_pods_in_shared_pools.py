"""A pod that kube-scheduler refuses for good must not keep a shared pool buying nodes."""

import pytest
from msgspec.structs import replace

from gresgate.core.mig.gpu_node import Slice
from tests.support.stories import WHOLE, Story, pod
from tests.unit.test_cycle import NIC, NO_NIC, arrive, provision

HOUR = 3600


def waiting_for_a_node():
    story = Story()
    story.add_gpu_pool("cloud", mig="Dynamic", provision=provision({"gpus": 1}))
    story.create(pod("a", WHOLE | NIC, tolerations=[{"operator": "Exists"}]))
    story.settle()
    return story


def test_a_node_stays_awaited_until_the_pod_that_was_admitted_to_it_has_been_tried():
    story = waiting_for_a_node()
    (claim,) = story.cluster.pool_claims
    arrive(story, claim)
    assert story.settle() == {"a": "Admitted"} and story.state.last.shared.awaited == {claim}
    story.refuse("a", NO_NIC)
    assert story.settle(after=30) == {"a": "Unschedulable"} and story.state.last.shared.awaited == set()


@pytest.mark.parametrize(("problem", "nodes"), [("", 1), ("cannot destroy it", 2)])
def test_no_second_node_is_bought_while_the_slice_of_a_failed_bind_is_being_destroyed(problem, nodes):
    story = waiting_for_a_node()
    (claim,) = story.cluster.pool_claims
    arrive(story, claim)
    node, record = story.nodes[f"{claim}-0"]
    left = Slice(record.status.gpus[0].uuid, "7g.80gb", 0, 8, "a", problem=problem)
    story.set_node(node, replace(record, status=replace(record.status, slices=(left,))))
    story.settle()
    assert len(story.cluster.pool_claims) == nodes


def test_a_node_is_bought_for_it_less_and_less_often_but_still_every_few_hours():
    story, bought_at = waiting_for_a_node(), []
    while story.now < 24 * HOUR:
        for claim in list(story.cluster.pool_claims):
            bought_at.append(story.now)
            arrive(story, claim)
            story.settle()
            story.refuse("a", NO_NIC)
            story.settle(after=30)
            story.delete_node(f"{claim}-0")
            del story.cluster.pool_claims[claim]
        story.settle(after=60)
    assert bought_at[1] < HOUR / 4 and bought_at[-1] > 17 * HOUR
    assert len(bought_at) <= 10

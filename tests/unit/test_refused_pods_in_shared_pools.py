"""A pod that kube-scheduler refuses for good must not keep a shared pool buying nodes."""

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

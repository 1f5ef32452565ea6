"""Node selectors, affinity and tolerations, which must mean what they mean to kube-scheduler."""

import pytest

from gresgate.core.objects.node import Node, Taint
from gresgate.core.objects.selectors import NodeRules, Preference, Requirement, Term, Toleration

LARGEST = 2**63 - 1


@pytest.mark.parametrize(
    ("on_node", "operator", "on_pod", "as_toleration", "as_affinity"),
    [
        ("950", "Gt", "900", True, True),
        ("900", "Gt", "950", False, False),
        ("900", "Gt", "900", False, False),
        ("900", "Lt", "900", False, False),
        ("9", "Lt", "10", True, True),
        ("10", "Lt", "9", False, False),
        ("0", "Gt", "-1", True, True),
        (str(LARGEST), "Gt", str(LARGEST - 1), True, True),
        (str(LARGEST + 1), "Gt", "0", False, False),
        ("0950", "Gt", "900", False, True),
        ("950", "Gt", "+900", False, True),
        ("1", "Gt", "-0", False, True),
        *((text, "Gt", "0", False, False) for text in ("", "high", "1.5", "1e3", "1_000", "0x10", "1\n")),
    ],
)
def test_gt_and_lt_compare_the_nodes_integer_with_the_pods(on_node, operator, on_pod, as_toleration, as_affinity):
    assert Toleration("sla", operator, on_pod).tolerates(Taint("sla", "NoSchedule", on_node)) == as_toleration
    assert Requirement("sla", operator, (on_pod,)).holds({"sla": on_node}) == as_affinity


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        (Toleration("sla", value="950"), True),
        (Toleration("sla", value="900"), False),
        (Toleration("sla", "Exists"), True),
        (Toleration(operator="Exists"), True),
        (Toleration("other", "Exists"), False),
        (Toleration("sla", "Exists", effect="NoExecute"), False),
        (Toleration("other", "Gt", "900"), False),
        (Toleration("sla", "Gt", "900", "NoExecute"), False),
        (Toleration("sla", "Gt", "900", "NoSchedule"), True),
    ],
)
def test_a_toleration_needs_the_taints_key_and_effect(toleration, tolerates):
    node = Node("node", taints=(Taint("sla", "NoSchedule", "950"), Taint("soft", "PreferNoSchedule")))
    assert NodeRules(tolerations=(toleration,)).allow(node) == tolerates


@pytest.mark.parametrize(
    ("operator", "values", "holds_for"),
    [
        ("In", ("1",), ["1"]),
        ("NotIn", ("1",), [None, "2"]),
        ("Exists", (), ["1", "2"]),
        ("DoesNotExist", (), [None]),
        ("Gt", ("1",), ["2"]),
        ("Gt", ("0", "1"), []),
        ("Near", ("1",), []),
    ],
)
def test_a_requirement_on_a_label_that_may_be_missing(operator, values, holds_for):
    requirement = Requirement("rack", operator, values)
    assert [rack for rack in (None, "1", "2") if requirement.holds({"rack": rack} if rack else {})] == holds_for


def test_one_required_term_is_enough_an_empty_one_selects_nothing_and_preferences_add_up():
    node = Node("a", labels={"rack": "1"})
    by_name = Term(match_fields=(Requirement("metadata.name", "In", ("a",)),))
    other_rack = Term((Requirement("rack", "In", ("2",)),))
    assert NodeRules(required=(other_rack, by_name)).select(node)
    assert not NodeRules(required=(other_rack, Term())).select(node)
    assert not NodeRules(selector=(("rack", "2"),), required=(by_name,)).select(node)
    wishes = Preference(3, by_name), Preference(50, other_rack), Preference(4, by_name)
    assert NodeRules(preferred=wishes).liking(node) == 7

"""Mutants that a storm of competing teams catches."""

from tests.simulation.mutants import Mutant

_SCHEDULING = "gresgate.core.scheduling"

MUTANTS = {
    "pods go by age alone": Mutant(
        f"{_SCHEDULING}.turns:_namespace_in_turn",
        '"" if pod.needs_job else pod.ref.namespace',
        '""',
        "end_pod",
        "passed over",
    ),
    "a sweep's reservation takes another namespace's turn": Mutant(
        f"{_SCHEDULING}.reservations:_overdue", "goes_before_others or ", "", "end_pod", "passed over"
    ),
    "a pod preempts its equals": Mutant(
        f"{_SCHEDULING}.preemption:cheapest_victims",
        "other.priority < pod.priority",
        "other.priority <= pod.priority",
        "small_pod large_pod urgent_pod",
        "no higher pod",
    ),
    "a policy of Never is ignored": Mutant(
        "gresgate.core.objects.pod:Pod.of",
        'spec.preemption_policy != "Never"',
        "True",
        "large_pod urgent_pod",
        "policy",
    ),
    "a pod is moved with no place to go": Mutant(
        f"{_SCHEDULING}.moves:Mover._have_places",
        "len(placements) < len(victims.pods)",
        "False",
        "small_pod large_pod movable",
        "serves no start",
        also=((f"{_SCHEDULING}.moves:keep_room", "elif not runs:", "else:"),),
    ),
    "the room is not kept for the pod that it was made for": Mutant(
        f"{_SCHEDULING}.plan:Plan.reservations",
        "self.evictions.by_pod.values()",
        "()",
        "small_pod large_pod urgent_pod movable",
        "serves no start",
        also=((f"{_SCHEDULING}.evictions:_Step.conclude", " and _is_stored(eviction, cluster)", ""),),
        is_rare=True,
    ),
}

"""The rule for bound pods, by the state of the pod and of its job."""

import pytest
from msgspec.structs import replace

from gresgate.core.objects.pod import JobMembership, Pod, PodRef, Run
from gresgate.core.slurm.jobs import Gone, Job, Tag, Unknown
from gresgate.core.slurm.orphans import brake_engages, grace_within, why_orphaned

REF = PodRef("team", "pod", "uid")
BOUND = Pod(REF, needs_job=True, node="n1", job=7, ticket=JobMembership("uid", "alice"), run=Run(7, 0, "n1"))
RUNNING = Job(7, ("RUNNING",), "alice", Tag("prod", REF), ("n1",))
ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE")
VIEWS = [
    (RUNNING, None),
    (Unknown("timed out"), None),
    (replace(RUNNING, states=("RUNNING", "CONFIGURING")), None),
    (replace(RUNNING, states=("HIBERNATING",)), None),
    (replace(RUNNING, states=("CANCELLED", "NEW_FLAG")), None),
    *((replace(RUNNING, states=(state,)), "JobEnded") for state in (*ENDED, "OUT_OF_MEMORY", "SUSPENDED")),
    (replace(RUNNING, states=("PENDING", "REQUEUED")), "JobEnded"),
    (replace(RUNNING, states=("RUNNING", "COMPLETING")), "JobEnded"),
    (replace(RUNNING, preempted=True), "JobEnded"),
    (replace(RUNNING, restarts=1), "JobEnded"),
    (replace(RUNNING, nodes=("n2",)), "JobEnded"),
    (Gone(), "JobVanished"),
    (replace(RUNNING, tag=None), "JobVanished"),
    (replace(RUNNING, tag=Tag("other", REF)), "JobVanished"),
    (replace(RUNNING, tag=Tag("prod", PodRef("team", "pod", "namesake"))), "JobVanished"),
]


@pytest.mark.parametrize(("view", "reason"), VIEWS)
def test_only_a_bound_and_unfinished_pod_is_judged_by_its_job(view, reason):
    verdict = why_orphaned(BOUND, view, "prod")
    assert (verdict and verdict.reason) == reason
    for spared in ({"node": ""}, {"finished": True}, {"needs_job": False}):
        assert why_orphaned(replace(BOUND, **spared), view, "prod") is None


@pytest.mark.parametrize(
    ("vanished", "bound", "holds"), [(10, 10, False), (11, 11, True), (11, 55, False), (11, 54, True)]
)
def test_the_brake_needs_over_ten_pods_and_over_a_fifth(vanished, bound, holds):
    assert brake_engages(vanished, bound) == holds


@pytest.mark.parametrize(("grace", "kill_wait", "given"), [(600, 30, 25), (10, 30, 10), (0, 30, 1), (30, 0, 1)])
def test_the_grace_ends_before_kill_wait_and_is_never_a_forced_delete(grace, kill_wait, given):
    assert grace_within(replace(BOUND, grace=grace), kill_wait) == given

"""When pods are stopped and replaced for their time limits."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.records import Metadata
from gresgate.core.objects.timing import Timing, warning_asked_in
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolSpec
from gresgate.core.scheduling.replacements import turns_of
from gresgate.core.scheduling.time_limits import TimeLimit, limit_of_pool
from tests.support.stories import SMALL, pod

AN_HOUR = GpuPool(Metadata("pool"), GpuPoolSpec(time_limit_seconds=3600))


def started(grace=30, **fields):
    return replace(pod("pod", SMALL, terminationGracePeriodSeconds=grace), started=1000, **fields)


@pytest.mark.parametrize(("asked", "grace"), [(600, 600), (0, 1), (3600, 1800)])
def test_the_grace_period_lies_before_the_limit(asked, grace):
    limit = limit_of_pool(started(asked), AN_HOUR, 300, now=1000)
    assert (limit.grace, limit.end) == (grace, 1000 + 3600)


def test_a_pod_that_is_past_a_new_limit_is_warned_first_and_the_warning_holds():
    assert limit_of_pool(started(), AN_HOUR, 300, now=90_000).stop == 90_300
    assert limit_of_pool(started(timing=Timing(stops_by=90_300)), AN_HOUR, 300, now=90_200).stop == 90_300


@pytest.mark.parametrize("text", ["5m", "-1", "", "1.5", "٣"])
def test_a_warning_is_asked_for_in_whole_seconds(text):
    with pytest.raises(Invalid, match="not a number of seconds"):
        warning_asked_in({names.WARN_SECONDS: text})


@given(starts=st.lists(st.integers(0, 100), min_size=2, max_size=30), life=st.integers(60, 10**6))
def test_the_turns_of_replicas_never_overlap_and_lie_within_their_lives(starts, life):
    limits = [(pod(f"pod-{n}", SMALL), TimeLimit("", start, start + life, 30)) for n, start in enumerate(starts)]
    turns = turns_of(limits, len(limits))
    assert len(turns) == len(limits)
    assert all(one.begins + one.seconds <= after.begins + 1e-6 for one, after in pairwise(turns))
    assert all(min(starts) < turn.begins <= turn.limit.stop - turn.seconds + 1e-6 for turn in turns)


def test_an_only_replica_is_not_replaced_early():
    assert turns_of([(started(), TimeLimit("", 0, 3600, 30))], 1) == []

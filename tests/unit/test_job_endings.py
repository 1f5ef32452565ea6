"""Whose job it is, and with what code it ends."""

import os
import subprocess
from contextlib import suppress
from signal import SIGKILL

import psutil
import pytest
from msgspec.structs import replace

from gresgate.core.objects.pod import JobMembership, Pod, PodRef
from gresgate.core.slurm.exit_codes import exit_code_of, ran_to_its_end
from gresgate.core.slurm.jobs import Job, Tag
from gresgate.core.slurm.ownership import Ownership
from gresgate.lab.processes import wait_for
from gresgate.slurm import placeholder

REF = PodRef("team", "pod", "uid")
POD = Pod(REF, job=7, ticket=JobMembership("uid", "alice"), finished=True)
JOB = Job(7, ("RUNNING",), "alice", Tag("prod", REF), uid=1000)


@pytest.mark.parametrize(
    ("changes", "ours"),
    [
        ({}, True),
        ({"user": "", "tag_is_command": True}, True),
        ({"user": "", "uid": 99}, True),
        ({"user": "bob", "uid": 1001}, False),
        ({"user": "alice@elsewhere", "uid": 1001}, False),
        ({"user": "", "uid": 1001}, False),
        ({"tag": Tag("other", REF), "tag_is_command": True}, False),
        ({"tag": None, "uid": 99}, False),
    ],
)
def test_a_copied_comment_does_not_make_a_job_ours(changes, ours):
    assert Ownership("prod", ["alice"]).covers(replace(JOB, **changes)) == ours


@pytest.mark.parametrize("name", ["", "alice@realm"])
def test_a_user_whom_slurmrestd_names_otherwise_is_known_by_the_uid_of_a_pods_job(name):
    ownership, job = Ownership("prod", ["alice"]), replace(JOB, user=name)
    assert (ownership.learn(job, POD), ownership.learn(job, POD)) == (True, False)
    assert [ownership.covers(replace(job, id=8, uid=uid)) for uid in (1000, 1001)] == [True, False]
    assert ownership.user_to_act_as(job) == ""


def test_a_stranger_whose_job_has_a_pods_id_teaches_no_uid():
    ownership = Ownership("prod", ["alice"])
    for tag in (None, JOB.tag):
        ownership.learn(replace(JOB, user="bob", uid=1001, tag=tag), POD)
    assert not ownership.covers(replace(JOB, user="bob", uid=1001))


def member(place, exit_code, created=0):
    return replace(POD, ticket=replace(POD.ticket, seat=place, seats=2), exit_code=exit_code, created=created)


@pytest.mark.parametrize(
    ("finished", "exit_code"),
    [
        ([], None),
        ([POD], 0),
        ([replace(POD, exit_code=3)], 3),
        ([member(0, 0), member(1, 0)], 0),
        ([member(0, 0), member(1, 3)], 3),
        ([member(0, 0)], None),
        ([member(1, 3)], 3),
        ([member(1, 0, created=5), member(1, 3), member(0, 0)], 0),
    ],
)
def test_a_job_completes_only_if_a_pod_succeeded_on_each_of_its_nodes(finished, exit_code):
    assert exit_code_of(finished) == exit_code


def test_a_pod_that_stopped_because_it_was_deleted_did_not_run_to_its_end():
    assert (ran_to_its_end(POD), ran_to_its_end(replace(POD, kill_time=1))) == (True, False)


@pytest.mark.parametrize(("told", "exit_code"), [(0, 0), (1, 1), (8, 8), (137, 137), (255, 255), (-1, 255), (256, 255)])
def test_the_script_exits_with_the_code_that_it_is_told_in_any_order(told, exit_code):
    script = psutil.Popen(["/bin/sh", "-c", placeholder.SCRIPT], start_new_session=True, stdout=subprocess.DEVNULL)
    try:
        wait_for(script.children, "the script to wait")
        for signal in reversed(placeholder.exit_signals(told)):
            script.send_signal(signal)
        assert script.wait(10) == exit_code
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, SIGKILL)

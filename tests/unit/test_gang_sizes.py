"""Which pods form a gang, how many they are, and which nodes of their job are still free."""

import pytest

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import JobMembership, Pod, PodRef
from gresgate.core.slurm.gangs import Gang, gang_of, pods_together, reading_sizes
from gresgate.core.slurm.job_settings import read_settings
from gresgate.core.slurm.jobs import Gone, Job, Tag, Unknown
from gresgate.core.slurm.unused_nodes import unused_nodes
from gresgate.lab.user import container

WITH_GPU, WITHOUT = ({"spec": {"containers": [container(limits)]}} for limits in ({"gpu": 1}, {"cpu": 1}))
AS_GANG, IN_LWS = {names.GANG: "true"}, {names.LWS_GROUP: "key", names.LWS_SIZE: "4"}


def owner(kind, succeeded=0, **spec):
    return {"kind": kind, "metadata": {"name": "it", "uid": "uid"}, "spec": spec, "status": {"succeeded": succeeded}}


def indexed(**spec):
    return owner("Job", completionMode="Indexed", **spec)


def gang(notes, *owners, pod_group=None, all_pods=False):
    with reading_sizes():
        return gang_of(notes, read_settings(notes), owners, pod_group, all_pods)


WORKERS = {"replicas": 2, "template": {"spec": {"parallelism": 3, "template": WITH_GPU}}}
JOBSET = owner("JobSet", replicatedJobs=[WORKERS, {"template": {"spec": {"template": WITHOUT}}}])
ROLES = {"Master": {"template": WITHOUT}, "Worker": {"replicas": 2, "template": WITH_GPU}}
PYTORCH = owner("PyTorchJob", pytorchReplicaSpecs=ROLES)
LWS = owner("LeaderWorkerSet", leaderWorkerTemplate={"leaderTemplate": WITHOUT, "workerTemplate": WITH_GPU})


@pytest.mark.parametrize(
    ("notes", "owners", "key", "with_gpus", "in_all"),
    [
        ({names.GANG: "team", names.GANG_SIZE: "3"}, [], "label/team", 3, 3),
        (AS_GANG, [indexed(parallelism=4, completions=2)], "job/uid", 2, 2),
        (AS_GANG, [indexed(parallelism=2, completions=3, succeeded=2)], "job/uid", 1, 1),
        (AS_GANG, [JOBSET, indexed(parallelism=3)], "jobset/uid", 6, 7),
        (AS_GANG, [PYTORCH], "pytorchjob/uid", 2, 3),
        (IN_LWS, [LWS], "leaderworkerset/key", 3, 4),
    ],
)
def test_a_gangs_size_counts_the_pods_that_get_a_job(notes, owners, key, with_gpus, in_all):
    assert gang(notes, *owners) == Gang(key, with_gpus)
    assert gang(notes, *owners, all_pods=True) == Gang(key, in_all)


def test_a_pod_group_gives_a_minimum_and_a_pod_can_opt_out():
    member, group = {names.POD_GROUP: "group"}, {"spec": {"minMember": 2}}
    assert gang(member, pod_group=group) == Gang("podgroup/group", 2, elastic=True)
    assert gang(member | {names.GANG: "false"}, pod_group=group) is None
    assert gang({}, indexed(parallelism=2)) is None


@pytest.mark.parametrize(
    ("notes", "owners", "saying"),
    [
        ({names.GANG: "team"}, [], "has no size"),
        ({names.POD_GROUP: "group"}, [], "PodGroup 'group' does not exist"),
        (AS_GANG, [owner("Deployment")], "needs an Indexed Job"),
        (AS_GANG, [owner("Job")], "completionMode: Indexed"),
        (AS_GANG, [owner("JobSet")], "cannot be read from its owner"),
        (IN_LWS | {names.LWS_SIZE: "four"}, [], "'four' is not a size"),
    ],
)
def test_a_gang_of_unknown_size_is_refused_with_the_cause(notes, owners, saying):
    with pytest.raises(Invalid, match=saying):
        gang(notes, *owners)


@pytest.mark.parametrize(
    ("notes", "owners", "together"),
    [
        ({}, [], ("", 1)),
        ({}, [JOBSET, owner("Job", parallelism=3)], ("", 3)),
        ({}, [owner("Deployment", replicas=5), owner("ReplicaSet", replicas=1)], ("", 5)),
        ({}, [owner("StatefulSet", replicas=0)], ("", 1)),
        ({}, [PYTORCH], ("", 2)),
        (IN_LWS, [LWS], ("", 4)),
        ({names.GANG: "team", names.GANG_SIZE: "3"}, [], ("label/team", 3)),
    ],
)
def test_a_pool_is_sized_for_the_pods_that_run_side_by_side(notes, owners, together):
    assert pods_together(notes, owners, None) == together


def member(index, **fields):
    membership = JobMembership("first", "alice", "label/team", seat=index, seats=3)
    return Pod(PodRef("team", f"pod-{index}", f"uid-{index}"), job=7, ticket=membership, **fields)


def job(state="RUNNING", installation="ours"):
    return Job(7, (state,), tag=Tag(installation, PodRef("team", "first", "first")))


@pytest.mark.parametrize(
    ("members", "view", "free"),
    [
        ([member(1)], job(), [0, 2]),
        ([member(0), member(1, kill_time=1)], job(), [2]),
        ([member(0), member(1, finished=True)], job(), [1, 2]),
        ([member(0)], Unknown("Slurm is down"), [1, 2]),
        ([member(0, kill_time=1)], job(), []),
        ([member(0)], job("CANCELLED"), []),
        ([member(0)], job(installation="theirs"), []),
        ([member(0)], Gone(), []),
    ],
)
def test_a_node_of_a_live_job_is_free_once_its_pod_has_finished_or_gone(members, view, free):
    found = unused_nodes(members, {7: view}.get, "ours")
    assert [(job_id, membership.seat) for job_id, membership in found] == [(7, index) for index in free]

"""Whether a pod may use a node, and why not. Node `a` is in zone 1, and node `b` in zone 2."""

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.objects.node import Taint
from gresgate.core.objects.selectors import Requirement, Term
from gresgate.core.objects.volumes import StorageClass, StorageManifest, Volume, VolumeClaim
from gresgate.core.scheduling.filter import Cause
from gresgate.core.scheduling.search import Search
from tests.support.records import carved
from tests.support.stories import SMALL, WHOLE, ZONE, Story, apart, machine, mounting, pod, spread

WEB, JOB = {"app": "web"}, {names.NEEDS_JOB: "true"}
PORT_80 = [{"name": "side", "restartPolicy": "Always", "ports": [{"hostPort": 80}]}]


def two_zones(**a):
    story = Story()
    story.set_node(machine("a", {ZONE: "1"} | a.pop("labels", {}), **a), carved("a"))
    story.set_node(machine("b", {ZONE: "2"}), carved("b"))
    storage = story.cluster.storage
    storage.classes["late"] = StorageClass("late", waits_for_pod=True)
    storage.volumes["disk"] = Volume("disk", node_affinity=(Term((Requirement(ZONE, "In", ("2",)),)),))
    for name, fields in {
        "zonal": {"volume": "disk"},
        "unbound": {},
        "late": {"storage_class": "late"},
        "going": {"volume": "disk", "terminating": True},
    }.items():
        storage.claims[f"team/{name}"] = VolumeClaim(f"team/{name}", **fields)
    return story


def on_a(name, limits={}, labels={}, **spec):  # noqa: B006
    return pod(name, limits, labels, ours=False, nodeName="a", **spec)


def case(name, asking, cause, saying="", there=(), **node):
    return pytest.param(asking, node, there, cause, saying, id=name)


@pytest.mark.parametrize(
    ("asking", "node", "there", "cause", "saying"),
    [
        case("nothing in the way", pod("p", SMALL), None),
        case("selector", pod("p", SMALL, nodeSelector={ZONE: "2"}), Cause.MISMATCH, f"lacks {ZONE}=2"),
        case("taint", pod("p", SMALL), Cause.MISMATCH, "taint team", taints=(Taint("team", "NoSchedule"),)),
        case("tolerated taint", pod("p", SMALL, tolerations=[{"key": "t"}]), None, taints=(Taint("t", "NoSchedule"),)),
        case(
            "cordon",
            pod("p", SMALL),
            Cause.UNAVAILABLE,
            "cordoned",
            taints=(Taint("node.kubernetes.io/unschedulable", "NoSchedule"),),
        ),
        case("not ready", pod("p", SMALL), Cause.UNAVAILABLE, "not Ready", ready=False),
        case("Slurm's, no job", pod("p", SMALL), Cause.MISMATCH, "no job", labels={names.SLURM_LABEL: "true"}),
        case("Slurm's, with a job", pod("p", SMALL, annotations=JOB), None, labels={names.SLURM_LABEL: "true"}),
        case("unknown profile", pod("p", {"1g.5gb": 1}), Cause.MISMATCH, "lack 1g.5gb"),
        case("too many slices", pod("p", {"7g.80gb": 2}), Cause.MISMATCH, "2 x 7g.80gb"),
        case("too many GPUs", pod("p", {"gpu": 2}), Cause.MISMATCH, "only 1 GPUs", allocatable={"nvidia.com/gpu": 1}),
        case("too many CPUs", pod("p", SMALL | {"cpu": "64001m"}), Cause.MISMATCH, "only 64 CPUs"),
        case("too much memory", pod("p", SMALL | {"memory": "257Gi"}), Cause.MISMATCH, "256.0 GiB"),
        case("the last CPU", pod("p", SMALL | {"cpu": 4}), None, there=[on_a("hog", {"cpu": 60})]),
        case("a stranger's CPUs", pod("p", SMALL | {"cpu": 5}), Cause.CONFLICT, "CPU", [on_a("hog", {"cpu": 60})]),
        case(
            "CPUs that can be preempted", pod("p", SMALL | {"cpu": 5}, priority=1), None, "", [on_a("hog", {"cpu": 60})]
        ),
        case(
            "our own pod's CPUs",
            pod("p", SMALL | {"cpu": 5}, priority=1),
            Cause.FULL,
            "free CPU",
            [pod("hog", SMALL | {"cpu": 60}, nodeName="a")],
        ),
        case("pod count", pod("p", SMALL), Cause.CONFLICT, "pods", [on_a("one")], allocatable={"pods": 1}),
        case(
            "host port",
            pod("p", SMALL, initContainers=PORT_80),
            Cause.CONFLICT,
            "80/TCP",
            [on_a("w", initContainers=PORT_80)],
        ),
        case("missing volume", pod("p", SMALL, **mounting("typo")), Cause.MISMATCH, "typo does not exist"),
        case("unbound volume", pod("p", SMALL, **mounting("unbound")), Cause.MISMATCH, "not bound"),
        case("volume in deletion", pod("p", SMALL, **mounting("going")), Cause.MISMATCH, "being deleted"),
        case("volume that waits for its pod", pod("p", SMALL, **mounting("late")), None),
        case("volume in another zone", pod("p", SMALL, **mounting("zonal")), Cause.MISMATCH, "cannot mount"),
        case(
            "own anti-affinity", pod("p", SMALL, **apart(**WEB)), Cause.CONFLICT, "anti-affinity", [on_a("w", {}, WEB)]
        ),
        case(
            "a neighbour that can be preempted",
            pod("p", SMALL, priority=1, **apart(**WEB)),
            None,
            "",
            [on_a("w", {}, WEB)],
        ),
        case("another's anti-affinity", pod("p", SMALL, WEB), Cause.CONFLICT, ZONE, [on_a("w", **apart(ZONE, **WEB))]),
        case(
            "anti-affinity across namespaces",
            pod("p", SMALL, **apart(**WEB)),
            None,
            "",
            [on_a("w", {}, WEB, namespace="x")],
        ),
        case("anti-affinity by an absent key", pod("p", SMALL, **apart("rack", **WEB)), None, "", [on_a("w", {}, WEB)]),
        case("spread", pod("p", SMALL, WEB, **spread(**WEB)), Cause.CONFLICT, "spread", [on_a("w", {}, WEB)]),
        case("spread that does not count the pod", pod("p", SMALL, **spread(**WEB)), None, "", [on_a("w", {}, WEB)]),
        case(
            "spread over the selected nodes alone",
            pod("p", SMALL, WEB, nodeSelector={ZONE: "1"}, **spread(**WEB)),
            None,
            there=[on_a("w", {}, WEB)],
        ),
        case("spread by an empty selector", pod("p", SMALL, WEB, **spread()), None, "", [on_a("w", {}, WEB)]),
        case("spread by an absent key", pod("p", SMALL, **spread("rack", **WEB)), Cause.MISMATCH, "label rack"),
    ],
)
def test_a_node_takes_a_pod_or_says_why_not(asking, node, there, cause, saying):
    story = two_zones(**node)
    story.create(*there)
    obstacle = Search(asking, story.cluster).obstacle("a")
    assert (obstacle and obstacle.cause) is cause, obstacle
    assert saying in (obstacle.why if obstacle else "")


def test_a_pod_that_ends_frees_what_it_held_and_one_that_terminates_counts_only_for_anti_affinity():
    story, shy, even = two_zones(), pod("shy", SMALL, **apart(**WEB)), pod("even", SMALL, WEB, **spread(**WEB))
    story.create(on_a("w", {}, WEB))
    fits = lambda: [Search(each, story.cluster).obstacle("a") is None for each in (shy, even)]  # noqa: E731
    assert fits() == [False, False]
    story.change("w", kill_time=1)
    assert fits() == [False, True]
    story.change("w", finished=True)
    assert fits() == [True, True]


def test_a_claims_class_may_be_given_by_the_old_annotation():
    metadata = {"name": "old", "annotations": {"volume.beta.kubernetes.io/storage-class": "late"}}
    assert VolumeClaim.of(msgspec.convert({"metadata": metadata}, StorageManifest)).storage_class == "late"


def test_a_pod_is_never_in_its_own_way():
    story = two_zones()
    story.create(asking := pod("p", WHOLE | {"cpu": 64}, WEB, initContainers=PORT_80, **apart(**WEB)))
    story.settle()
    assert Search(asking, story.cluster).obstacle(story.cluster.assumed["p"].node) is None


def test_pods_are_alike_unless_they_differ_in_what_any_scheduler_looks_at():
    usual = pod("p", SMALL, {"job-name": "a"})
    assert usual.signature == replace(pod("q", SMALL, {"job-name": "b"}), created=5).signature
    beside = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": ZONE}]}}
    others = [pod("q", SMALL | {"example.com/nic": 1}), pod("q", SMALL, affinity=beside), pod("q", SMALL, priority=1)]
    assert len({each.signature for each in (usual, *others)}) == 4

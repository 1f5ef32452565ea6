"""What the scheduling cycle decides, as small stories. Each node has one H100 unless the story says otherwise."""

import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.objects.node import Taint
from gresgate.core.objects.volumes import VolumeClaim
from gresgate.core.pools.claim import ClaimStatus, Phase
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling import filter as rules
from gresgate.core.scheduling.search import Search
from tests.support.records import allocations_for, carved
from tests.support.stories import MEDIUM, POLICY, SMALL, WHOLE, ZONE, Story, apart, machine, mounting, pod, spread

WEB, NIC = {"app": "web"}, {"example.com/nic": 1}
NO_NIC = "0/2 nodes are available: 2 Insufficient example.com/nic."
NEEDS_JOB = {names.NEEDS_JOB: "true"}


@pytest.mark.parametrize(
    ("pods", "told"),
    [
        pytest.param(
            [pod("a", WHOLE), pod("b", WHOLE), pod("c", WHOLE)], "Admitted Admitted NoSliceFree", id="in order"
        ),
        pytest.param(
            [pod("a", WHOLE), pod("b", WHOLE), pod("c", WHOLE, priority=1)],
            "Admitted NoSliceFree Admitted",
            id="priority comes first",
        ),
        pytest.param(
            [pod("a", WHOLE), pod("b", SMALL), pod("c", WHOLE), pod("d", SMALL)],
            "Admitted Admitted NoSliceFree Admitted",
            id="a small pod backfills",
        ),
        pytest.param(
            [pod(name, SMALL, WEB, **apart(**WEB)) for name in "abc"],
            "Admitted Admitted NoNodeFits",
            id="pods of one cycle repel each other",
        ),
        pytest.param(
            [pod(name, SMALL | {"cpu": 40}) for name in "abc"],
            "Admitted Admitted NoNodeFits",
            id="they also use up the CPUs",
        ),
        pytest.param(
            [*(pod(name, WHOLE, **mounting("typo")) for name in "abc"), pod("d", SMALL)],
            "VolumeNotReady VolumeNotReady VolumeNotReady Admitted",
            id="pods that lack a volume hold nothing",
        ),
        pytest.param(
            [
                pod("a", {"1g.20gb": 1}),
                pod("b", {"1g.5gb": 1}),
                pod("c", {"7g.80gb": 2}),
                pod("d", SMALL | {"cpu": 99}),
            ],
            "ProfileNotListed ProfileNotOffered NeverFits NeverFits",
            id="what can never run says so",
        ),
        pytest.param(
            [pod("a", SMALL, schedulingGates=[{"name": "kueue"}, {"name": names.GATE}])],
            "WaitingForOtherGate",
            id="another gate comes first",
        ),
    ],
)
def test_on_two_empty_nodes(pods, told):
    story = Story("x", "y")
    story.create(*pods)
    assert " ".join(story.settle().values()) == told


def test_a_waiting_pod_starts_when_its_volume_appears():
    story = Story("x")
    story.create(pod("a", SMALL, **mounting("data")))
    assert story.settle() == {"a": "VolumeNotReady"}
    story.cluster.storage.claims["team/data"] = VolumeClaim("team/data", volume="disk")
    assert story.settle() == {"a": "Admitted"}


def test_a_repelled_pod_does_not_hold_up_one_that_differs_only_in_its_labels():
    story = Story("x")
    story.start(pod("full", WHOLE))
    story.create(pod("a", SMALL, WEB), pod("b", SMALL))
    story.settle()
    story.create(pod("shy", {}, ours=False, nodeName="x", **apart(**WEB)))
    story.delete("full")
    assert story.settle() == {"a": "NoNodeFits", "b": "Admitted"}


def test_a_pod_whose_admission_is_refused_gives_its_room_to_the_next():
    story = Story("x")
    story.create(pod("a", WHOLE), pod("b", WHOLE))
    story.settle()
    story.state.back_off("a", Verdict(Reason.CLAIM_REFUSED, "no"))
    assert story.settle() == {"a": "ClaimRefused", "b": "Admitted"}
    story.state.retry("a", story.now)
    assert story.settle()["a"] == "NoSliceFree"


def test_a_pod_that_trips_a_bug_stops_no_other(monkeypatch):
    broken = rules.Rule(0, lambda pod, *_: "" if pod.key != "a" else 1 / 0, *rules.RULES[0][2:])
    monkeypatch.setattr(rules, "RULES", [broken, *rules.RULES])
    story = Story("x")
    story.create(pod("a", MEDIUM), pod("b", SMALL))
    story.state.cycle(0)
    assert story.reasons() == {"a": "Unschedulable", "b": "Admitted"}
    assert [(each.key, type(error)) for each, error in story.state.last.failures] == [("a", ZeroDivisionError)]


class TestRefusals:
    def refused(self):
        story = Story("x", "y")
        story.create(*(pod(f"stuck-{n}", WHOLE | NIC) for n in range(8)), pod("sound", SMALL, priority=-1))
        story.settle()
        for name in ("stuck-0", "stuck-1"):
            story.refuse(name, NO_NIC)
        return story

    def test_eight_like_pods_cost_one_patience(self):
        story = self.refused()
        assert story.settle(after=29)["sound"] == "NoSliceFree"
        told = story.settle(after=1)
        assert (told.pop("sound"), set(told.values())) == ("Admitted", {"Unschedulable"})
        assert "Insufficient example.com/nic" in story.verdict("stuck-7").message
        assert story.settle(after=200) and story.holders() == {}

    @pytest.mark.parametrize("sign", ["it is bound", "more nodes pass", "all are deleted", "time passes"])
    def test_like_pods_go_on_at_a_sign_that_the_cause_may_have_gone(self, sign):
        story = self.refused()
        story.delete("sound")
        story.settle(after=30)
        if sign == "it is bound":
            story.bind("stuck-0", Search(pod("any", WHOLE), story.cluster).fit("x"))
        elif sign == "more nodes pass":
            story.refuse("stuck-0", "0/2 nodes are available: 1 Insufficient example.com/nic, 1 gresgate: no room")
        elif sign == "all are deleted":
            story.delete("stuck-0"), story.delete("stuck-1")
        assert "Admitted" in story.settle(after=600 if sign == "time passes" else 0).values()

    def test_a_new_leader_times_a_pod_that_was_refused_before_it_led(self):
        story = Story("x")
        story.create(pod("a", WHOLE | NIC))
        story.refuse("a", "0/1 nodes are available: 1 Insufficient example.com/nic.")
        story.state.cycle(story.now)
        assert "a" in story.cluster.assumed and story.state.last.again_at == story.now

    def test_a_refusal_covers_only_the_nodes_that_had_room(self):
        story = Story("x", "y")
        story.start(pod("full", WHOLE))
        story.create(pod("a", WHOLE | NIC))
        story.settle()
        story.refuse("a", "0/2 nodes are available: 1 Insufficient example.com/nic, 1 gresgate: no room for 7g.80gb.")
        assert story.settle(after=30) == {"a": "NoSliceFree"}
        story.delete("full")
        assert story.settle() == {"a": "Admitted"} and story.cluster.assumed["a"].node == "x"

    @pytest.mark.parametrize("allotted_after", [1, 30])
    def test_an_allocation_shows_that_the_pod_has_got_past_the_scheduler(self, allotted_after):
        story = Story("x")
        story.create(pod("a", SMALL))
        story.settle()
        places = story.cluster.assumed["a"].places
        story.refuse("a", "0/1 nodes are available: 1 gresgate: no room for 1g.10gb.")  # by a replica that lags
        story.settle(after=allotted_after)
        story.change_ledger("x", allocations=allocations_for(story.pods["a"], places))
        assert story.settle(after=29) == {"a": "Admitted"} and story.cluster.refusals == {}

    def test_nothing_is_learned_when_the_filter_has_come_to_agree(self):
        story = Story("x", "y")
        story.create(pod("a", SMALL | {"cpu": 10}))
        story.settle()
        story.create(pod("hog", {"cpu": 60}, ours=False, nodeName="x"))
        story.refuse("a", "0/2 nodes are available: 2 Insufficient cpu.")
        story.settle(after=5)
        assert (story.cluster.assumed["a"].node, story.cluster.refusals) == ("y", {})

    @pytest.mark.parametrize(
        ("message", "is_lost"),
        [
            (NO_NIC, True),
            (
                "0/2 nodes are available: 1 Insufficient example.com/nic, 1 gresgate: the pod's Slurm job runs on x.",
                True,
            ),
            ("0/2 nodes are available: 2 gresgate: the pod's Slurm job is not running.", False),
            ("0/5000 nodes are available: 500 gresgate: the pod's Slurm job runs on x.", False),
        ],
    )
    def test_a_grant_is_lost_in_seconds_if_the_refusal_is_certain(self, message, is_lost):
        story = Story("x", "y")
        story.create(pod("a", SMALL | NIC, annotations=NEEDS_JOB | {names.GRANTED_NODE: "x"}))
        story.settle()
        story.refuse("a", message)
        assert story.settle(after=4) == {"a": "Admitted"}
        assert story.settle(after=1) == {"a": "GrantedNodeUnfit" if is_lost else "Admitted"}

    @pytest.mark.parametrize("cause", ["were unschedulable", "had untolerated taint {repair: }"])
    @pytest.mark.parametrize("is_lifted", [True, False])
    def test_nothing_is_learned_from_a_refusal_that_blames_a_lifted_cordon_or_taint(self, cause, is_lifted):
        story = Story("x", "y")
        if not is_lifted:
            story.set_node(replace(machine("y"), taints=(Taint("repair", "NoSchedule"),)), carved("y"))
        story.create(pod("a", SMALL | NIC, annotations=NEEDS_JOB | {names.GRANTED_NODE: "x"}))
        story.settle()
        story.refuse("a", f"0/2 nodes are available: 1 Insufficient example.com/nic, 1 node(s) {cause}.")
        assert story.settle(after=5) == {"a": "Admitted" if is_lifted else "GrantedNodeUnfit"}
        assert bool(story.cluster.refusals) != is_lifted


class TestReservations:
    def crowded(self, *nodes):
        """On x run two pods that leave three small slices free. A large pod has waited long enough."""
        story = Story("x", *nodes)
        story.start(pod("old-0", MEDIUM), pod("old-1", SMALL))
        story.create(pod("large", WHOLE))
        story.settle(after=120)
        return story

    def test_an_overdue_pod_reserves_is_named_and_starts_when_the_gpu_has_drained(self):
        story = self.crowded()
        story.create(pod("small", SMALL, namespace="other"), pod("urgent", SMALL, priority=1))
        assert story.settle() == {"large": "NoSliceFree", "small": "NoSliceFree", "urgent": "Admitted"}
        assert "reserved for pod team/large" in story.verdict("small").message
        for name in ("old-0", "old-1", "urgent"):
            story.delete(name)
        assert story.settle() == {"large": "Admitted", "small": "NoSliceFree"}
        story.bind("large")
        assert story.settle() and story.holders() == {}

    def test_a_pod_that_left_the_gate_and_lost_its_room_can_reserve(self):
        story = Story("x")
        story.create(pod("large", WHOLE))
        story.settle()
        story.refuse("large", "0/1 nodes are available: 1 gresgate: no room for 7g.80gb.")
        story.create(thief := pod("thief", SMALL))
        story.bind("thief", Search(thief, Story("x").cluster).fit("x"))
        assert story.settle(after=120) == {"large": "NoSliceFree"} and story.holders() == {"x": "large"}

    @pytest.mark.parametrize(("told", "is_kept_out"), [("NoSliceFree", True), ("Unschedulable", False)])
    def test_it_keeps_out_a_released_pod_that_waits_but_not_one_that_tries_out_a_refusal(self, told, is_kept_out):
        released = replace(pod("small", SMALL), gates=(), shown=(told, ""))
        assert (Search(released, self.crowded().cluster).fit("x") is None) == is_kept_out

    def test_one_that_makes_no_progress_lapses_only_if_it_keeps_a_pod_out(self):
        story = self.crowded()
        assert story.settle(after=1000) and story.holders() == {"x": "large"}
        story.create(pod("small", SMALL))
        assert story.settle()["small"] == "Admitted"
        story.bind("small"), story.delete("small")
        assert story.settle(after=1000) and story.holders() == {}

    def test_progress_renews_its_patience(self):
        story = self.crowded()
        story.create(pod("small", SMALL))
        story.settle(after=100)
        story.delete("old-1")
        story.settle()
        assert story.settle(after=119)["small"] == "NoSliceFree"
        assert story.settle(after=1)["small"] == "Admitted"

    def test_a_large_pod_gets_its_turn_among_small_ones_that_each_outlast_the_patience(self):
        story, hour = Story("x"), 3600
        for number in range(100):
            story.create(pod(f"small-{number}", SMALL))
            if number == 7:
                story.create(pod("large", WHOLE))
            for _ in range(3):
                for name, reason in story.settle(after=hour / 21).items():
                    if name == "large" and reason == "Admitted":
                        assert story.now < 4 * hour
                        return
                    if reason == "Admitted":
                        story.bind(name), story.change(name, created=story.now)
                for name in [n for n, each in story.pods.items() if each.node and story.now >= each.created + hour]:
                    story.delete(name)
        pytest.fail("the large pod starves")


def provision(machine, **more):
    machines = [{"type": "a3", "accelerator": "h100", **machine}]
    return {"provider": "GKE", "namespaces": ["team"], "machines": machines, "maxNodes": 9, **more}


def arrive(story, claim, cpus=64, labels={}, **fields):  # noqa: B006
    """Makes the claim's nodes join."""
    stored = story.cluster.pool_claims[claim]
    shape = stored.spec.shapes[0]
    status = ClaimStatus(Phase.READY, reason=Reason.POOL_READY, launched=shape, hash=shape.hash)
    story.cluster.pool_claims[claim] = replace(stored, status=status)
    for name in (f"{claim}-{n}" for n in range(shape.nodes)):
        record = replace(carved(name), spec=replace(carved(name).spec, pool="cloud")) if stored.shared else None
        story.set_node(machine(name, {names.POOL_LABELS["GKE"]: claim} | labels, cpus, **fields), record)


class TestSharedPools:
    def cloud(self, *nodes, machine={}, **more):  # noqa: B006
        story = Story(*nodes)
        story.add_gpu_pool("cloud", mig="Dynamic", provision=provision({"gpus": 1} | machine, **more))
        return story

    def slice_pod(self, name, limits=SMALL, labels={}, **spec):  # noqa: B006
        return pod(name, limits, labels, tolerations=[{"operator": "Exists"}], **spec)

    def test_one_node_is_bought_to_learn_the_geometry_and_then_as_many_as_the_pods_need(self):
        story = self.cloud()
        story.create(*(self.slice_pod(f"p-{n:02}") for n in range(15)))
        assert set(story.settle().values()) == {"PoolProvisioning"} and story.nodes_bought() == 1
        arrive(story, *story.cluster.pool_claims)
        assert list(story.settle().values()).count("Admitted") == 7 and story.nodes_bought() == 3

    def test_pods_of_a_namespace_that_is_not_listed_neither_buy_nor_fill_its_nodes(self):
        story = self.cloud()
        story.create(*(self.slice_pod(f"guest-{n}", WHOLE, namespace="guests") for n in range(9)))
        assert story.settle() and story.nodes_bought() == 0
        story.create(self.slice_pod("member", WHOLE))
        story.settle()
        arrive(story, *story.cluster.pool_claims)
        assert story.settle()["member"] == "Admitted" and story.nodes_bought() == 1
        assert "does not list this namespace" in story.verdict("guest-0").message

    def test_a_pod_that_anti_affinity_keeps_off_every_node_gets_a_new_one(self):
        story = self.cloud("x")
        story.create(*(self.slice_pod(name, SMALL, WEB, **apart(**WEB)) for name in "ab"))
        assert story.settle() == {"a": "Admitted", "b": "PoolProvisioning"} and story.nodes_bought() == 1

    @pytest.mark.parametrize(
        ("limits", "spec", "reason", "saying"),
        [
            (SMALL | {"cpu": 100}, {}, "PoolNotAllowed", "only 64 CPUs"),
            (SMALL, mounting("typo"), "VolumeNotReady", "typo"),
            (SMALL, spread(**WEB), "PoolNotAllowed", ZONE),
        ],
    )
    def test_no_node_is_bought_for_a_pod_that_could_not_use_it(self, limits, spec, reason, saying):
        story = self.cloud(machine={"cpus": 64})
        story.create(self.slice_pod("a", limits, **spec))
        assert story.settle() == {"a": reason} and story.nodes_bought() == 0
        assert saying in story.verdict("a").message

    def test_a_node_that_turns_out_not_to_suit_is_not_followed_by_another(self):
        story = self.cloud()
        story.set_node(machine("plain", {ZONE: "1"}), None)
        story.create(pod("web", {}, WEB, ours=False, nodeName="plain"), self.slice_pod("a", **apart(ZONE, **WEB)))
        story.settle()
        arrive(story, *story.cluster.pool_claims, labels={ZONE: "1"})
        assert story.settle() == {"a": "PoolNotAllowed"} and story.nodes_bought() == 1
        assert story.state.last.shared.awaited == set()

    def test_the_cap_holds_and_an_autoscaler_gets_the_pods_at_once(self):
        story = self.cloud(maxNodes=0)
        story.create(self.slice_pod("a"))
        assert story.settle() == {"a": "PoolAtLimit"}
        story.add_gpu_pool("cloud", mig="Dynamic", provision=provision({"gpus": 1}, provider="None"))
        assert story.settle() == {"a": "Admitted"} and story.nodes_bought() == 0


class TestDedicatedPools:
    GPUS = {"allocatable": {"nvidia.com/gpu": 2}}

    def cloud(self, adopted=(), labels={}, **kind):  # noqa: B006
        story = Story(policy=POLICY)
        story.add_gpu_pool(
            "cloud", nodeSelector={"matchLabels": {"own": "yes"}}, provision=provision({"gpus": 2} | kind)
        )
        for name in adopted:
            story.set_node(machine(name, {"own": "yes"} | labels, **self.GPUS), None)
        return story

    def gang(self, story, name, limits={}, **spec):  # noqa: B006
        labels, annotations = {names.POOL: f"gg-{name}", "gang": name}, {names.NEEDS_POOL: "true"}
        pods = [pod(f"{name}-{n}", {"gpu": 1} | limits, labels, annotations=annotations, **spec) for n in range(2)]
        story.create(*pods)
        story.state.describe(pods[0], PoolWorkload(f"gg-{name}", None, 2))
        return {reason for key, reason in story.settle().items() if key.startswith(name)}

    def test_idle_adopted_nodes_serve_one_gang_and_the_next_gets_a_pool_and_is_steered_there(self):
        story = self.cloud(["own"])
        assert (self.gang(story, "a"), self.gang(story, "b"), story.nodes_bought()) == (
            {"Admitted"},
            {"PoolProvisioning"},
            1,
        )
        arrive(story, "gg-b", **self.GPUS)
        assert story.settle()["b-1"] == "Admitted"
        assert story.state.outcome_for("b-1").steering.selector == {names.POOL_LABELS["GKE"]: "gg-b"}

    @pytest.mark.parametrize("used", [{"gpu": 1}, {"cpu": 64}])
    def test_a_node_that_other_schedulers_pods_fill_is_not_idle(self, used):
        story = self.cloud(["own"])
        story.create(pod("stranger", used, ours=False, nodeName="own"))
        assert self.gang(story, "a", {"cpu": 1}) == {"PoolProvisioning"}

    def test_a_gang_without_a_job_never_counts_on_slurms_nodes(self):
        assert self.gang(self.cloud(["own"], {names.SLURM_LABEL: "true"}), "a") == {"PoolProvisioning"}

    @pytest.mark.parametrize(
        ("limits", "spec", "nodes"),
        [({}, {}, 1), ({"cpu": 40}, {}, 2), ({}, apart(gang="a"), 2), ({"cpu": 100}, {}, 0)],
    )
    def test_a_pool_has_as_many_nodes_as_its_pods_need(self, limits, spec, nodes):
        story = self.cloud(cpus=64)
        assert self.gang(story, "a", limits, **spec) == {"PoolProvisioning" if nodes else "PoolNotAllowed"}
        assert story.nodes_bought() == nodes

    def test_a_size_that_was_not_declared_is_learned_from_the_first_node(self):
        story = self.cloud()
        self.gang(story, "a", {"cpu": 100})
        arrive(story, "gg-a", **self.GPUS)
        assert set(story.settle().values()) == {"PoolNotAllowed"} and "only 64 CPUs" in story.verdict("a-0").message
        assert (self.gang(story, "b", {"cpu": 100}), story.nodes_bought()) == ({"PoolNotAllowed"}, 1)

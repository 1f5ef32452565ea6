"""Which pools a GpuPool may buy for a pod, within which caps, and what it says of them."""

from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Taint
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata
from gresgate.core.pools.choices import atomic_shapes, shared_shapes
from gresgate.core.pools.claim import ClaimSpec, ClaimStatus, NodePoolClaim, Phase
from gresgate.core.pools.limits import why_not_more
from gresgate.core.pools.progress import progress_of
from gresgate.core.pools.prospects import prospect
from gresgate.core.pools.provision import Machine, Provision
from gresgate.core.pools.shapes import PoolShape
from gresgate.core.pools.totals import free_slices, overlaps
from gresgate.core.reasons import Reason
from gresgate.lab.user import tpu_pod
from tests.support.records import carved, inventory_of, manifest

SMALL, LARGE = Machine("small", "h100", gpus=1), Machine("large", "h100", gpus=8, spot="Allowed", reservations=("p/r",))
V6E = Machine(accelerator="tpu-v6e-slice", topologies=("2x2", "4x4"))
PROVISION = Provision("GKE", ("team",), (SMALL, LARGE, V6E), max_nodes=4, max_nodes_per_namespace=3)


def shapes_for(limits, selector, width=1):
    pod = Pod.of(msgspec.convert(manifest(limits, nodeSelector=selector), PodManifest))
    return atomic_shapes(pod, width, PROVISION, lambda shape: shape.per_node)


@pytest.mark.parametrize(
    ("selector", "choices"),
    [
        ({}, ["9 x small", "2 x large"]),
        ({names.SPOT: "true"}, ["9 x small", "2 x large (spot)"]),
        ({names.RESERVATION: "r", names.RESERVATION_PROJECT: "p"}, ["2 x large"]),
    ],
)
def test_a_gpu_workload_gets_a_choice_of_each_machine_in_the_admins_order(selector, choices):
    assert list(map(str, shapes_for({"gpu": 1}, selector, width=9))) == choices


@pytest.mark.parametrize(("topology", "nodes", "multi_host"), [("2x2", 3, False), ("4x4", 4, True)])
def test_a_tpu_pool_has_a_host_for_each_pod_or_the_hosts_of_its_topology(topology, nodes, multi_host):
    (shape,) = shapes_for({names.TPU: 4}, tpu_pod(topology)["nodeSelector"], width=3)
    assert (shape.machine_type, shape.nodes, shape.multi_host) == ("ct6e-standard-4t", nodes, multi_host)


@pytest.mark.parametrize(
    ("limits", "selector", "saying"),
    [
        ({"gpu": 1}, {names.RESERVATION: "x"}, "small may not use reservation x; large may not"),
        ({names.TPU: 4}, tpu_pod("4x8")["nodeSelector"], "allowed only as 2x2, 4x4"),
        ({names.TPU: 4}, tpu_pod("2x2x2", "tpu-v5p-slice")["nodeSelector"], "is not tpu-v5p-slice"),
    ],
)
def test_a_pod_that_no_machine_suits_is_told_what_rules_each_out(limits, selector, saying):
    with pytest.raises(Invalid, match=saying):
        shapes_for(limits, selector)


def test_a_shared_pool_is_one_node_of_a_gpu_machine_in_its_first_reservation():
    found = [(shape.devices, str(shape), shape.reservation) for shape in shared_shapes(PROVISION)]
    assert found == [("MIG", "1 x small", ""), ("MIG", "1 x large", "p/r")]


def claim(nodes, namespace="team", gpu_pool="pool"):
    return ClaimSpec("GKE", gpu_pool, namespace, shapes=(PoolShape("GPU", "small", nodes=nodes),))


@pytest.mark.parametrize(
    ("change", "others", "reason", "ending"),
    [
        ({}, [claim(2)], Reason.POOL_AT_LIMIT, "3 node(s) a namespace, and the pod needs 2 while others are in use"),
        ({}, [claim(3, "other")], Reason.POOL_AT_LIMIT, "4 node(s), and the pod needs 2 while others are in use"),
        ({"max_nodes": 0}, [], Reason.POOL_AT_LIMIT, "allows 0 node(s), and the pod needs 2"),
        ({"paused": True}, [], Reason.POOL_PAUSED, "creates no nodes"),
        ({"provider": "ClusterAPI"}, [], Reason.POOL_NOT_ALLOWED, "is not set up in the chart value pools"),
        ({"machines": (Machine(gpus=1),)}, [], Reason.POOL_NOT_ALLOWED, "needs a type"),
    ],
)
def test_a_gpu_pool_says_why_it_may_not_grow(change, others, reason, ending):
    verdict = why_not_more(claim(2), replace(PROVISION, **change), others, ["GKE"])
    assert (verdict.reason, verdict.message[-len(ending) :]) == (reason, ending)


def test_a_gpu_pool_may_grow_right_up_to_its_caps_whatever_other_gpu_pools_have():
    others = [claim(1), claim(1, "other"), claim(9, gpu_pool="another")]
    assert why_not_more(claim(2), PROVISION, others, ["GKE"]) is None


@pytest.mark.parametrize(
    ("status", "reason", "saying"),
    [
        (ClaimStatus(Phase.LAUNCHING), Reason.POOL_PROVISIONING, "on its way: 2 x small"),
        (ClaimStatus(Phase.DRAINING), Reason.POOL_DELETING, "is being deleted"),
        (ClaimStatus(Phase.DELETING, reason="PoolFailed", message="sold out"), Reason.POOL_FAILED, "sold out; it will"),
    ],
)
def test_a_waiting_pod_is_told_how_far_its_pool_has_got(status, reason, saying):
    verdict = progress_of(NodePoolClaim(Metadata("gg-pool"), claim(2), status))
    assert verdict.reason is reason
    assert saying in verdict.message


def test_a_node_to_come_has_gkes_labels_and_taint_only_on_gke():
    shape = PoolShape("GPU", "large", "h100", reservation="p/r", labels={"team": "a"})
    on_gke, elsewhere = prospect(shape, "GKE"), prospect(shape, "ClusterAPI")
    assert elsewhere.labels == {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", "team": "a"}
    assert on_gke.labels == elsewhere.labels | {
        "node.kubernetes.io/instance-type": "large",
        names.GPU_ACCELERATOR: "h100",
        names.RESERVATION: "r",
        names.RESERVATION_PROJECT: "p",
        "cloud.google.com/reservation-affinity": "specific",
        "cloud.google.com/gke-accelerator-count": "1",
        "cloud.google.com/gke-gpu": "true",
        names.GPU_DRIVER: "default",
    }
    assert (on_gke.taints, elsewhere.taints) == ((Taint("nvidia.com/gpu", "NoSchedule", "present"),), ())


def test_free_slices_count_each_profile_as_if_it_were_the_only_one():
    (empty,) = inventory_of(carved()).nodes["node"].gpus.values()
    half = empty.options("4g.40gb")[0].after
    free = free_slices(Counter({empty: 2, half: 1}))
    assert [free[profile] for profile in ("1g.10gb", "3g.40gb", "4g.40gb", "7g.80gb")] == [17, 5, 2, 2]


def test_a_gpu_pool_names_those_that_select_its_nodes_too():
    selections = [("old", "new"), ("old", "new"), ("old", "third")]
    assert overlaps("new", selections) == "old and new select the same 2 node(s), and old has them"
    assert overlaps("alone", selections) == ""

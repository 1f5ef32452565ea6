"""The rules for cloud pools: shapes, names, the hash, and each step of a pool's life."""

import re

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Metadata, OwnerReference
from gresgate.core.pools.claim import ClaimSpec, ClaimStatus, NodePoolClaim, Phase
from gresgate.core.pools.cloud import CloudPool, CloudState, Operation, PoolTags
from gresgate.core.pools.gpu_pool import GpuPool, GpuPoolSpec
from gresgate.core.pools.lifecycle import Action, Facts, Owner, next_step
from gresgate.core.pools.provision import Machine, Network, NodeTaint, Provision
from gresgate.core.pools.shapes import PoolShape, has_drifted
from gresgate.core.pools.timing import PoolTiming
from gresgate.core.pools.workloads import PoolWorkload, pool_name, workload_of
from gresgate.core.reasons import Reason
from gresgate.core.scheduling.dedicated_pools import wanted_pool
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.machines import Machines
from gresgate.core.workloads.lineage import Lineage
from gresgate.lab.user import tpu_pod

SLICE = PoolShape("TPU", "ct5p-hightpu-4t", "tpu-v5p-slice", 4, 2, "2x2x2", multi_host=True)
FULL = PoolShape(
    *("GPU", "a3-highgpu-8g", "nvidia-h100-80gb", 8, 4),
    spot=True,
    reservation="lender/block",
    zone="a",
    labels={"team": "é", "b": ""},
    taints=(NodeTaint("z", "NoExecute"), NodeTaint("a", "NoSchedule", "1")),
)
NOW, TIMING = 10_000.0, PoolTiming()


def pod_of(spec, name="pod", labels={}):  # noqa: B006
    metadata = {"name": name, "uid": name, "namespace": "team", "labels": labels, "annotations": {names.NEEDS_POOL: ""}}
    return Pod.of(msgspec.convert({"metadata": metadata, "spec": spec}, PodManifest))


def ordered(spec, machine):
    cluster = Inventory()
    cluster.gpu_pools["tpus"] = GpuPool(
        Metadata("tpus"), GpuPoolSpec(provision=Provision("GKE", ("team",), (machine,), 1000))
    )
    return wanted_pool(pod_of(spec), PoolWorkload("", None, 1), cluster, Machines(cluster, {"GKE": "us-east5-a"}))


@pytest.mark.parametrize(
    ("accelerator", "topology", "chips", "machine", "hosts"),
    [
        ("tpu-v4-podslice", "2x2x1", 4, "ct4p-hightpu-4t", 1),
        ("tpu-v4-podslice", "2x4x4", 4, "ct4p-hightpu-4t", 8),
        ("tpu-v5p-slice", "8x16x16", 4, "ct5p-hightpu-4t", 512),
        ("tpu-v5-lite-podslice", "2x4", 4, "ct5lp-hightpu-4t", 2),
        ("tpu-v5-lite-podslice", "2x4", 8, "ct5lp-hightpu-8t", 1),
        ("tpu-v6e-slice", "1x1", 1, "ct6e-standard-1t", 1),
        ("tpu7x", "8x8x16", 4, "tpu7x-standard-4t", 256),
    ],
)
def test_a_slice_has_the_hosts_that_its_topology_and_chips_imply(accelerator, topology, chips, machine, hosts):
    allowed = Machine(accelerator=accelerator, placement_policy="slices" if accelerator == "tpu7x" else "")
    (shape,) = ordered(tpu_pod(topology, accelerator, chips), allowed).spec.shapes
    assert (shape.machine_type, shape.nodes, shape.multi_host) == (machine, hosts, hosts > 1)


@pytest.mark.parametrize(
    ("spec", "saying"),
    [
        (tpu_pod("4x4"), "allowed only as 2x2"),
        (tpu_pod("2x2x2", "tpu7x"), "is not tpu7x"),
        (tpu_pod("2x2", **{names.SPOT: "true"}), "lacks cloud.google.com/gke-spot=true"),
        (tpu_pod("2x2", **{names.RESERVATION: "theirs"}), "may not use reservation theirs"),
        (tpu_pod("2x2", **{"iam.gke.io/service-account": "admin"}), "lacks iam.gke.io/service-account=admin"),
        (tpu_pod("2x2", **{names.ZONE: "us-east5-b"}), "lacks topology.kubernetes.io/zone=us-east5-b"),
        (tpu_pod("2x2", **{"cloud.google.com/reservation-affinity": "specific"}), "reservation-affinity=specific"),
        (tpu_pod("2x2", **{"cloud.google.com/gke-accelerator-count": "8"}), "gke-accelerator-count=8"),
        (tpu_pod("2x2", chips=3), "do not divide"),
        (tpu_pod("2 by 2"), "not a topology"),
    ],
)
def test_a_pod_gets_only_what_the_admin_allows(spec, saying):
    machine = Machine(accelerator="tpu-v6e-slice", topologies=("2x2",), reservations=("ours",))
    reason, message = ordered(spec, machine)
    assert reason is Reason.POOL_NOT_ALLOWED and saying in message


def test_a_multi_host_tpu7x_slice_needs_a_placement_policy_and_one_host_takes_none():
    assert (
        "needs a placementPolicy for 2x2x2" in ordered(tpu_pod("2x2x2", "tpu7x"), Machine(accelerator="tpu7x")).message
    )
    (shape,) = ordered(tpu_pod("2x2x1", "tpu7x"), Machine(accelerator="tpu7x", placement_policy="slices")).spec.shapes
    assert shape.placement_policy == ""


def test_the_hash_keeps_its_values():
    assert (SLICE.hash, FULL.hash) == ("1-2020b0bf7159031dcf72", "1-4f7a663922dd3dcd764c")


@pytest.mark.parametrize(
    "change",
    [
        *({"machine_type": "x"}, {"accelerator": "x"}, {"per_node": 4}, {"nodes": 5}, {"topology": "2x2"}),
        *({"spot": False}, {"reservation": ""}, {"zone": "b"}, {"labels": {}}, {"taints": ()}),
        *({"max_pods": 16}, {"gvnic": True}, {"networks": (Network("a", "b"),)}),
        *({"latest_driver": True}, {"metadata_server": True}),
    ],
)
def test_each_field_that_matters_is_drift_and_is_named(change):
    wanted = replace(FULL, **change)
    assert has_drifted(FULL.hash, [wanted])
    assert FULL.differences(wanted).lower().startswith(next(iter(change)).replace("_", ""))


def test_order_secure_boot_a_fallback_and_another_version_are_no_drift():
    assert replace(FULL, taints=FULL.taints[::-1], labels={"b": "", "team": "é"}, secure_boot=False).hash == FULL.hash
    assert not any(has_drifted(stored, [SLICE, FULL]) for stored in (FULL.hash, "", "2-abc", "11-abc", "abc"))


def pool_for(root_uid, job_name, job_uid):
    links = [OwnerReference("v1", "JobSet", "set", root_uid), OwnerReference("batch/v1", "Job", job_name, job_uid)]
    job = {"spec": {"parallelism": 2, "template": {"spec": tpu_pod("2x4")}}}
    owners = [
        {
            "kind": "JobSet",
            "metadata": {"name": "set", "uid": root_uid},
            "spec": {"replicatedJobs": [{"template": job}]},
        },
        {"kind": "Job", "metadata": {"name": job_name, "uid": job_uid}, **job},
    ]
    return workload_of(pod_of(tpu_pod("2x4")), Lineage(links, owners), "prod", {}, lambda _: True).pool


def test_a_restart_keeps_each_jobs_pool_and_two_workloads_never_share_one():
    assert pool_for("root", "set-a-0", "first") == pool_for("root", "set-a-0", "second") == "gg-set-a-0-f34d32720497"
    assert (
        len({pool_for("root", "set-a-0", "x"), pool_for("root", "set-a-1", "x"), pool_for("new", "set-a-0", "x")}) == 3
    )


@pytest.mark.parametrize("readable", ["", "-", "9.Ünï_code", "a" * 21 + "-b", "x" * 253])
def test_every_name_is_one_that_gke_takes(readable):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", pool_name("prod", readable, "uid"))


def step(phase=Phase.READY, state=CloudState.RUNNING, stored=SLICE.hash, wanted=SLICE, age=1, idle=None, **facts):
    status = ClaimStatus(phase, NOW - age, launched=SLICE, hash=stored, unneeded_since=idle and NOW - idle)
    claim = NodePoolClaim(Metadata("gg-pool"), ClaimSpec("GKE", shapes=(wanted,)), status)
    cloud = state and CloudPool("gg-pool", state, PoolTags("prod", "tpus", stored), "sold out")
    return next_step(Facts(claim, cloud, NOW, **{"nodes": 2, "ready_nodes": 2} | facts), TIMING)


LARGER = replace(SLICE, topology="2x2x4", nodes=4)


@pytest.mark.parametrize(
    ("facts", "goes"),
    [
        ({"owner": Owner.ENDED, "idle": 59}, None),
        ({"owner": Owner.ENDED, "idle": 60}, Reason.POOL_UNNEEDED),
        ({"owner": Owner.ENDED, "idle": 60, "busy": True}, None),
        ({"owner": Owner.ENDED, "idle": 60, "protected": True}, None),
        ({"owner": Owner.ENDED, "idle": 60, "state": CloudState.UNCLEAR}, None),
        ({"owner": Owner.ALIVE, "idle": 599}, None),
        ({"owner": Owner.ALIVE, "idle": 600}, Reason.POOL_UNNEEDED),
        ({"owner": Owner.UNKNOWN, "idle": 9000}, None),
        ({"awaited": True, "wanted": LARGER}, Reason.POOL_DRIFTED),
        ({"awaited": True, "wanted": LARGER, "busy": True}, None),
        ({"awaited": True, "wanted": LARGER, "stored": "2-abc"}, None),
        ({"awaited": True, "wanted": LARGER, "stored": ""}, None),
        ({"awaited": True, "ready_nodes": 0, "state": CloudState.FAILED}, Reason.POOL_FAILED),
        ({"awaited": True, "ready_nodes": 0, "operation": Operation(True, "no")}, Reason.POOL_FAILED),
        ({"awaited": True, "ready_nodes": 0, "state": CloudState.CREATING, "phase": Phase.LAUNCHING}, None),
        (
            {"awaited": True, "ready_nodes": 0, "state": CloudState.CREATING, "phase": Phase.LAUNCHING, "age": 1801},
            Reason.POOL_FAILED,
        ),
    ],
)
def test_when_a_pool_must_go(facts, goes):
    status = step(**facts).status
    assert (status.reason if status.phase is Phase.DRAINING else None) == goes


def test_drift_says_which_fields_differ():
    assert 'nodes 2 -> 4, topology "2x2x2" -> "2x2x4"' in step(awaited=True, wanted=LARGER).status.message


@pytest.mark.parametrize(
    ("facts", "action"),
    [
        ({}, Action.DELETE),
        ({"age": 14}, Action.NOTHING),
        ({"open_nodes": 1}, Action.CORDON),
        ({"may_delete": False}, Action.NOTHING),
        ({"busy": True}, Action.UNCORDON),
        ({"awaited": True}, Action.UNCORDON),
        ({"protected": True}, Action.UNCORDON),
        ({"owner": Owner.UNKNOWN}, Action.UNCORDON),
        ({"foreign": True}, Action.CLOSE),
    ],
)
def test_the_last_check_before_a_deletion(facts, action):
    assert step(Phase.DRAINING, **{"owner": Owner.ENDED, "idle": 100, "age": 15} | facts).action is action


def test_a_claim_outlives_an_operation_that_may_still_make_its_pool():
    assert step(Phase.LAUNCHING, None, operation=Operation(done=False)).action is Action.NOTHING
    assert step(Phase.LAUNCHING, None, operation=Operation(done=True)).action is Action.CLOSE


def test_a_pool_names_the_stray_pod_that_keeps_it_but_not_to_a_pod_that_waits():
    assert step(stray="other/web").status.message.endswith("is ready, and pod other/web keeps it from being deleted")
    assert "other/web" not in step(stray="other/web", awaited=True).status.message


def test_a_pool_whose_node_is_never_carved_fails_with_the_agents_words():
    late = step(Phase.JOINING, age=TIMING.devices_seconds + 1, awaited=True, ready_nodes=0, node_problem="no driver")
    assert (late.status.reason, late.status.message.rpartition(": ")[2]) == (Reason.POOL_FAILED, "no driver")

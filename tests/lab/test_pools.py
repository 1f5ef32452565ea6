"""Cloud pools, through the official GKE client against the stand-in, with the real Job controller and scheduler."""

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.api import ApiError
from gresgate.lab.cloud.state import ZONE
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User, container, tpu_pod
from tests.support import controllers
from tests.support.controllers import create, delete, example
from tests.support.labs import clear, namespace, ready_pods_of

SHAPE = Shape(mig_nodes=0, cloud=True, values={"pools": {"deleteAfterSeconds": 1, "devicesSeconds": 4}})
H100 = {"type": "a3-highgpu-1g", "accelerator": "nvidia-h100-80gb", "gpus": 1}
TOLERATES_GPUS = [{"key": "nvidia.com/gpu", "operator": "Exists"}]


@pytest.fixture
def tpu(lab):
    made_before = len(lab.order("cloud", "creations"))
    user = User(lab.api, "tpu")
    user.creations = lambda: lab.order("cloud", "creations")[made_before:]
    yield user
    lab.order("cloud", "behave")
    clear(lab)
    for pool in lab.api.items(paths.GPU_POOLS):
        if pool["metadata"]["name"] not in ("mig", "tpu"):
            lab.api.delete(paths.named(paths.GPU_POOLS, pool["metadata"]["name"]))
    wait_for(lambda: not lab.cloud_pools() and not lab.api.items(paths.POOL_CLAIMS), "every pool to be collected")


def provisioning(lab, name, machines, mig="None", **more):
    user = namespace(lab, name)
    provision = {"provider": "GKE", "namespaces": [name], "machines": machines, "maxNodes": 8, **more}
    lab.api.create(paths.GPU_POOLS, gpu_pool(name, mig=mig, provision=provision))
    wait_for(lambda: "status" in lab.api.get(paths.named(paths.GPU_POOLS, name)), "gresgate to see the GpuPool")
    return user


def pods_of(user, job, count):
    def found():
        live = [p["metadata"] for p in user.pods() if "deletionTimestamp" not in p["metadata"]]
        named = [pod["name"] for pod in live if pod["labels"].get("job-name") == job]
        return named if len(named) == count else None

    return wait_for(found, f"the pods of Job {job}")


def pools_under(user, job, count):
    return pools_of(user, pods_of(user, job, count))


def delete_job(user, name):
    user.api.delete(user.path("batch/v1", "jobs", name), propagationPolicy="Background")


def pool_events(lab, name):
    events = lab.api.items("/api/v1/events", fieldSelector=f"involvedObject.name={name}")
    return {event["reason"]: event["message"] for event in events}


def test_two_jobs_get_a_slice_each_and_a_finished_one_gives_its_pool_back(lab, tpu):
    tpu.create_job("long", tpu_pod("2x2x2", "tpu-v5p-slice"), 2)
    tpu.create_job("short", tpu_pod("2x2x2", "tpu-v5p-slice"), 2, {"lab.gresgate.io/run-seconds": "3"})
    (long,), (short,) = pools_under(tpu, "long", 2), pools_under(tpu, "short", 2)
    pool = next(pool for pool in lab.cloud_pools() if pool["name"] == long)
    assert (pool["config"]["machineType"], pool["initialNodeCount"]) == ("ct5p-hightpu-4t", 2)
    assert pool["placementPolicy"] == {"type": "COMPACT", "tpuTopology": "2x2x2"}
    assert pool["config"]["shieldedInstanceConfig"]["enableSecureBoot"]
    wait_for(lambda: Reason.POOL_DELETED in pool_events(lab, short), "the pool of the finished Job to go")
    assert pool_events(lab, short)[Reason.POOL_UNNEEDED] == "Job short is gone or finished"
    assert [pool["name"] for pool in lab.cloud_pools()] == [long]


def test_a_job_that_is_made_again_with_another_topology_gets_a_new_pool_and_the_old_one_goes(lab, tpu):
    tpu.create_job("train", tpu_pod("2x2"))
    (old,) = pools_under(tpu, "train", 1)
    delete_job(tpu, "train")
    tpu.create_job("train", tpu_pod("2x4"), 2)
    (new,) = pools_under(tpu, "train", 2)
    wait_for(lambda: [pool["name"] for pool in lab.cloud_pools()] == [new], "the old pool to go")
    assert "replaced" in pool_events(lab, old)[Reason.POOL_UNNEEDED]


def test_a_pool_that_is_being_deleted_takes_no_pod_and_is_made_again_when_it_has_gone(lab, tpu):
    tpu.create_set("serve", tpu_pod("2x2"))
    tpu.until_ready("serve-0")
    lab.order("cloud", "behave", held=True)
    lab.order("cloud", "delete", name=tpu.creations()[0])
    wait_for(lambda: lab.api.items(paths.POOL_CLAIMS)[0]["status"]["phase"] == "Deleting", "the deletion to be seen")
    tpu.delete("serve-0")
    tpu.until_waiting("serve-0", Reason.POOL_DELETING)
    assert len(tpu.creations()) == 1
    lab.order("cloud", "behave")
    tpu.until_ready("serve-0")
    assert len(tpu.creations()) == 2


@pytest.mark.parametrize("leaves_debris", [True, False])
def test_a_machine_that_is_sold_out_gives_way_to_the_next_choice(lab, tpu, leaves_debris):
    lab.order("cloud", "behave", sold_out=["a3-highgpu-1g"], leaves_debris=leaves_debris)
    gang = provisioning(lab, "gang", [H100, H100 | {"type": "a3-highgpu-2g", "gpus": 2}])
    gang.create_job("train", {"containers": [container({"gpu": 1})]}, 4)
    gang.until_waiting(pods_of(gang, "train", 4)[0], Reason.POOL_FAILED, "GCE_STOCKOUT")
    assert len(pools_under(gang, "train", 4)) == 1
    assert [(p["config"]["machineType"], p["initialNodeCount"]) for p in lab.cloud_pools()] == [("a3-highgpu-2g", 2)]


def test_a_node_that_joins_without_its_devices_is_replaced_after_the_deadline(lab, tpu):
    lab.order("cloud", "behave", without_devices=1)
    tpu.create_job("train", tpu_pod("2x2"))
    (pool,) = pools_under(tpu, "train", 1)
    assert tpu.creations() == [pool, pool]
    assert "did not join with all devices within 4 s" in pool_events(lab, pool)[Reason.POOL_FAILED]


def test_fifteen_slice_pods_at_seven_a_node_get_three_nodes_while_those_are_on_their_way(lab, tpu):
    shared = provisioning(lab, "shared", [H100], mig="Dynamic")
    lab.order("cloud", "behave", seconds=1.5)
    for number in range(15):
        shared.create(f"pod-{number}", {"1g.10gb": 1}, tolerations=TOLERATES_GPUS)
    shared.until_waiting("pod-14", Reason.POOL_PROVISIONING)
    assert len({shared.until_ready(f"pod-{number}")["spec"]["nodeName"] for number in range(15)}) == 3
    assert len(tpu.creations()) == 3
    shared.create("intolerant", {"1g.10gb": 1})
    shared.until_waiting("intolerant", Reason.POOL_NOT_ALLOWED, "tolerations")


def test_a_zombie_is_collected_and_other_peoples_pools_are_not(lab, tpu):
    def errored(name, installation):
        config = {"machineType": "ct6e-standard-4t", "labels": {"gresgate.io/installation": installation}}
        return {"name": name, "status": "ERROR", "initialNodeCount": 1, "config": config}

    lab.order("cloud", "put", pool=errored("gg-theirs", "another"))
    lab.order("cloud", "put", pool=errored("gg-zombie", "lab"))
    wait_for(lambda: Reason.POOL_DELETED in pool_events(lab, "gg-zombie"), "the zombie to go")
    assert [pool["name"] for pool in lab.cloud_pools()] == ["gg-theirs"]
    lab.order("cloud", "delete", name="gg-theirs")


def test_a_pod_that_lands_on_a_node_that_was_judged_empty_saves_its_pool(lab, tpu):
    tpu.create_job("train", tpu_pod("2x2"))
    (pool,) = pools_under(tpu, "train", 1)
    node = tpu.node_of(pods_of(tpu, "train", 1)[0])
    delete_job(tpu, "train")
    wait_for(lambda: lab.api.get(paths.named(paths.NODES, node))["spec"].get("unschedulable"), "the cordon")
    User(lab.api, "default").create("late", {}, nodeName=node)
    wait_for(lambda: Reason.POOL_KEPT in pool_events(lab, pool), "the deletion to be abandoned")
    wait_for(lambda: not lab.api.get(paths.named(paths.NODES, node))["spec"].get("unschedulable"), "the uncordon")
    assert [pool["status"] for pool in lab.cloud_pools()] == ["RUNNING"]


def test_caps_and_the_pause_hold_pods_back_with_the_reason(lab, tpu):
    team = provisioning(lab, "team", [{"accelerator": "tpu-v6e-slice"}], maxNodesPerNamespace=1, paused=True)
    team.api.create(team.path("v1", "pods"), {"metadata": {"name": "first"}, "spec": tpu_pod("2x2")})
    team.until_waiting("first", Reason.POOL_PAUSED)
    lab.api.patch(paths.named(paths.GPU_POOLS, "team"), {"spec": {"provision": {"paused": False}}})
    team.until_ready("first")
    team.api.create(team.path("v1", "pods"), {"metadata": {"name": "second"}, "spec": tpu_pod("2x2")})
    team.until_waiting("second", Reason.POOL_AT_LIMIT, "allows 1 node(s) a namespace")
    team.delete("first")
    team.until_ready("second")
    team.api.create(
        team.path("v1", "pods"), {"metadata": {"name": "spot"}, "spec": tpu_pod("2x2", **{names.SPOT: "true"})}
    )
    team.until_waiting("spot", Reason.POOL_NOT_ALLOWED, f"lacks {names.SPOT}=true")


def test_with_no_provider_pods_are_released_for_the_autoscaler_to_see(lab, tpu):
    slices = provisioning(lab, "scaled-mig", [H100], mig="Dynamic", provider="None")
    chips = provisioning(lab, "scaled-tpu", [{"accelerator": "tpu-v6e-slice"}], provider="None")
    slices.create("pod", {"1g.10gb": 1})
    chips.api.create(chips.path("v1", "pods"), {"metadata": {"name": "pod"}, "spec": tpu_pod("2x2")})
    for user in (slices, chips):
        wait_for(lambda user=user: user.condition("pod", "PodScheduled").get("reason") == "Unschedulable", "a release")
    assert tpu.creations() == []


def test_pods_that_wait_on_slurm_or_on_another_gate_get_no_pool(lab, tpu, hpc, slurm):
    provisioning(lab, "hpc", [H100])
    batch = slurm.sbatch("gpu:1")
    wait_for(lambda: slurm.state(batch) == "RUNNING", "the batch job")
    for number in range(100):
        hpc.create(f"pod-{number}", {"gpu": 1}, {"batch.kubernetes.io/job-completion-index": str(number)})
    tpu.create_job("held", tpu_pod("2x2") | {"schedulingGates": [{"name": "example.com/quota"}]})
    tpu.until_waiting(pods_of(tpu, "held", 1)[0], Reason.OTHER_GATE)
    for number in range(100):
        hpc.until_waiting(f"pod-{number}", Reason.SLURM_PENDING)
    assert (tpu.creations(), lab.api.items(paths.POOL_CLAIMS)) == ([], [])


def test_a_topology_that_cannot_be_is_refused_with_the_cause(tpu):
    with pytest.raises(ApiError, match="'2x2x2' has 3 dimensions, and tpu-v6e-slice has 2"):
        tpu.api.create(tpu.path("v1", "pods"), {"metadata": {"name": "pod"}, "spec": tpu_pod("2x2x2")})


def test_a_gpu_job_with_gkes_usual_selectors_gets_a_pool_that_has_them(lab, tpu):
    network = {"network": "data", "subnetwork": "data-0", "podRange": "pods"}
    machine = H100 | {"reservations": ["block"], "maxPods": 16, "gvnic": True, "networks": [network]}
    team = provisioning(lab, "usual", [machine])
    selector = {
        names.ZONE: ZONE,
        names.GPU_ACCELERATOR: H100["accelerator"],
        names.GPU_DRIVER: "latest",
        names.METADATA_SERVER: "true",
        names.RESERVATION: "block",
        "cloud.google.com/reservation-affinity": "specific",
        "cloud.google.com/gke-accelerator-count": "1",
    }
    team.create_job("train", {"containers": [container({"gpu": 1})], "nodeSelector": selector}, 2)
    assert len(pools_under(team, "train", 2)) == 1
    (pool,) = lab.cloud_pools()
    assert "https://www.googleapis.com/auth/devstorage.read_only" in pool["config"]["oauthScopes"]
    assert (pool["maxPodsConstraint"], pool["config"]["gvnic"]) == ({"maxPodsPerNode": "16"}, {"enabled": True})
    assert pool["networkConfig"] == {
        "additionalNodeNetworkConfigs": [{"network": "data", "subnetwork": "data-0"}],
        "additionalPodNetworkConfigs": [{"subnetwork": "data-0", "secondaryPodRange": "pods"}],
    }


def test_a_tpu7x_slice_is_placed_by_its_policy_alone(lab, tpu):
    machines = [
        {"accelerator": "tpu7x", "topologies": [t], "placementPolicy": f"slice-{t}"} for t in ("2x2x4", "2x2x2")
    ]
    team = provisioning(lab, "ironwood", machines)
    team.create_job("train", tpu_pod("2x2x2", "tpu7x", **{"cloud.google.com/placement-policy-name": "slice-2x2x2"}), 2)
    assert len(pools_under(team, "train", 2)) == 1
    assert [pool["placementPolicy"] for pool in lab.cloud_pools()] == [{"policyName": "slice-2x2x2"}]


def test_a_carved_node_is_asked_for_without_the_operators_plugin_and_an_a100_is_not_bought(lab, tpu):
    a100 = {"type": "a2-highgpu-1g", "accelerator": "nvidia-tesla-a100", "gpus": 1}
    ampere, hopper = (
        provisioning(lab, "ampere", [a100], "Dynamic"),
        provisioning(lab, "hopper", [a100, H100], "Dynamic"),
    )
    for team in (ampere, hopper):
        team.create("pod", {"1g.10gb": 1}, tolerations=TOLERATES_GPUS)
    ampere.until_waiting("pod", Reason.POOL_NOT_ALLOWED, "needs a reboot to turn MIG on")
    hopper.until_ready("pod")
    (config,) = (pool["config"] for pool in lab.cloud_pools())
    assert config["machineType"] == H100["type"]
    assert {config["labels"][f"nvidia.com/gpu.deploy.{name}"] for name in ("device-plugin", "mig-manager")} == {"false"}


def test_a_pool_says_which_stray_pod_keeps_it(lab, tpu):
    tpu.create_job("train", tpu_pod("2x2"))
    node = tpu.until_ready(pods_of(tpu, "train", 1)[0])["spec"]["nodeName"]
    tpu.create("stray", {}, nodeName=node)
    delete_job(tpu, "train")
    wait_for(lambda: "pod tpu/stray keeps it" in lab.api.items(paths.POOL_CLAIMS)[0]["status"]["message"], "its name")


def pools_of(user, pods):
    return {user.until_ready(name)["spec"]["nodeName"].rsplit("-", 2)[0] for name in pods}


def test_a_job_set_with_exclusive_topology_gets_a_pool_for_each_slice_and_restarts_onto_them(lab, tpu):
    job_set = create(tpu, *example("jobset-tpu"))

    def start():
        return [pools_of(tpu, controllers.exclusive_job_of_set(tpu, job_set, "slice", index)) for index in (0, 1)]

    first, second = start()
    for index in (0, 1):
        delete_job(tpu, f"multislice-slice-{index}")
    wait_for(lambda: not tpu.pods(), "the first attempt to go")
    assert start() == [first, second]
    assert sorted(tpu.creations()) == sorted([*first, *second])
    delete(tpu, job_set)


def test_a_follower_that_names_another_workloads_pool_gets_none(lab, tpu):
    selector = {names.POOL_LABELS["GKE"]: "gg-of-another"}
    annotations = {names.JOB_SET_EXCLUSIVE: names.POOL_LABELS["GKE"]}
    tpu.create("follower", {}, {names.COMPLETION_INDEX: "1"}, annotations, **tpu_pod("2x2", **selector))
    tpu.until_waiting("follower", Reason.POOL_NOT_ALLOWED, "gg-of-another, which is another workload's")
    assert tpu.creations() == []


def test_a_leader_without_tpus_waits_for_its_workers_pool_and_takes_them_there(lab, tpu):
    (manifest,) = example("leaderworkerset")
    manifest["metadata"]["annotations"] = {names.LWS_EXCLUSIVE: names.POOL_LABELS["GKE"]}
    leader = {"spec": {"containers": [container({"cpu": 1})]}}
    manifest["spec"]["leaderWorkerTemplate"] |= {"leaderTemplate": leader, "workerTemplate": {"spec": tpu_pod("2x4")}}
    lws = create(tpu, manifest)
    assert [*pools_of(tpu, controllers.group_of_set(tpu, lws))] == tpu.creations()
    assert [pool["initialNodeCount"] for pool in lab.cloud_pools()] == [2]
    delete(tpu, lws)


def test_an_mpi_job_and_a_ray_cluster_get_pools_that_hold_all_their_workers(lab, tpu):
    user = provisioning(lab, "gang", [H100])
    job, cluster = create(user, *example("mpijob")), create(user, *example("raycluster"))
    workers = controllers.pods_of_role(user, job, "Worker"), controllers.ray_workers(user, cluster, [0, 1])
    assert [len(pools_of(user, each)) for each in workers] == [1, 1]
    assert [pool["initialNodeCount"] for pool in lab.cloud_pools()] == [2, 2]
    for owner in (job, cluster):
        delete(user, owner)


def test_a_gpu_deployment_that_selects_an_accelerator_gets_a_pool_unless_a_node_has_room(lab, tpu):
    user, selector = provisioning(lab, "serving", [H100]), {names.GPU_ACCELERATOR: H100["accelerator"]}
    status = {"allocatable": {"nvidia.com/gpu": 1, "pods": 9}, "conditions": [{"type": "Ready", "status": "True"}]}
    lab.api.create(paths.NODES, {"metadata": {"name": "there", "labels": selector}, "status": status})
    user.create("first", {"gpu": 1}, nodeSelector=selector)
    assert (user.until("first", "be bound", lambda: user.node_of("first")), tpu.creations()) == ("there", [])
    user.create_deployment("serve", {"containers": [container({"gpu": 1})], "nodeSelector": selector}, 2)
    wait_for(lambda: len(ready_pods_of(user, "serve")) == 2, "both replicas")
    assert [pool["initialNodeCount"] for pool in lab.cloud_pools()] == [2]
    other = user.create("other", {"gpu": 1}, nodeSelector={names.GPU_ACCELERATOR: "nvidia-l4"})
    assert other["spec"]["schedulerName"] == "default-scheduler"
    user.delete("first", gracePeriodSeconds="0")
    lab.api.delete(paths.named(paths.NODES, "there"))

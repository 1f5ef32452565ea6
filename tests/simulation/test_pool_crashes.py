"""Killing gresgate after any one write or cloud call ends with exactly the right pools."""

import asyncio
import itertools

from gresgate.core import names
from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.user import container, tpu_pod
from tests.simulation.clock import run_in_virtual_time
from tests.simulation.fleet_storm import H100
from tests.simulation.world import World

JOBSETS = paths.namespaced("jobset.x-k8s.io/v1alpha2", "team", "jobsets")
JOBS = paths.namespaced("batch/v1", "team", "jobs")


def provisioning(name, machines, mig="None"):
    provision = {"provider": "GKE", "namespaces": ["team"], "machines": machines, "maxNodes": 9}
    return gpu_pool(name, mig=mig, provision=provision)


def link_to(owner):
    return {**{key: owner[key] for key in ("apiVersion", "kind")}, **owner["metadata"], "controller": True}


async def until(condition):
    async with asyncio.timeout(600):
        while not condition():
            await asyncio.sleep(1)


def all_run(world):
    return all(pod["status"]["phase"] == "Running" for pod in world.api.all("pods"))


def sizes(world):
    return sorted((pool["config"]["machineType"], pool["initialNodeCount"]) for pool in world.cloud.pools.values())


async def end_pods(world):
    for pod in world.api.all("pods"):
        world.write("DELETE", world.path_of(pod))
    await until(lambda: not world.api.all("pods"))


async def until_nothing_is_left(world):
    await until(lambda: not world.cloud.pools and not world.api.all("nodepoolclaims"))
    await asyncio.sleep(60)
    world.promises.check_nothing_is_left()


async def a_jobset_that_restarts_and_grows(world):
    world.write("POST", paths.GPU_POOLS, provisioning("tpus", [{"accelerator": "tpu-v6e-slice"}]))
    kind = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    spec = {"replicatedJobs": [{"name": "slices", "template": {"spec": {"template": {"spec": tpu_pod("2x2")}}}}]}
    jobset = world.write("POST", JOBSETS, kind | {"metadata": {"name": "train"}, "spec": spec})

    async def run_jobs(**topologies):
        for name, (topology, hosts) in topologies.items():
            world.write("DELETE", f"{JOBS}/{name}")
            metadata = {"name": name, "ownerReferences": [link_to(jobset)]}
            job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"parallelism": hosts}}
            job = world.write("POST", JOBS, job)
            for _ in range(hosts):
                world.create_pod("team", tpu_pod(topology), owner=link_to(job))
        await until(lambda: all_run(world))
        return {
            pod["metadata"]["ownerReferences"][0]["name"]: pod["metadata"]["labels"][names.POOL]
            for pod in world.api.all("pods")
        }

    pools = await run_jobs(a=("2x2", 1), b=("2x2", 1))
    await end_pods(world)
    await asyncio.sleep(60)
    assert await run_jobs(a=("2x2", 1), b=("2x4", 2)) == pools
    assert sorted(world.cloud.creations) == [pools["a"], pools["b"], pools["b"]]
    assert sizes(world) == [("ct6e-standard-4t", 1), ("ct6e-standard-4t", 2)]
    world.write("DELETE", f"{JOBSETS}/train")
    await end_pods(world)
    await until_nothing_is_left(world)


async def slice_pods_whose_first_choice_is_sold_out(world):
    world.cloud.behave(seconds=6, sold_out=("scarce",))
    world.write("POST", paths.GPU_POOLS, provisioning("shared", [H100 | {"type": "scarce"}, H100], "Dynamic"))
    for _ in range(3):
        world.create_pod("team", {"containers": [container({"3g.40gb": 1})], "tolerations": [{"operator": "Exists"}]})
    await until(lambda: all_run(world))
    await asyncio.sleep(30)
    assert sizes(world) == [("a3-highgpu-1g", 1)] * 2
    await end_pods(world)
    await until_nothing_is_left(world)


def crash_after_each_write(story, tmp_path):
    async def play(fatal):
        world, writes = World(0, tmp_path / str(fatal)), itertools.count()
        world.is_fatal_write = lambda: next(writes) == fatal
        world.add_replica().lead()
        await world.play(story(world))
        return next(writes)

    total = run_in_virtual_time(play(None))
    for fatal in range(total):
        assert run_in_virtual_time(play(fatal)) > fatal
    return total


def test_dedicated_pools_survive_a_crash_after_any_write(tmp_path):
    assert crash_after_each_write(a_jobset_that_restarts_and_grows, tmp_path) > 50


def test_shared_pools_survive_a_crash_after_any_write(tmp_path):
    assert 50 < crash_after_each_write(slice_pods_whose_first_choice_is_sold_out, tmp_path) < 150


def test_an_admins_change_replaces_an_idle_shared_node_and_a_protected_or_unreadable_one_stays(tmp_path):
    async def story(world):
        world.write("POST", paths.GPU_POOLS, provisioning("shared", [H100], "Dynamic"))
        spec = {"containers": [container({"1g.10gb": 1})], "tolerations": [{"operator": "Exists"}]}
        world.create_pod("team", spec)
        await until(lambda: all_run(world))
        (name,) = world.cloud.pools
        world.write("PATCH", f"{paths.GPU_POOLS}/shared", {"spec": {"provision": {"labels": {"tier": "gold"}}}})
        await asyncio.sleep(200)
        assert (
            'labels {} -> {"tier":"gold"}), but it stays' in world.api.find("nodepoolclaims", name)["status"]["message"]
        )

        world.write("PATCH", f"{paths.POOL_CLAIMS}/{name}", {"metadata": {"annotations": {names.PROTECT: "true"}}})
        await end_pods(world)
        await asyncio.sleep(200)
        world.outages.add("cloud")
        world.write("PATCH", f"{paths.POOL_CLAIMS}/{name}", {"metadata": {"annotations": None}})
        await asyncio.sleep(200)
        assert world.api.find("nodepoolclaims", name)["status"]["phase"] == "Ready"
        world.outages.clear()
        await until_nothing_is_left(world)

    async def play():
        world = World(0, tmp_path)
        world.add_replica().lead()
        await world.play(story(world))

    run_in_virtual_time(play())

"""Races between a set of evictions and a disruption budget, which few storms meet."""

import asyncio

import pytest

from gresgate.kube import paths
from gresgate.lab.install import gpu_pool
from gresgate.lab.plan import PlannedNode
from gresgate.lab.user import container
from tests.simulation.clock import run_in_virtual_time
from tests.simulation.manifests import node_of
from tests.simulation.priority_promises import PriorityPromises
from tests.simulation.priority_storm import BUDGETS, GUARDED, TEAMS
from tests.simulation.world import World


def create(world, job, profile, labels=(), **spec):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job, "controller": True}
    return world.create_pod(TEAMS[0], {"containers": [container({profile: 1})], **spec}, labels, owner)


async def run_a_pod(world, job, labels):
    pod = create(world, job, "2g.20gb", labels)
    await world.until_running(pod)
    return pod


def allow_disruptions(world, count):
    world.write("PATCH", f"{BUDGETS}/guard/status", {"status": {"disruptionsAllowed": count}})


def spend_the_budget_after(world, dry_runs):
    """Returns the evictions that are asked for from now on."""
    handle, asked = world.api.handle, []

    def handle_and_spend(method, path, *arguments, **options):
        if path.endswith("/eviction"):
            if len(asked) == dry_runs:
                allow_disruptions(world, 0)
            asked.append(path)
        return handle(method, path, *arguments, **options)

    world.api.handle = handle_and_spend
    return asked


@pytest.mark.parametrize("guarded", range(3))
def test_a_budget_that_runs_out_after_the_dry_runs_spares_the_whole_set(tmp_path, guarded):
    async def story(world):
        world.add_node(PlannedNode("mig-0", "carved", False, count=1))
        pool = gpu_pool("mig", nodeSelector={}, mig="Dynamic", preemption="LowerPriority")
        world.write("POST", paths.GPU_POOLS, pool)
        world.write("POST", BUDGETS, {"metadata": {"name": "guard"}, "spec": {"selector": {"matchLabels": GUARDED}}})
        allow_disruptions(world, 1)
        world.add_replica().lead()
        victims = [await run_a_pod(world, f"low-{n}", GUARDED if n == guarded else {}) for n in range(3)]

        asked = spend_the_budget_after(world, dry_runs=len(victims))
        urgent = create(world, "urgent", "7g.80gb", priority=100)
        await asyncio.sleep(20)
        assert len(asked) > len(victims)
        assert all((pod := world.latest(victim)) and "deletionTimestamp" not in pod["metadata"] for victim in victims)

        allow_disruptions(world, 1)
        await world.until(lambda: node_of(world.latest(urgent)), urgent)

    async def main():
        world = World(0, tmp_path, promises=PriorityPromises)
        await world.play(asyncio.wait_for(story(world), 300))

    run_in_virtual_time(main())

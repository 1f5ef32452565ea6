"""A Slurm backend that was written for the first release still works."""

import asyncio

import pytest

from gresgate.core import names
from gresgate.core.objects.gres import Gres
from gresgate.lab.plan import PlannedNode
from gresgate.lab.slurm.sim_cluster import SimNode
from gresgate.lab.user import container
from gresgate.slurm.api import Slurm
from tests.simulation.clock import run_in_virtual_time
from tests.simulation.outside import FirstSlurmClient, SlurmClient
from tests.simulation.world import World

FIRST_METHODS = {"states", "job", "submit", "exclude", "cancel", "nodes", "node", "drain", "undrain"}


def test_the_protocol_has_gained_no_method():
    assert {name for name in dir(Slurm) if not name.startswith("_")} == FIRST_METHODS | {"register", "unregister"}


@pytest.mark.parametrize(("backend", "ending"), [(FirstSlurmClient, "CANCELLED"), (SlurmClient, "COMPLETED")])
def test_a_pod_runs_and_its_job_is_cancelled_where_it_cannot_be_completed(backend, ending, tmp_path):
    async def story(world):
        pod = world.create_pod("hpc", {"containers": [container({"gpu": 1})]})
        await world.until_running(pod)
        job = world.slurm.job(int(world.latest(pod)["metadata"]["labels"][names.JOB]))
        assert job.state == "RUNNING"
        world.finish(pod)
        while not job.over:
            await asyncio.sleep(1)
        assert job.state == ending

    async def play():
        world = World(0, tmp_path, [SimNode("hpc-0", (Gres("gpu", "", 1),))])
        world.slurm_client = backend
        world.add_node(PlannedNode("hpc-0", "whole", True, count=1))
        world.add_replica().lead()
        await world.play(asyncio.wait_for(story(world), 120))

    run_in_virtual_time(play())

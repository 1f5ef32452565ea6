"""A pod keeps off the node on which it lost a job for a while, and not for good."""

import asyncio

import msgspec
import pytest

from gresgate.core import names
from gresgate.core.objects.gres import Gres
from gresgate.core.objects.pod import Retries
from gresgate.lab.slurm.sim_cluster import SimJob
from gresgate.lab.user import container
from tests.simulation.clock import now
from tests.simulation.manifests import node_of
from tests.simulation.test_sharing_races import play


@pytest.mark.parametrize(("losses", "seconds"), [(1, 30), (3, 120)])
def test_a_pod_goes_back_to_the_node_that_it_avoids_when_the_other_stays_full(tmp_path, losses, seconds):
    async def story(world):
        world.slurm.submit(SimJob("bob", gres=(Gres("gpu", "", 2),), excluded={"shared-1"}))
        pod, lost_at = world.create_pod("hpc", {"containers": [container({"gpu": 1})]}), now()
        retries = msgspec.json.encode(Retries(losses, lost_at, ("shared-1",))).decode()
        world.write("PATCH", world.path_of(pod), {"metadata": {"annotations": {names.SETBACK: retries}}})
        await asyncio.sleep(1)
        world.add_replica().lead()
        await world.until(lambda: node_of(world.latest(pod)), pod)
        assert node_of(world.latest(pod)) == "shared-1"
        assert seconds <= now() - lost_at < seconds + 10

    play(story, tmp_path)

"""Races between two leaders over one loan, which few storms meet. The promises are checked throughout."""

import asyncio

from gresgate.kube import paths
from gresgate.lab.user import container
from tests.simulation.clock import now, run_in_virtual_time
from tests.simulation.sharing_storm import SharingStorm


def play(story, folder, *trouble):
    async def main():
        storm = SharingStorm(0, folder, ["nothing else", *trouble])
        storm.build()
        await storm.world.play(asyncio.wait_for(story(storm.world), 300))

    run_in_virtual_time(main())


async def run_a_slice_pod(world):
    pod = world.create_pod("hpc", {"containers": [container({"1g.10gb": 1})]})
    await world.until(lambda: world.latest(pod)["status"]["phase"] == "Running", pod)
    return pod


def test_a_leader_that_has_not_seen_the_gpu_node_leaves_its_loan_alone(tmp_path):
    async def story(world):
        first, second = world.add_replica(), world.add_replica()
        watch = second.kube.watch

        async def all_but_gpu_nodes(path, *arguments):
            if path == paths.GPU_NODES:
                await asyncio.Future()
            async for event in watch(path, *arguments):
                yield event

        second.kube.watch = all_but_gpu_nodes
        await asyncio.sleep(1)
        first.lead()
        pod = await run_a_slice_pod(world)
        second.lead()
        await asyncio.sleep(20)
        assert world.promises.job_runs(pod)

    play(story, tmp_path)


def test_a_leader_that_stalls_while_it_tries_the_epilog_cancels_no_loan_in_use(tmp_path):
    async def story(world):
        first, second = world.add_replica(), world.add_replica()
        send = first.kube.send

        async def stalling_on_the_try(method, path, body=None, *arguments, **options):
            reply = await send(method, path, body, *arguments, **options)
            if "epilogTriedSince" in str(body) and not second.leads:
                for name in world.slurm.nodes:
                    world.machines[name].slurmd.leave_proof(now())  # as when another job ends
                await asyncio.sleep(1)
                second.lead()
                await asyncio.sleep(20)
            return reply

        first.kube.send = stalling_on_the_try
        first.lead()
        pod = await run_a_slice_pod(world)
        await asyncio.sleep(30)
        assert second.leads and world.promises.job_runs(pod)

    play(story, tmp_path, "untried")

"""Races over one GPU, which few storms meet. The promises are checked throughout."""

import asyncio
from contextlib import suppress

from gresgate.core.objects.gres import Gres
from gresgate.kube import paths
from gresgate.kube.errors import Conflict, NotFound
from gresgate.lab.slurm.sim_cluster import SimJob
from gresgate.lab.user import container
from tests.simulation.clock import now, run_in_virtual_time
from tests.simulation.manifests import name_of
from tests.simulation.sharing_storm import SLURM_GPUS, SharingStorm


def play(story, folder, *trouble):
    async def main():
        storm = SharingStorm(0, folder, ["nothing else", *trouble])
        storm.build()
        await storm.world.play(asyncio.wait_for(story(storm.world), 300))

    run_in_virtual_time(main())


async def run_a_slice_pod(world):
    pod = world.create_pod("hpc", {"containers": [container({"1g.10gb": 1})]})
    await world.until_running(pod)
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


def test_a_leader_that_hears_late_of_a_missing_gpu_node_cancels_no_loan_in_use(tmp_path):
    async def story(world):
        first, second = world.add_replica(), world.add_replica()
        send, answered = first.kube.send, asyncio.Event()

        async def stalling_on_the_ledger(method, path, *arguments, **options):
            if method == "GET" and path.startswith(f"{paths.GPU_NODES}/") and not second.leads:
                second.lead()
                await asyncio.sleep(20)
                answered.set()
                raise NotFound(path)  # as it was, before it was made again
            return await send(method, path, *arguments, **options)

        first.kube.send = stalling_on_the_ledger
        first.lead()
        pod = await run_a_slice_pod(world)
        assert not answered.is_set()
        await answered.wait()
        await asyncio.sleep(10)
        assert world.promises.job_runs(pod) and not world.is_deleted(pod)

    play(story, tmp_path)


def test_a_binding_that_lands_after_a_reboot_gets_no_gpu_from_a_second_bind(tmp_path):
    async def story(world):
        first, delayed = world.add_replica(), asyncio.get_running_loop().create_future()
        send = first.kube.send

        async def dying_with_a_binding_under_way(method, path, body=None, *arguments, **options):
            if path.endswith("/binding"):
                delayed.set_result((path, body))
                await asyncio.Future()
            return await send(method, path, body, *arguments, **options)

        first.kube.send = dying_with_a_binding_under_way
        first.lead()
        pod = world.create_pod("hpc", {"containers": [container({"gpu": 1})]})
        path, binding = await delayed
        first.crash(seconds=1000)
        machine = world.machines[binding["target"]["name"]]
        machine.crash()
        world.slurm.power_off(machine.name)
        await asyncio.sleep(1)
        machine.boot()
        world.slurm.power_on(machine.name, requeue=False)
        for _ in range(sum(SLURM_GPUS.values())):
            world.slurm.submit(SimJob("bob", gres=(Gres("gpu", "", 1),), minutes=2))
        await asyncio.sleep(5)
        holders = [job.user for job in world.slurm.gpu_holders(machine.name).values()]
        assert holders == ["bob"] * SLURM_GPUS[machine.name]

        def land_the_binding():
            with suppress(Conflict):
                world.api.handle("POST", path, binding, actor="gresgate")

        second = world.add_replica()
        send = second.kube.send

        async def overtaken_by_the_binding(method, target, *arguments, **options):
            if method == "PATCH" and target.startswith(paths.GPU_NODES):
                land_the_binding()
            return await send(method, target, *arguments, **options)

        second.kube.send = overtaken_by_the_binding
        await asyncio.sleep(60)
        land_the_binding()
        await asyncio.sleep(10)
        assert world.latest(pod)["status"]["phase"] == "Pending"
        second.lead()
        await world.until(lambda: world.is_deleted(pod) or world.latest(pod)["status"]["phase"] == "Running", pod)

    play(story, tmp_path)


def test_a_node_lends_although_slurm_forgot_the_loan_that_was_to_try_its_epilog(tmp_path):
    async def story(world):
        forgotten = set()

        def forget_the_first_try(plural, _old, new, _actor):
            if plural == "gpunodes" and new["spec"].get("epilogTriedSince") and name_of(new) not in forgotten:
                forgotten.add(name_of(new))
                world.slurm.wipe()

        world.api.observers.append(forget_the_first_try)
        world.add_replica().lead()
        await run_a_slice_pod(world)
        assert forgotten

    play(story, tmp_path, "untried")

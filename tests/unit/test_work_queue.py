import asyncio

from gresgate.runtime.work import Work
from tests.simulation.clock import run_in_virtual_time


def test_workers_start_as_keys_need_them_up_to_the_limit_and_again_in_a_second_run():
    began = []

    async def reconcile(_key):
        began.append(asyncio.get_running_loop().time())
        await asyncio.sleep(1)

    async def story():
        work = Work("test", reconcile, workers=3)
        for _ in range(2):
            running = asyncio.create_task(work.run())
            await asyncio.sleep(1)
            assert len(asyncio.all_tasks()) == 3  # this one, the run, and one worker
            work.add_all(range(7))
            await asyncio.sleep(9)
            running.cancel()
            await asyncio.wait([running])

    run_in_virtual_time(story())
    assert began == [1, 1, 1, 2, 2, 2, 3, 11, 11, 11, 12, 12, 12, 13]

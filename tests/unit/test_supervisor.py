"""A loop that dies, and a watch that goes silent, in virtual time."""

import asyncio

import httpx
from fastapi import FastAPI

from gresgate.cluster.snapshot import Snapshot
from gresgate.endpoints.health import health_routes
from gresgate.runtime.supervisor import Supervisor
from tests.simulation.api import Api, Client
from tests.simulation.clock import run_in_virtual_time


class Mortal:
    def __init__(self, deaths):
        self.deaths, self.runs = deaths, 0

    async def run(self):
        self.runs += 1
        if self.runs <= self.deaths:
            raise KeyError("a secret")
        await asyncio.Future()


async def probe(loop, client, seconds):
    snapshot = Snapshot(client)
    supervisor, app = Supervisor(snapshot, loop), FastAPI()
    app.include_router(health_routes(snapshot, supervisor, {}))
    running = asyncio.create_task(supervisor.run())
    await asyncio.sleep(seconds)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://status") as http:
        replies = [await http.get(route) for route in ("/healthz", "/readyz")]
    running.cancel()
    return [(reply.status_code, reply.text) for reply in replies]


def test_a_loop_that_dies_runs_again_and_shows():
    loop = Mortal(deaths=1)
    assert run_in_virtual_time(probe(loop, Client(Api()), 10))[0] == (200, "restarted after KeyError\n")
    assert loop.runs == 2


def test_loops_that_keep_dying_fail_the_liveness_probe_until_they_have_lived_a_while():
    assert run_in_virtual_time(probe(Mortal(deaths=5), Client(Api()), 10))[0][0] == 500
    assert run_in_virtual_time(probe(Mortal(deaths=5), Client(Api()), 310)) == [(200, "ok\n")] * 2


def test_a_silent_watch_shows_and_takes_the_replica_out_of_service():
    class Mute(Client):
        async def watch(self, *_):
            yield await asyncio.Future()

    (_, health), (ready, _) = run_in_virtual_time(probe(Mortal(deaths=0), Mute(Api()), 100))
    assert ("the silent watch on /api/v1/pods" in health, ready) == (True, 503)

"""HTTP calls that are cut short. Those cut at each turn of the event loop run on uvloop, as the commands do."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing, suppress

import pytest
import uvloop

from gresgate.cluster.usage import read_usage
from gresgate.config import Settings, SlurmSettings
from gresgate.core.errors import RemoteError
from gresgate.kube.client import Json, Kube
from gresgate.slurm.rest import RestSlurm
from tests.support.kubeconfigs import kubeconfig
from tests.support.waiting import until

TURNS = 40  # a whole call takes about 15
NO_JOBS = b'HTTP/1.1 200 OK\r\nContent-Length: 11\r\n\r\n{"jobs":[]}'


@asynccontextmanager
async def slurmrestd(url, folder):
    (folder / "token").write_text("a.b.c")
    async with RestSlurm(SlurmSettings(url=url, token_file=folder / "token")) as slurm:
        yield slurm.states


@asynccontextmanager
async def api_server(url, folder):
    async with Kube(kubeconfig(folder, {"server": url}, {})) as kube:
        yield lambda: kube.get("/things", Json)


@asynccontextmanager
async def prometheus(url, folder):
    yield lambda: read_usage(Settings(installation="site", prometheus_url=url), None, (), (), 0, 60)


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def under_way(call, turns):
    task = asyncio.create_task(call())
    for _ in range(turns):
        await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("client_of", [slurmrestd, api_server, prometheus])
def test_a_server_that_stops_during_a_call_is_an_outage_and_no_crash(client_of, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def stop_after(turns):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with client_of(url_of(listener), tmp_path) as call:
                task = await under_way(call, turns)
                listener.close()  # resets the connections that it has not accepted
                with pytest.raises(RemoteError):
                    await task

    for turns in range(TURNS):
        uvloop.run(stop_after(turns))


def test_a_call_to_slurm_that_is_given_up_leaves_no_connection_open(tmp_path):
    connections = set()

    async def answer(reader, writer):
        connections.add(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(NO_JOBS)
            await reader.read()
        connections.remove(writer)
        writer.close()

    async def give_up_at_each_turn():
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        async with slurmrestd(url_of(server.sockets[0]), tmp_path) as call:
            assert await call() == {}
            were_under_way = []
            for turns in range(TURNS):
                task = await under_way(call, turns)
                were_under_way.append(task.cancel())
                await asyncio.wait([task])
            assert set(were_under_way) == {True, False}
            await until(lambda: not connections)
        server.close()

    uvloop.run(give_up_at_each_turn())


async def test_a_reply_from_slurm_that_never_ends_is_refused_for_its_size(tmp_path):
    async def answer(_, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(ConnectionError), closing(writer):
            while True:
                writer.write(b" " * 2**20)
                await writer.drain()

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    async with server, slurmrestd(url_of(server.sockets[0]), tmp_path) as call:
        with pytest.raises(RemoteError, match=r"^slurmrestd's reply is larger than"):
            await call()

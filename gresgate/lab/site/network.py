"""The real node's network, and the only ways into it and out of it.

The node and its pods have a network namespace of their own, with no link to any other. The API server gets in through
a Unix socket, as it does through Konnectivity on a managed cluster. From inside, two ports of the host's loopback can
be reached: the API server's, also as the Service `kubernetes`, and slurmrestd's.
"""

import asyncio
import ctypes
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial

from gresgate.lab.errors import LabError
from gresgate.lab.plan import API_SERVICE_ADDRESS, Plan
from gresgate.lab.played.balancer import pipe
from gresgate.lab.processes import output_of

NODE_ADDRESS = "192.0.2.1"  # the kubelet refuses 127.0.0.1
POD_RANGE = "10.244.0.0/24"

_CLONE_NEWNET = 0x40000000


@asynccontextmanager
async def private_network(plan: Plan) -> AsyncIterator[None]:
    """Moves the calling thread, and so the programs that it starts, into the node's network."""
    with ThreadPoolExecutor(1) as outside:
        outside.submit(os.getpid).result()  # a thread keeps the network in which it started
        _leave_host_network()
        exits = {
            (API_SERVICE_ADDRESS, 443): plan.ports["apiserver"],
            ("127.0.0.1", plan.ports["apiserver"]): plan.ports["apiserver"],  # for the kubelet
            (NODE_ADDRESS, plan.ports["slurmrestd"]): plan.ports["slurmrestd"],
        }
        async with AsyncExitStack() as servers:
            await servers.enter_async_context(await asyncio.start_unix_server(_let_in, plan.tunnel_socket))
            for inside, port in exits.items():
                await servers.enter_async_context(await asyncio.start_server(partial(_let_out, outside, port), *inside))
            yield


def _leave_host_network() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise LabError(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    output_of("ip", "link", "set", "lo", "up")
    for address in (NODE_ADDRESS, API_SERVICE_ADDRESS):
        output_of("ip", "address", "add", address, "dev", "lo")


async def _let_in(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    """Serves one HTTP CONNECT of the API server's."""
    with closing(to_client), suppress(asyncio.IncompleteReadError, ConnectionError):
        host, _, port = (await from_client.readuntil(b"\r\n\r\n")).split()[1].decode().rpartition(":")
        try:
            from_server, to_server = await asyncio.open_connection(host, int(port))
        except OSError:
            to_client.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
            return
        to_client.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(from_client, to_server), pipe(from_server, to_client))


async def _let_out(
    outside: ThreadPoolExecutor, port: int, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
) -> None:
    with closing(to_client), suppress(OSError):
        link = await asyncio.wrap_future(outside.submit(socket.create_connection, ("127.0.0.1", port)))
        from_server, to_server = await asyncio.open_connection(sock=link)
        await asyncio.gather(pipe(from_client, to_server), pipe(from_server, to_client))

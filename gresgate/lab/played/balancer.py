"""Plays the webhook's Service: each connection goes to some replica that listens."""

import asyncio
import random
from contextlib import closing, suppress


class Balancer:
    def __init__(self, port: int, replicas: list[int]) -> None:
        self._port = port
        self._replicas = replicas

    async def run(self) -> None:
        async with await asyncio.start_server(self._connect, "127.0.0.1", self._port) as server:
            await server.serve_forever()

    async def _connect(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client):
            for port in random.sample(self._replicas, len(self._replicas)):
                with suppress(ConnectionRefusedError):
                    from_replica, to_replica = await asyncio.open_connection("127.0.0.1", port)
                    await asyncio.gather(pipe(from_client, to_replica), pipe(from_replica, to_client))
                    return


async def pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError, RuntimeError):
        while chunk := await source.read(2**16):
            sink.write(chunk)
            await sink.drain()

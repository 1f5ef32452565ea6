"""Serves /metrics and /healthz, on the agent's own event loop, so that a loop that hangs fails the probe too."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import hdrs, web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from gresgate.agent.loop import Agent
from gresgate.agent.metrics import SliceOwners
from gresgate.core.errors import Invalid


@asynccontextmanager
async def listening(agent: Agent, host: str, port: int) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(SliceOwners(agent.record))

    async def metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        return web.Response(body=encode(registry), headers={hdrs.CONTENT_TYPE: content_type})

    async def health(_: web.Request) -> web.Response:
        return web.Response(status=503, text=agent.hung) if agent.hung else web.Response(text="ok")

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise Invalid(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()

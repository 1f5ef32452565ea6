"""The part of GKE's REST API that concerns node pools. Its public methods are the lab's controls."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from google.cloud.container_v1 import CreateNodePoolRequest

from gresgate.kube.client import Json
from gresgate.lab.cloud.state import CLUSTER, Fleet, GkeError, GkeState


class GkeServer:
    def __init__(self, port: int, fleet: Fleet) -> None:
        self._port = port
        self._state = GkeState(fleet)
        self._outage = ""

    async def run(self) -> None:
        pools, operations = f"/v1/{CLUSTER}/nodePools", f"/v1/{CLUSTER.partition('/clusters/')[0]}/operations"
        application = web.Application(middlewares=[self._as_gke])
        application.router.add_get(pools, self._list)
        application.router.add_post(pools, self._create)
        application.router.add_get(pools + "/{name}", self._get)
        application.router.add_delete(pools + "/{name}", self._delete)
        application.router.add_get(operations + "/{name}", self._operation)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", self._port).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()

    async def pools(self) -> list[Json]:
        return list(self._state.pools.values())

    async def creations(self) -> list[str]:
        return self._state.creations

    async def behave(self, outage: str = "", **how: Any) -> None:
        """Sets how the cloud behaves. An outage is one of: unavailable, dropped, garbage."""
        self._outage = outage
        self._state.behave(**how)

    async def put(self, pool: Json) -> None:
        """Stores a pool as it is given, with no operation and no nodes."""
        self._state.pools[pool["name"]] = pool

    async def delete(self, name: str) -> None:
        self._state.delete(name)

    @web.middleware
    async def _as_gke(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            if self._outage == "dropped" and request.transport:
                request.transport.abort()
            if self._outage == "garbage":
                return web.Response(text="<html>Sign in</html>")
            if self._outage:
                raise GkeError(503, "The service is currently unavailable.")
            return await handler(request)
        except ConnectionError:
            return web.Response(status=400)  # the client died in the middle of its request
        except GkeError as error:
            details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": error.reason}]
            body = {"code": error.code, "message": str(error), "details": details if error.reason else []}
            return web.json_response({"error": body}, status=error.code)

    async def _list(self, _: web.Request) -> web.Response:
        return web.json_response({"nodePools": await self.pools()})

    async def _get(self, request: web.Request) -> web.Response:
        return web.json_response(self._state.pool(request.match_info["name"]))

    async def _create(self, request: web.Request) -> web.Response:
        asked = CreateNodePoolRequest.from_json(await request.text())
        spelt = CreateNodePoolRequest.to_json(
            asked, use_integers_for_enums=False, always_print_fields_with_no_presence=False
        )
        return web.json_response(self._state.create(json.loads(spelt)["nodePool"]))

    async def _delete(self, request: web.Request) -> web.Response:
        return web.json_response(self._state.delete(request.match_info["name"]))

    async def _operation(self, request: web.Request) -> web.Response:
        if (operation := self._state.operations.get(request.match_info["name"])) is None:
            raise GkeError(404, "Not found: operation.")
        return web.json_response(operation)

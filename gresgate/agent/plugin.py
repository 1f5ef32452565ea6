"""Serves the kubelet: registration and the DRA calls, on one socket in its registry folder."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from gresgate.agent import protocol
from gresgate.agent.holdings import Claim
from gresgate.agent.loop import Agent, NotPrepared
from gresgate.core import names
from gresgate.core.errors import Invalid

log = logging.getLogger(__name__)


def socket_in(kubelet_dir: Path) -> Path:
    return kubelet_dir / "plugins_registry" / f"{names.DRIVER}.sock"


@asynccontextmanager
async def serving(agent: Agent, kubelet_dir: Path) -> AsyncIterator[None]:
    socket = socket_in(kubelet_dir)
    plugin = _Plugin(agent, socket)
    registration = {
        "GetInfo": _method(plugin.describe, protocol.Empty, protocol.PluginInfo),
        "NotifyRegistrationStatus": _method(plugin.registered, protocol.RegistrationStatus, protocol.Empty),
    }
    dra = {
        "NodePrepareResources": _method(plugin.prepare, protocol.Claims, protocol.PreparedClaims),
        "NodeUnprepareResources": _method(plugin.unprepare, protocol.Claims, protocol.UnpreparedClaims),
    }
    services = ((protocol.REGISTRATION, registration), (protocol.DRA_PLUGIN, dra))
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(*service) for service in services])
    try:
        socket.parent.mkdir(parents=True, exist_ok=True)
        socket.unlink(missing_ok=True)  # the kubelet registers a plugin when it sees its socket made
        server.add_insecure_port(f"unix:{socket}")
    except (OSError, RuntimeError) as error:
        raise Invalid(f"cannot listen on {socket}: {error}") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=None)


def _method(answer: Callable[[Any], Awaitable[Any]], request: Any, reply: Any) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(message: Any, _context: object) -> Any:
        return await answer(message)

    return grpc.unary_unary_rpc_method_handler(handle, request.deserialize, reply.serialize)


class _Plugin:
    def __init__(self, agent: Agent, socket: Path) -> None:
        self._agent = agent
        self._socket = socket

    async def describe(self, _: protocol.Empty) -> protocol.PluginInfo:
        versions = ["v1.DRAPlugin"]
        return protocol.PluginInfo(
            type="DRAPlugin", name=names.DRIVER, endpoint=str(self._socket), supported_versions=versions
        )

    async def registered(self, status: protocol.RegistrationStatus) -> protocol.Empty:
        if status.plugin_registered:
            log.info("registered with the kubelet")
        else:
            log.error("the kubelet refuses the plugin: %s", status.error)
        return protocol.Empty()

    async def prepare(self, request: protocol.Claims) -> protocol.PreparedClaims:
        answers = await asyncio.gather(*map(self._prepare_one, request.claims))
        return protocol.PreparedClaims(claims={c.uid: a for c, a in zip(request.claims, answers, strict=True)})

    async def unprepare(self, request: protocol.Claims) -> protocol.UnpreparedClaims:
        for claim in request.claims:
            await self._agent.unprepare(Claim(claim.namespace, claim.name))
        return protocol.UnpreparedClaims(claims={claim.uid: protocol.UnpreparedClaim() for claim in request.claims})

    async def _prepare_one(self, claim: protocol.Claim) -> protocol.PreparedClaim:
        try:
            prepared = await self._agent.prepare(Claim(claim.namespace, claim.name))
        except NotPrepared as why:
            return protocol.PreparedClaim(error=str(why))
        devices = [
            protocol.Device(
                request_names=[container],
                pool_name=names.DEVICE_POOL,
                device_name=f"{claim.name}-{position}",
                cdi_device_ids=[device],
            )
            for position, (container, device) in enumerate(prepared.items())
        ]
        return protocol.PreparedClaim(devices=devices)

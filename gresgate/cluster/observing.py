"""Observe-only mode: the same loops, with clients that refuse every write and say what it would have been."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar, cast

import msgspec

from gresgate.core.errors import Withheld
from gresgate.kube.client import Kube
from gresgate.providers.api import Provider
from gresgate.slurm.api import Slurm

_Client = TypeVar("_Client", Slurm, Provider)
_READS = ("states", "job", "nodes", "node", "pools", "pool", "operation", "survey")


class ObservingKube(Kube):
    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        if method != "GET":
            raise Withheld(f"{method} {path} {msgspec.json.encode(body).decode():.500}")
        return await super().send(method, path, body, query, content_type)


class _ReadsOnly:
    def __init__(self, client: object) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        async def refuse(*arguments: object) -> NoReturn:
            raise Withheld(f"{name} {', '.join(map(str, arguments)):.500}")

        return getattr(self._client, name) if name in _READS else refuse


def observing(client: _Client) -> _Client:
    """Wraps a client so that it refuses any call that is not known to be a read."""
    return cast(_Client, _ReadsOnly(client))

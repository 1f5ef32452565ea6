"""One HTTP call to slurmrestd.

It writes stray bytes after some replies: a second response after an error, or a header after the body. aiohttp fails
the whole reply for them, so this client uses httpx, which stops reading where the reply ends.
"""

import asyncio
import ssl
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, TypeVar

import httpx
import msgspec

from gresgate import metrics
from gresgate.config import SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.slurm import wire
from gresgate.slurm.api import Refused, SlurmError, is_refusal
from gresgate.slurm.tokens import Tokens

_T = TypeVar("_T")

# The newest version that we have tested comes first. A Slurm too new for any of those is tried with its oldest.
VERSIONS = (*range(45, 39, -1), *range(46, 52))
MAX_REPLY_BYTES = 64 * 2**20  # 800,000 job states, or 30,000 nodes
_PLAIN_JSON = {"Accept": "application/json", "Accept-Encoding": "identity"}


class NotServed(SlurmError):
    """slurmrestd has no such path."""


class TokenRejected(SlurmError):
    """slurmrestd or slurmctld does not accept the token."""


class Refusal(Refused):
    """A refusal, with Slurm's number for it."""

    def __init__(self, problem: wire.Problem) -> None:
        super().__init__(str(problem))
        self.number = problem.error_number


class Transport:
    def __init__(self, settings: SlurmSettings, versions: Collection[int] = VERSIONS) -> None:
        self._settings = settings
        self._versions = versions
        self.version: int | None = None
        self.tokens = Tokens(settings)
        try:
            self._tls = ssl.create_default_context(cafile=settings.ca_file)
        except OSError as error:
            raise Invalid(f"slurm.caFile {settings.ca_file}: {error}") from None

    async def call(
        self,
        name: str,
        method: str,
        path: str,
        kind: type[_T],
        body: object = None,
        user: str | None = None,
        api: Literal["slurm", "slurmdb"] = "slurm",
    ) -> _T:
        """Calls /API/VERSION/PATH as `user`, or else as the token's own user. `name` labels the call in the metrics."""
        version = await self.negotiate()
        metrics.SLURM_CALLS.labels(name).inc()
        try:
            reply = await self._send(method, f"{api}/v0.0.{version}/{path}", body, user)
            return msgspec.json.decode(reply, type=kind)
        except NotServed:
            self.version = None  # slurmrestd was upgraded
            raise
        except msgspec.DecodeError as error:
            raise SlurmError(f"unreadable reply from slurmrestd: {error}") from None

    async def negotiate(self) -> int:
        """Returns the API version in use, such as 42 for v0.0.42."""
        if self.version is not None:
            return self.version
        for version in self._versions:
            with suppress(NotServed):
                await self._send("GET", f"slurm/v0.0.{version}/ping/", None, None)
                self.version = version
                return version
        raise SlurmError(f"{self._settings.url} serves no Slurm API of v0.0.40 or later")

    async def _send(self, method: str, path: str, body: object, user: str | None) -> str:
        """Sends one request. Acting as the tenant's user leaves Slurm's own permissions and limits in force."""
        headers = {"X-SLURM-USER-TOKEN": self.tokens.current(), **_PLAIN_JSON}
        if user:
            headers["X-SLURM-USER-NAME"] = user
        try:
            async with asyncio.timeout(self._settings.timeout_seconds):
                status, content = await self._exchange(method, f"{self._settings.url}/{path}", body, headers)
        except TimeoutError:
            raise SlurmError(f"slurmrestd did not answer within {self._settings.timeout_seconds:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise SlurmError(f"cannot reach slurmrestd: {str(error) or 'the connection broke'}") from None
        except Exception as error:  # httpx lets others through, such as an AttributeError for a reset while connecting
            raise SlurmError(f"the call to slurmrestd broke off: {error!r}") from error
        if len(content) > MAX_REPLY_BYTES:
            raise SlurmError(f"slurmrestd's reply is larger than {MAX_REPLY_BYTES} bytes")
        text = content.decode(errors="replace")  # Slurm passes on whatever bytes people put in comments and reasons
        _check(status, text)
        return text

    async def _exchange(self, method: str, url: str, body: object, headers: dict[str, str]) -> tuple[int, bytearray]:
        """Returns the reply's status and content, and stops reading once that is too large.

        Each call has a client of its own. On a reused connection, a submit that found it stale could not be told from
        one whose reply was lost. A shared client can also keep the connection of a cancelled call open for good.
        """
        async with (
            httpx.AsyncClient(verify=self._tls, timeout=None, trust_env=False) as http,
            http.stream(method, url, json=body, headers=headers) as response,
        ):
            content = bytearray()
            async for chunk in response.aiter_raw():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    break
        return response.status_code, content


def _check(status: int, content: str) -> None:
    if status in (401, 511):
        raise TokenRejected("Slurm rejects the token: it has expired, or may not act for this user")
    try:
        problems = list(msgspec.json.decode(content, type=wire.Reply).problems())
    except (msgspec.DecodeError, RecursionError):
        problems = None
    for problem in problems or ():
        if is_refusal(problem.error_number):
            raise Refusal(problem)
    if problems:
        raise SlurmError(f"Slurm reports: {problems[0]}")
    if status != 200 or problems is None:
        raise (NotServed if status == 404 else SlurmError)(f"slurmrestd answered HTTP {status} without a result")

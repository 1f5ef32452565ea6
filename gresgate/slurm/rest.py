"""Slurm through slurmrestd.

It writes stray bytes after some replies: a second response after an error, or a header after the body. aiohttp fails
the whole reply for them, so this client uses httpx, which stops reading where the reply ends.
"""

import asyncio
import ssl
from collections.abc import Collection
from contextlib import suppress
from typing import Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from gresgate import metrics
from gresgate.config import SlurmSettings
from gresgate.core.errors import Invalid
from gresgate.core.external_nodes import ExternalNode
from gresgate.core.job_spec import JobSpec
from gresgate.core.jobs import Gone, Job, Phase
from gresgate.core.slurm_nodes import SlurmNode
from gresgate.slurm import wire
from gresgate.slurm.api import ALREADY_DONE, NO_SUCH_JOB, Refused, SlurmError, is_refusal
from gresgate.slurm.tokens import current_token

_T = TypeVar("_T")

# The newest version that we have tested comes first. A Slurm too new for any of those is tried with its oldest.
_VERSIONS = (*range(45, 39, -1), *range(46, 52))
_FIRST_WITH_EXTERNAL_JOBS, _FIRST_WITH_NEW_NODES = 43, 44
MAX_REPLY_BYTES = 64 * 2**20  # 800,000 job states, or 30,000 nodes
_PLAIN_JSON = {"Accept": "application/json", "Accept-Encoding": "identity"}


class _NotServed(SlurmError):
    pass


class _Refusal(Refused):
    def __init__(self, problem: wire.Problem) -> None:
        super().__init__(str(problem))
        self.number = problem.error_number


class RestSlurm:
    def __init__(self, settings: SlurmSettings, versions: Collection[int] = _VERSIONS) -> None:
        self._settings = settings
        self._versions = versions
        self.version: int | None = None
        try:
            self._tls = ssl.create_default_context(cafile=settings.ca_file)
        except OSError as error:
            raise Invalid(f"slurm.caFile {settings.ca_file}: {error}") from None

    async def __aenter__(self) -> Self:
        # A submit on a connection that had gone stale could not be told from one whose reply was lost.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.AsyncClient(verify=self._tls, limits=limits, timeout=None, trust_env=False)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def states(self) -> dict[int, tuple[str, ...]]:
        return (await self._call("states", "GET", "jobs/state/", wire.States)).by_id()

    async def job(self, job_id: int, user: str | None = None) -> Job | Gone:
        try:
            reply = await self._call("job", "GET", f"job/{job_id}", wire.Jobs, user=user)
        except _Refusal as refusal:
            if refusal.number == NO_SUCH_JOB:
                return Gone()
            raise
        for info in reply.jobs:
            if info.job_id == job_id:
                return info.to_job()
        raise SlurmError(f"Slurm's reply for job {job_id} does not hold that job")

    async def submit(self, spec: JobSpec) -> int:
        if spec.external:
            await self._require(_FIRST_WITH_EXTERNAL_JOBS, "A job on external nodes")
        return (
            await self._call("submit", "POST", "job/submit", wire.Submitted, wire.submission(spec), spec.user)
        ).job_id

    async def exclude(self, job: Job, nodes: Collection[str]) -> None:
        await self._call(
            "exclude", "POST", f"job/{job.id}", wire.Reply, {"excluded_nodes": sorted(nodes) or ""}, job.user
        )

    async def cancel(self, job: Job) -> None:
        if job.phase is Phase.RUNNING:
            with suppress(Refused):  # an external job has no script to tell
                await self._call(
                    "signal", "DELETE", f"job/{job.id}?signal=SIGUSR1&flags=BATCH_JOB", wire.Reply, user=job.user
                )
        try:
            await self._call("cancel", "DELETE", f"job/{job.id}", wire.Reply, user=job.user)
        except _Refusal as refusal:
            if refusal.number not in (NO_SUCH_JOB, ALREADY_DONE):
                raise

    async def nodes(self) -> dict[str, SlurmNode]:
        return {info.name: info.to_node() for info in (await self._call("nodes", "GET", "nodes/", wire.Nodes)).nodes}

    async def node(self, name: str) -> SlurmNode:
        for info in (await self._call("node", "GET", _node_path(name), wire.Nodes)).nodes:
            return info.to_node()
        raise SlurmError(f"Slurm's reply for node {name} does not hold that node")

    async def partitions(self) -> list[str]:
        return [p.name for p in (await self._call("partitions", "GET", "partitions/", wire.Partitions)).partitions]

    async def drain(self, name: str, reason: str) -> None:
        await self._call("drain", "POST", _node_path(name), wire.Reply, {"state": ["DRAIN"], "reason": reason})

    async def undrain(self, name: str) -> None:
        await self._call("undrain", "POST", _node_path(name), wire.Reply, {"state": ["UNDRAIN"]})

    async def register(self, node: ExternalNode) -> None:
        await self._require(_FIRST_WITH_NEW_NODES, "Registering a node")
        await self._call("register", "POST", "new/node/", wire.Reply, {"node_conf": wire.node_line(node)})

    async def unregister(self, name: str) -> None:
        await self._call("unregister", "DELETE", _node_path(name), wire.Reply)

    async def _require(self, version: int, feature: str) -> None:
        if (served := await self._negotiate()) < version:
            raise Refused(f"{feature} needs slurmrestd's API v0.0.{version}, and it serves v0.0.{served}")

    async def _negotiate(self) -> int:
        if self.version is not None:
            return self.version
        for version in self._versions:
            with suppress(_NotServed):
                await self._send("GET", f"v0.0.{version}/ping/", None, None)
                self.version = version
                return version
        raise SlurmError(f"{self._settings.url} serves no Slurm API of v0.0.40 or later")

    async def _call(
        self, call: str, method: str, path: str, kind: type[_T], body: object = None, user: str | None = None
    ) -> _T:
        version = await self._negotiate()
        metrics.SLURM_CALLS.labels(call).inc()
        try:
            return msgspec.json.decode(await self._send(method, f"v0.0.{version}/{path}", body, user), type=kind)
        except _NotServed:
            self.version = None  # slurmrestd was upgraded
            raise
        except msgspec.DecodeError as error:
            raise SlurmError(f"unreadable reply from slurmrestd: {error}") from None

    async def _send(self, method: str, path: str, body: object, user: str | None) -> bytearray:
        """Acting as the tenant's user leaves Slurm's own permissions and limits in force."""
        headers = {"X-SLURM-USER-TOKEN": current_token(self._settings), **_PLAIN_JSON}
        if user:
            headers["X-SLURM-USER-NAME"] = user
        url = f"{self._settings.url}/slurm/{path}"
        try:
            async with (
                asyncio.timeout(self._settings.timeout_seconds),
                self._http.stream(method, url, json=body, headers=headers) as response,
            ):
                content = bytearray()
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise SlurmError(f"slurmrestd's reply is larger than {MAX_REPLY_BYTES} bytes")
        except TimeoutError:
            raise SlurmError(f"slurmrestd did not answer within {self._settings.timeout_seconds:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise SlurmError(f"cannot reach slurmrestd: {str(error) or 'the connection broke'}") from None
        _check(response.status_code, content)
        return content


def _check(status: int, content: bytearray) -> None:
    if status in (401, 511):
        raise SlurmError("Slurm rejects the token: it has expired, or may not act for this user")
    try:
        problems = list(msgspec.json.decode(content, type=wire.Reply).problems())
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        problems = None
    for problem in problems or ():
        if is_refusal(problem.error_number):
            raise _Refusal(problem)
    if problems:
        raise SlurmError(f"Slurm reports: {problems[0]}")
    if status != 200 or problems is None:
        raise (_NotServed if status == 404 else SlurmError)(f"slurmrestd answered HTTP {status} without a result")


def _node_path(name: str) -> str:
    return f"node/{quote(name, safe='')}"

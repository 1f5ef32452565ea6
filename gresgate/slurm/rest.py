"""Slurm through slurmrestd."""

from collections.abc import Collection
from contextlib import suppress
from typing import Self
from urllib.parse import quote

from gresgate.config import SlurmSettings
from gresgate.core.slurm.external_nodes import ExternalNode
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import Gone, Job, Phase
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.slurm import placeholder, wire
from gresgate.slurm.api import ALREADY_DONE, NO_REASON, NO_SUCH_JOB, Refused, SlurmError, explain_refusal
from gresgate.slurm.survey import RestSurvey
from gresgate.slurm.transport import VERSIONS, NotServed, Refusal, Transport

_FIRST_WITH_EXTERNAL_JOBS, _FIRST_WITH_NEW_NODES = 43, 44


class RestSlurm:
    def __init__(self, settings: SlurmSettings, versions: Collection[int] = VERSIONS) -> None:
        self.transport = Transport(settings, versions)
        self.survey = RestSurvey(self.transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Has nothing to close, for no connection outlives its call."""

    @property
    def version(self) -> int | None:
        return self.transport.version

    async def states(self) -> dict[int, tuple[str, ...]]:
        try:
            return (await self.transport.call("states", "GET", "jobs/state/", wire.States)).by_id()
        except NotServed:
            raise SlurmError("slurmrestd does not serve jobs/state, which came with Slurm 23.11.5") from None

    async def job(self, job_id: int, user: str | None = None) -> Job | Gone:
        """Reads the job as the token's user, whom Slurm's rate limit spares, and as `user` only if it is not found."""
        info = await self._describe(job_id, None) or (await self._describe(job_id, user) if user else None)
        return info.to_job() if info else Gone()

    async def submit(self, spec: JobSpec) -> int:
        if spec.external:
            await self._require(_FIRST_WITH_EXTERNAL_JOBS, "A job on external nodes")
        body = wire.submission(spec)
        try:
            job_id = (await self.transport.call("submit", "POST", "job/submit", wire.Submitted, body, spec.user)).job_id
        except Refusal as refusal:
            raise Refused(explain_refusal(refusal.number, str(refusal), spec)) from None
        if spec.settings.priority:
            await self._set_priority(job_id, spec.settings.priority)
        return job_id

    async def exclude(self, job: Job, nodes: Collection[str]) -> None:
        body = {"excluded_nodes": sorted(nodes) or ""}
        await self.transport.call("exclude", "POST", f"job/{job.id}", wire.Reply, body, job.user)

    async def set_time_limit(self, job: Job, minutes: int) -> None:
        body = wire.time_limit_update(minutes)
        await self.transport.call("time_limit", "POST", f"job/{job.id}", wire.Reply, body, job.user)

    async def finish(self, job: Job, exit_code: int) -> None:
        if not job.tag_is_command or job.phase is not Phase.RUNNING:  # the scripts of older jobs die of these signals
            raise Refused(f"Slurm job {job.id} runs no script that takes an exit code")
        for signal in placeholder.exit_signals(exit_code):
            await self._signal(job, signal)

    async def cancel(self, job: Job) -> None:
        if "RUNNING" in job.states:
            with suppress(Refused):  # an external job has no script to tell
                await self._signal(job, placeholder.GONE_SIGNAL)
        try:
            await self.transport.call("cancel", "DELETE", f"job/{job.id}", wire.Reply, user=job.user)
        except Refusal as refusal:
            if refusal.number not in (NO_SUCH_JOB, ALREADY_DONE):
                raise

    async def nodes(self) -> dict[str, SlurmNode]:
        return {
            info.name: info.to_node()
            for info in (await self.transport.call("nodes", "GET", "nodes/", wire.Nodes)).nodes
        }

    async def node(self, name: str) -> SlurmNode:
        for info in (await self.transport.call("node", "GET", _node_path(name), wire.Nodes)).nodes:
            return info.to_node()
        raise SlurmError(f"Slurm's reply for node {name} does not hold that node")

    async def drain(self, name: str, reason: str) -> None:
        await self.transport.call("drain", "POST", _node_path(name), wire.Reply, {"state": ["DRAIN"], "reason": reason})

    async def undrain(self, name: str) -> None:
        await self.transport.call(
            "undrain", "POST", _node_path(name), wire.Reply, {"state": ["UNDRAIN"], "reason": NO_REASON}
        )

    async def register(self, node: ExternalNode) -> None:
        await self._require(_FIRST_WITH_NEW_NODES, "Registering a node")
        await self.transport.call("register", "POST", "new/node/", wire.Reply, {"node_conf": wire.node_line(node)})

    async def unregister(self, name: str) -> None:
        await self.transport.call("unregister", "DELETE", _node_path(name), wire.Reply)

    async def _describe(self, job_id: int, user: str | None) -> wire.JobInfo | None:
        try:
            reply = await self.transport.call("job", "GET", f"job/{job_id}", wire.Jobs, user=user)
        except Refusal as refusal:
            if refusal.number == NO_SUCH_JOB:
                return None
            raise
        for info in reply.jobs:
            if info.job_id == job_id:
                return info
        raise SlurmError(f"Slurm's reply for job {job_id} does not hold that job")

    async def _set_priority(self, job_id: int, priority: int) -> None:
        """Sets the priority as the token's user, for Slurm silently drops one that an ordinary user submits."""
        info = await self._describe(job_id, None)
        if info and info.priority.number:  # a job that the site's plugin holds has none, and one would release it
            try:
                await self.transport.call(
                    "priority", "POST", f"job/{job_id}", wire.Reply, wire.priority_update(priority)
                )
            except Refusal as refusal:
                raise Refused(f"{refusal}; to set a priority, gresgate's token must be SlurmUser's") from None

    async def _signal(self, job: Job, signal: int | str) -> None:
        """Signals the script as the token's user, for the rate limit would count several calls for each pod's end."""
        await self.transport.call("signal", "DELETE", f"job/{job.id}?signal={signal}&flags=BATCH_JOB", wire.Reply)

    async def _require(self, version: int, feature: str) -> None:
        if (served := await self.transport.negotiate()) < version:
            raise Refused(f"{feature} needs slurmrestd's API v0.0.{version}, and it serves v0.0.{served}")


def _node_path(name: str) -> str:
    return f"node/{quote(name, safe='')}"

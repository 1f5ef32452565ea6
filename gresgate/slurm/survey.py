"""Reads of everybody's jobs through slurmrestd, for `status`, `usage`, `explain` and the cordons of GPUs."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from msgspec import Struct, field

from gresgate.core.slurm.gpu_jobs import AccountedJob, GpuJob
from gresgate.core.slurm.jobs import Phase, Tag, phase_of
from gresgate.slurm import wire
from gresgate.slurm.api import NO_SUCH_JOB, NoAccounting
from gresgate.slurm.gpu_indices import gpus_by_node
from gresgate.slurm.hosts import as_listed
from gresgate.slurm.inspection import read_partitions
from gresgate.slurm.transport import NotServed, Refusal, Transport

_GPUS_ASKED = re.compile(r"gres/gpu=(\d+)")


class RestSurvey:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def listed(self) -> dict[int, tuple[str, ...]]:
        """Returns the states under each id, also of an array's tasks and a heterogeneous job's parts."""
        states: defaultdict[int, list[str]] = defaultdict(list)
        for job in (await self._transport.call("survey", "GET", "jobs/state/", wire.States)).jobs:
            states[int(re.split("[_+]", str(job.job_id))[0])].append("+".join(job.state))
        return {job_id: tuple(each) for job_id, each in states.items()}

    async def gpu_jobs(self, job_id: int, user: str | None = None) -> list[GpuJob]:
        try:
            reply = await self._transport.call("survey", "GET", f"job/{job_id}", _Jobs, user=user)
        except Refusal as refusal:
            if refusal.number != NO_SUCH_JOB:
                raise
            return []
        jobs = (info.to_gpu_job() for info in reply.jobs if phase_of(info.job_state) is not Phase.ENDED)
        return [job for job in jobs if job.gpus or (job.is_pending and job.asks)]

    async def gpus_in_use(self, node: str) -> tuple[int, ...]:
        reply = await self._transport.call("node", "GET", f"node/{quote(node, safe='')}", _Nodes)
        in_use = (item for info in reply.nodes for item in re.findall(r"gpu[^,(]*\(IDX:[\d,-]+\)", info.gres_used))
        return gpus_by_node([node], [",".join(in_use)]).get(node, ())

    async def partitions(self) -> list[str]:
        return list(await read_partitions(self._transport))

    async def accounted(self, start: int, end: int) -> list[AccountedJob]:
        query = urlencode({"start_time": start, "end_time": end, "skip_steps": "true", "show_duplicates": "true"})
        try:
            reply = await self._transport.call("accounting", "GET", f"jobs/?{query}", _Accounting, api="slurmdb")
        except NotServed as error:
            raise NoAccounting(str(error)) from None
        return [info.to_job() for info in reply.jobs]

    async def cancelled_by(self, job_id: int) -> str:
        reply = await self._transport.call("accounting", "GET", f"job/{job_id}", _Accounting, api="slurmdb")
        return reply.jobs[-1].kill_request_user if reply.jobs else ""


class _JobInfo(wire.JobInfo):
    name: str = ""
    tres_req_str: str = ""
    array_job_id: wire.Number = field(default_factory=wire.Number)
    array_task_id: wire.Number = field(default_factory=wire.Number)
    array_task_string: str = ""
    tres_per_node: str = ""
    tres_per_job: str = ""
    tres_per_task: str = ""

    def to_gpu_job(self) -> GpuJob:
        task = f"[{self.array_task_string}]" if self.array_task_string else self.array_task_id.number
        label = f"{self.array_job_id.number}_{task}" if self.array_job_id.number else str(self.job_id)
        times = self.submit_time.number, self.start_time.number
        is_pending, tag = "PENDING" in self.job_state, Tag.read(self.command) or Tag.read(self.comment)
        why = self.state_description or self.state_reason
        return GpuJob(
            self.job_id, label, self.user_name, self.name, is_pending, self.gpus(), self._asks(), *times, why, tag
        )

    def _asks(self) -> int:
        """Counts the GPUs that it asks for. Only with accounting for them does Slurm add them up."""
        if total := _GPUS_ASKED.search(self.tres_req_str):
            return int(total[1])
        asked = re.search(
            r"gpu\b[^,]*?(?:[:=](\d+))?(?:,|$)", self.tres_per_job or self.tres_per_node or self.tres_per_task
        )
        return int(asked[1] or 1) if asked else 0


class _Jobs(Struct):
    jobs: list[_JobInfo]


class _NodeInfo(Struct):
    gres_used: str = ""


class _Nodes(Struct):
    nodes: list[_NodeInfo]


class _Times(Struct):
    eligible: int = 0
    start: int = 0
    end: int = 0
    suspended: int = 0


class _AccountedInfo(Struct):
    name: str = ""
    user: str = ""
    account: str = ""
    nodes: str = ""
    kill_request_user: str = ""
    time: _Times = field(default_factory=_Times)
    tres: dict[str, list[Mapping[str, Any]]] = {}

    def to_job(self) -> AccountedJob:
        has_started, time = bool(self.tres.get("allocated")), self.time
        tres = self.tres.get("allocated") or self.tres.get("requested") or ()
        gres = {each["name"]: each["count"] for each in tres if each["type"] == "gres"}
        nodes, start = (tuple(as_listed(self.nodes)), time.start) if has_started else ((), 0)
        return AccountedJob(
            self.name, self.user, self.account, nodes, gres, time.eligible, start, time.end, time.suspended
        )


class _Accounting(Struct):
    jobs: list[_AccountedInfo]

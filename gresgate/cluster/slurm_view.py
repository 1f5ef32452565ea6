"""Everybody's GPU jobs, read only while somebody is looking, so that they cost slurmctld nothing otherwise."""

import asyncio
from typing import NamedTuple

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.report.slurm_state import SlurmState
from gresgate.core.slurm.gpu_jobs import GpuJob
from gresgate.core.slurm.jobs import Phase, phase_of
from gresgate.core.slurm.nodes import NodeMap
from gresgate.slurm.api import Slurm, SlurmError, Survey

_FRESH_SECONDS = 0.5
_PATIENCE_SECONDS = 1  # after which whoever asked gets what has been read so far
_PENDING_SECONDS = 30  # Slurm's estimate of a start changes without a change of state
_READS, _READS_AT_ONCE = 1000, 4
_ANYBODY = "nobody"  # PrivateData hides from this user all that it hides from any ordinary one


class _Entry(NamedTuple):
    listed_as: tuple[str, ...]
    read_at: float
    jobs: list[GpuJob]


class SlurmView:
    def __init__(self, slurm: Slurm, survey: Survey, snapshot: Snapshot) -> None:
        self._slurm = slurm
        self._survey = survey
        self._snapshot = snapshot
        self._entries: dict[int, _Entry] = {}
        self._unread: set[int] = set()
        self._are_public = False
        self._nodes: NodeMap | None = None
        self._trouble = "Slurm has not answered yet"
        self._refreshing: asyncio.Task[None] | None = None
        self._listed_at = 0.0

    async def current(self) -> SlurmState:
        is_stale = self._snapshot.now() > self._listed_at + _FRESH_SECONDS
        if self._refreshing is None or (self._refreshing.done() and is_stale):
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.wait([self._refreshing], timeout=_PATIENCE_SECONDS)
        if self._trouble or self._nodes is None:
            return SlurmState(trouble=self._trouble)
        jobs = (job for entry in self._entries.values() for job in entry.jobs)
        return SlurmState.of(self._nodes, jobs, self._are_public, len(self._unread))

    async def _refresh(self) -> None:
        try:
            await self._read_changes()
        except SlurmError as error:
            self._trouble = str(error)

    async def _read_changes(self) -> None:
        self._listed_at = now = self._snapshot.now()
        listed, nodes = await asyncio.gather(self._survey.listed(), self._slurm.nodes())
        wanted = {job_id: states for job_id, states in listed.items() if self._may_hold_gpus(job_id, states)}
        self._entries = {i: entry for i, entry in self._entries.items() if entry.listed_as == wanted.get(i)}
        self._unread = wanted.keys() - self._entries.keys()
        self._nodes, self._trouble = NodeMap(nodes, self._snapshot.nodes), ""
        due = (i for i, entry in self._entries.items() if entry.read_at < now - _PENDING_SECONDS and _is_pending(entry))
        running_first = sorted(self._unread, key=lambda job_id: "PENDING" in wanted[job_id])
        waiting = iter([*running_first, *due][:_READS])

        async def read_some() -> None:
            for job_id in waiting:
                # An array's id gives all its tasks, of which some are listed by their own.
                jobs = [job for job in await self._survey.gpu_jobs(job_id) if job.id == job_id or job.id not in listed]
                self._entries[job_id] = _Entry(wanted[job_id], now, jobs)
                self._unread.discard(job_id)

        await self._see_whether_public()
        await asyncio.gather(*(read_some() for _ in range(_READS_AT_ONCE)))
        if not self._are_public:
            await self._see_whether_public()

    async def _see_whether_public(self) -> None:
        """Reads another's job as an ordinary user, for slurmrestd does not tell the setting PrivateData."""
        others = (job_id for job_id, entry in self._entries.items() if any(job.user != _ANYBODY for job in entry.jobs))
        try:
            self._are_public = bool((job_id := next(others, None)) and await self._survey.gpu_jobs(job_id, _ANYBODY))
        except SlurmError:
            self._are_public = False

    def _may_hold_gpus(self, job_id: int, states: tuple[str, ...]) -> bool:
        """Leaves out the jobs that have ended, and those of which a pod and the ledger say all."""
        is_over = all(phase_of(state.split("+")) is Phase.ENDED for state in states)
        pods = self._snapshot.pods_of_job[job_id]
        return not (is_over or (pods and all(pod.claim and pod.demand.slices for pod in pods)))


def _is_pending(entry: _Entry) -> bool:
    return any(job.is_pending for job in entry.jobs)

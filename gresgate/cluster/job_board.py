"""What Slurm last said of our jobs.

Each poll makes one cheap list of all jobs' states, and a bounded number of single reads: first the jobs of pods whose
state has changed, then jobs never seen before, then a few in rotation. The board only triggers. Whoever binds,
deletes or cancels reads the job again.
"""

import asyncio
import heapq
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from gresgate import metrics
from gresgate.cluster.listeners import Listeners
from gresgate.cluster.snapshot import Snapshot
from gresgate.core.jobs import Gone, Job, JobView, Phase, Unknown, phase_of
from gresgate.slurm.api import Slurm, SlurmError, look_up

log = logging.getLogger(__name__)

# Reads a poll. One costs slurmctld about 4 ms.
CHANGED_READS, UNSEEN_READS, ROTATION_READS = 200, 50, 10
_READS_AT_ONCE = 4
_ROTATION_SECONDS = 2  # no job is read again sooner without a cause


@dataclass
class _Entry:
    view: JobView
    listed_as: tuple[str, ...] | None
    read_at: float
    epoch: int


class JobBoard:
    def __init__(self, slurm: Slurm, snapshot: Snapshot, installation: str, poll_seconds: float) -> None:
        self._slurm = slurm
        self._snapshot = snapshot
        self._installation = installation
        self._poll_seconds = poll_seconds
        self._entries: dict[int, _Entry] = {}
        self._foreign: set[int] = set()
        # A new epoch begins whenever Slurm may have lost its state. What was read in an earlier one is read again.
        self._epoch, self._settled_epoch = 1, 0
        self.listed: dict[int, tuple[str, ...]] = {}
        self.trouble = ""
        self.listeners: Listeners[[int]] = Listeners()
        self.submitting: set[str] = set()  # owners whose job may exist before their label does

    @property
    def settled(self) -> bool:
        """Whether every pod's job has been listed and read since the last cause for doubt."""
        return self._settled_epoch == self._epoch

    def view(self, job_id: int) -> JobView | None:
        if self.trouble:
            return Unknown(self.trouble)
        return entry.view if (entry := self._entries.get(job_id)) else None

    def unended(self) -> list[Job] | None:
        """Our jobs, by the last poll. None while a listed job has not been read."""
        if self.trouble or not self.settled or any(self._unseen(set())):
            return None
        jobs = (entry.view for job_id, entry in self._entries.items() if job_id in self.listed)
        ours = (job for job in jobs if isinstance(job, Job) and job.made_by(self._installation))
        return [job for job in ours if phase_of(self.listed[job.id]) is not Phase.ENDED]

    async def read(self, job_id: int, user: str | None = None) -> JobView:
        user = user or next((pod.ticket.user for pod in self._snapshot.pods_of_job[job_id] if pod.ticket), None)
        began, epoch, listed_as = self._snapshot.now(), self._epoch, self.listed.get(job_id)
        view = await look_up(self._slurm, job_id, user)
        if user is None and _is_foreign(view, self._installation):
            self._entries.pop(job_id, None)
            if listed_as is not None and epoch == self._epoch:  # or its id may yet be given to a job of ours
                self._foreign.add(job_id)
        else:
            self._record(job_id, _Entry(view, listed_as, began, epoch))
        return view

    async def run(self) -> None:
        self._polled_at = self._snapshot.now()
        metrics.SLURM_AGE.set_function(lambda: self._snapshot.now() - self._polled_at)
        try:
            while True:
                due = self._snapshot.now() + self._poll_seconds
                try:
                    await self._poll()
                except SlurmError as error:
                    self._report(str(error))
                # A slow Slurm still gets its rest.
                await asyncio.sleep(max(due - self._snapshot.now(), self._poll_seconds / 2))
        finally:
            metrics.SLURM_AGE.set_function(float)

    async def _poll(self) -> None:
        epoch = self._epoch
        self.listed = await self._slurm.states()
        self._polled_at = self._snapshot.now()
        metrics.SLURM_POLLED.set(self._polled_at)
        self._report("")
        in_use = set(self._snapshot.pods_of_job)
        self._foreign &= self.listed.keys()
        for job_id in self._entries.keys() - in_use - self.listed.keys():
            del self._entries[job_id]
        changed = [job_id for job_id in in_use if self._is_outdated(job_id)]
        await self._read_all(changed[:CHANGED_READS])
        if len(changed) <= CHANGED_READS:
            self._settled_epoch = epoch
        await self._read_all(islice(self._unseen(in_use), UNSEEN_READS))
        await self._read_all(rotation := self._longest_unread(in_use))
        for job_id in rotation:
            self.listeners.tell(job_id)  # the nodes that a pending job may use change without its doing so

    def _is_outdated(self, job_id: int) -> bool:
        entry = self._entries.get(job_id)
        return entry is None or entry.epoch != self._epoch or entry.listed_as != self.listed.get(job_id)

    def _unseen(self, in_use: set[int]) -> Iterable[int]:
        for job_id in sorted(self.listed.keys() - self._foreign - in_use, reverse=True):
            unread = self._is_outdated(job_id) or isinstance(self._entries[job_id].view, Unknown)
            if unread and phase_of(self.listed[job_id]) is not Phase.ENDED:
                yield job_id

    def _longest_unread(self, in_use: set[int]) -> list[int]:
        due = self._snapshot.now() - _ROTATION_SECONDS
        ages = ((e.read_at, job_id) for job_id, e in self._entries.items() if job_id in in_use and e.read_at < due)
        return [job_id for _, job_id in heapq.nsmallest(ROTATION_READS, ages)]

    async def _read_all(self, job_ids: Iterable[int]) -> None:
        waiting = iter(list(job_ids))

        async def read_some() -> bool:
            failures = 0
            for job_id in waiting:
                failures = failures + 1 if isinstance(await self.read(job_id), Unknown) else 0
                if failures == _READS_AT_ONCE:
                    return False
            return True

        if not all(await asyncio.gather(*(read_some() for _ in range(_READS_AT_ONCE)))):
            raise SlurmError("Slurm lists its jobs, but fails to describe them")

    def _record(self, job_id: int, entry: _Entry) -> None:
        old = self._entries.get(job_id)
        if old and old.read_at > entry.read_at:
            return
        view, before = entry.view, old.view if old else None
        if old and old.epoch == self._epoch and _has_vanished(before, view):
            self._doubt()
        self._entries[job_id] = entry
        if view != before:
            self.listeners.tell(job_id)

    def _doubt(self) -> None:
        self._epoch += 1
        self._foreign.clear()

    def _report(self, trouble: str) -> None:
        if trouble:
            self._doubt()
            self.listed = {}
        if trouble != self.trouble:
            log.log(logging.WARNING if trouble else logging.INFO, "%s", trouble or "Slurm answers again")
            self.trouble = trouble
            for job_id in {*self._snapshot.pods_of_job, *self._entries}:
                self.listeners.tell(job_id)


def _is_foreign(view: JobView, installation: str) -> bool:
    return isinstance(view, Gone) or (isinstance(view, Job) and not view.made_by(installation))


def _has_vanished(before: JobView | None, now: JobView) -> bool:
    if isinstance(now, Unknown) or isinstance(before, Gone) or before is None:
        return False
    if isinstance(before, Unknown):
        return True
    return before.phase is not Phase.ENDED and (isinstance(now, Gone) or now.tag != before.tag)

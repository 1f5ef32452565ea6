"""What Slurm last said of our jobs.

Each poll makes one cheap list of all jobs' states, and a bounded number of single reads: first the jobs of live pods
that may have changed, those of bound pods before the rest, then jobs never seen before, then some in rotation. The list
names no users, so another's job is read once. An ended job is never read for a pod that has finished. This cache only
triggers. Whoever binds, deletes or cancels reads the job again.
"""

import asyncio
import heapq
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from gresgate import metrics
from gresgate.cluster.snapshot import Snapshot
from gresgate.core.slurm.jobs import Gone, Job, JobView, Phase, Unknown, phase_of
from gresgate.core.slurm.ownership import Ownership
from gresgate.runtime.listeners import Listeners
from gresgate.slurm.api import Slurm, SlurmError, look_up

log = logging.getLogger(__name__)

# Reads a poll, at most. One costs slurmctld 2 to 4 ms, which is about as much as a list of 5,000 states.
CHANGED_READS, UNSEEN_READS, ROTATION_READS, PREEMPTION_READS = 200, 50, 10, 100
_CALLS_A_SECOND_AT_REST = 22  # the lists and the rotation share them, so a faster poll costs slurmctld no more
_READS_AT_ONCE = 4
_ROTATION_SECONDS = 2  # no job is read again sooner without a cause
_PREEMPTION_SECONDS = 5  # a job in its GraceTime is listed as RUNNING, so only a read shows it


@dataclass
class _Entry:
    view: JobView
    listed_as: tuple[str, ...] | None
    read_at: float
    epoch: int
    last_answer: Job | Gone | None = None  # outlasts a failed read


class JobCache:
    def __init__(
        self, slurm: Slurm, snapshot: Snapshot, installation: str, poll_seconds: float, users: Iterable[str] = ()
    ) -> None:
        self._slurm = slurm
        self._snapshot = snapshot
        self._installation = installation
        self._poll_seconds = poll_seconds
        self._entries: dict[int, _Entry] = {}
        self._foreign: dict[int, int] = {}  # when each was submitted
        # A new epoch begins whenever Slurm may have lost its state. What was read in an earlier one is checked again.
        self._epoch, self._settled_epoch, self._foreign_epoch = 1, 0, 1
        self.ownership = Ownership(installation, users)
        self.listed: dict[int, tuple[str, ...]] = {}
        self.trouble = ""
        self.listeners: Listeners[[int]] = Listeners()
        self.submitting: set[str] = set()  # owners whose job may exist before their label does
        self.loans: dict[int, str] = {}  # the user of each loan's job, which is followed as a bound pod's is

    @property
    def settled(self) -> bool:
        """Whether every live pod's job has been listed and read since the last cause for doubt."""
        return self._settled_epoch == self._epoch

    def view(self, job_id: int) -> JobView | None:
        """Returns what the job was when last read, or None if it has not been read."""
        if self.trouble:
            return Unknown(self.trouble)
        return entry.view if (entry := self._entries.get(job_id)) else None

    def unended(self) -> list[Job] | None:
        """Returns our jobs that had not ended at the last poll, or None while a listed job has not been read."""
        if self.trouble or not self.settled or self._foreign_epoch != self._epoch or any(self._unseen(())):
            return None
        jobs = (entry.view for job_id, entry in self._entries.items() if self._is_listed_unended(job_id))
        return [job for job in jobs if isinstance(job, Job) and self.ownership.covers(job)]

    async def read(self, job_id: int, user: str | None = None) -> JobView:
        """Reads the job from Slurm now, and keeps the answer."""
        pods = self._snapshot.pods_of_job[job_id]
        user = user or next((pod.ticket.user for pod in pods if pod.ticket and not pod.finished), None)
        user = user or self.loans.get(job_id) or None
        began, epoch, listed_as = self._snapshot.now(), self._epoch, self.listed.get(job_id)
        view = await look_up(self._slurm, job_id, user)
        self._foreign.pop(job_id, None)
        if user is None and _is_foreign(view, self._installation):
            self.loans.pop(job_id, None)
            if self._entries.pop(job_id, None):
                self.listeners.notify(job_id)
            # Otherwise its id may yet be given to a job of ours.
            if listed_as is not None and epoch == self._epoch == self._foreign_epoch:
                self._foreign[job_id] = view.submit_time if isinstance(view, Job) else 0
            return view
        self._record(job_id, _Entry(view, listed_as, began, epoch))
        if isinstance(view, Job) and pods and self.ownership.learn(view, pods[0]):
            self._notify(self._entries)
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
        bound, waiting = self._jobs_of_live_pods()
        in_use = bound | waiting
        self._foreign = {job_id: at for job_id, at in self._foreign.items() if job_id in self.listed}
        for job_id in [job_id for job_id in self._entries.keys() - in_use if not self._is_listed_unended(job_id)]:
            del self._entries[job_id]
            self.listeners.notify(job_id)
        changed = sorted(filter(self._needs_reading, in_use), key=lambda i: (i not in bound, *self._urgency(i)))
        await self._read_all(changed[:CHANGED_READS])
        if not any(self._is_outdated(job_id) for job_id in changed[CHANGED_READS:]):
            self._settled_epoch = epoch
        await self._confirm_foreign()
        await self._read_all(islice(self._unseen(in_use), UNSEEN_READS))
        await self._read_all(rotation := self._rotation(bound, waiting))
        self._notify(rotation)  # the nodes that a pending job may use change without its doing so

    def _jobs_of_live_pods(self) -> tuple[set[int], set[int]]:
        """Returns the ids of the jobs that have a bound pod or are loans, and of those whose pods all wait."""
        pods_of = self._snapshot.pods_of_job
        live = [(job_id, pod.node) for job_id in pods_of for pod in pods_of[job_id] if not pod.finished]
        bound = {job_id for job_id, node in live if node} | self.loans.keys()
        return bound, {job_id for job_id, _ in live} - bound

    def _is_listed_unended(self, job_id: int) -> bool:
        return job_id in self.listed and phase_of(self.listed[job_id]) is not Phase.ENDED

    def _is_outdated(self, job_id: int) -> bool:
        entry = self._entries.get(job_id)
        return entry is None or entry.epoch != self._epoch or entry.listed_as != self.listed.get(job_id)

    def _needs_reading(self, job_id: int) -> bool:
        """Says whether the job may have changed. The end of a Prolog does not show in the list."""
        if self._is_outdated(job_id):
            return True
        view = self._entries[job_id].view
        return isinstance(view, Unknown) or (isinstance(view, Job) and view.in_prolog)

    def _urgency(self, job_id: int) -> tuple[bool, float]:
        """Sorts first the jobs that are not listed as running, and then those that were read longest ago."""
        entry = self._entries.get(job_id)
        return self.listed.get(job_id) == ("RUNNING",), entry.read_at if entry else -math.inf

    def _unseen(self, in_use: Iterable[int]) -> Iterable[int]:
        for job_id in sorted((self.listed.keys() - self._foreign.keys()).difference(in_use), reverse=True):
            if self._is_listed_unended(job_id) and self._needs_reading(job_id):
                yield job_id

    async def _confirm_foreign(self) -> None:
        """Checks that the ids of other users' jobs still name those jobs, after Slurm may have lost its state.

        Ids are given out in order. So if the highest still names the same job, none has been given out again.
        """
        epoch = self._epoch
        if self._foreign and self._foreign_epoch != epoch:
            job_id, submitted = max(self._foreign.items())
            view = await look_up(self._slurm, job_id, None)
            if isinstance(view, Unknown):
                self._foreign.pop(job_id, None)  # the next poll tries the next
                return
            if not (submitted and isinstance(view, Job) and view.submit_time == submitted):
                self._foreign.clear()
        self._foreign_epoch = epoch

    def _rotation(self, bound: set[int], waiting: set[int]) -> list[int]:
        """Chooses the jobs to read without a cause.

        It takes a few of each kind, and more of the running jobs while one that waits might preempt them.
        """
        beside_the_list = int(_CALLS_A_SECOND_AT_REST * self._poll_seconds) - 1
        count = max(2, min(beside_the_list, ROTATION_READS))
        running = self._longest_unread(bound, math.ceil(count / 2) if waiting else count)
        rotation = running + self._longest_unread(waiting, count - len(running))
        if any("PENDING" in states for states in self.listed.values()):
            views = ((job_id, self.view(job_id)) for job_id in bound)
            exposed = [job_id for job_id, view in views if isinstance(view, Job) and view.preemptible]
            share = math.ceil(len(exposed) * self._poll_seconds / _PREEMPTION_SECONDS)
            rotation += self._longest_unread(exposed, min(share, PREEMPTION_READS))
        return list(dict.fromkeys(rotation))

    def _longest_unread(self, job_ids: Iterable[int], count: int) -> list[int]:
        due = self._snapshot.now() - _ROTATION_SECONDS
        ages = ((e.read_at, job_id) for job_id in job_ids if (e := self._entries.get(job_id)) and e.read_at < due)
        return [job_id for _, job_id in heapq.nsmallest(count, ages)]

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
        before = old.last_answer if old else None
        entry.last_answer = before if isinstance(entry.view, Unknown) else entry.view
        if old and old.epoch == self._epoch and _has_vanished(before, entry.view):
            self._epoch += 1
        self._entries[job_id] = entry
        if old is None or entry.view != old.view:
            self.listeners.notify(job_id)

    def _report(self, trouble: str) -> None:
        if trouble:
            self._epoch += 1
            self.listed = {}
        if trouble != self.trouble:
            log.log(logging.WARNING if trouble else logging.INFO, "%s", trouble or "Slurm answers again")
            self.trouble = trouble
            self._notify({*self._snapshot.pods_of_job, *self._entries})

    def _notify(self, job_ids: Iterable[int]) -> None:
        for job_id in list(job_ids):
            self.listeners.notify(job_id)


def _is_foreign(view: JobView, installation: str) -> bool:
    return isinstance(view, Gone) or (isinstance(view, Job) and not view.made_by(installation))


def _has_vanished(before: Job | Gone | None, now: JobView) -> bool:
    if isinstance(now, Unknown) or not isinstance(before, Job):
        return False
    return before.phase is not Phase.ENDED and (isinstance(now, Gone) or now.tag != before.tag)

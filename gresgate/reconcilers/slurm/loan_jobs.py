"""The loans' jobs in Slurm: which there are, and the calls that make, change and end them, with a back-off."""

import logging
import secrets
from collections.abc import Mapping

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.jobs import Gone, Job, JobView, Phase, Tag, phase_of
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.loans import loan_job
from gresgate.slurm.api import Refused, SlurmError

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 120
_RECHECKS_TO_FIND_A_JOB = 4  # one whose submit went unanswered


class LoanJobs:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._now = cluster.snapshot.now
        self._slurm = slurm
        self._cache = slurm.jobs
        self._submitted: set[Tag | None] = set()  # in this term, and in no ledger yet
        self._failures = 0
        self._not_before = 0.0
        self.failure: Verdict | None = None  # the last one, until a loan succeeds

    def notice(self, job_id: int) -> bool:
        """Has the cache follow the job if it is a loan. Returns whether it is followed."""
        if job := self._if_a_loan(self._cache.view(job_id)):
            self._cache.loans.setdefault(job_id, self._cache.ownership.user_to_act_as(job))
        return job_id in self._cache.loans

    def follow(self, in_ledgers: Mapping[int, str]) -> None:
        """Has the cache follow these jobs, each as its user, and no other that has ended."""
        followed = self._cache.loans
        for job_id in followed.keys() - in_ledgers.keys():
            if self._is_read(job_id) and not self._if_a_loan(self._cache.view(job_id)):
                del followed[job_id]
        followed |= in_ledgers

    def unended(self) -> list[Job]:
        """Returns the jobs as they were last read, oldest first."""
        return list(filter(None, (self._if_a_loan(self._cache.view(job_id)) for job_id in sorted(self._cache.loans))))

    def was_submitted_here(self, job: Job) -> bool:
        return job.tag in self._submitted

    async def read(self, seen: Job) -> Job | None:
        """Reads the job afresh. None means that it has ended, or that nothing can be told."""
        job = self._if_a_loan(await self._cache.read(seen.id))
        return job if job and job.tag == seen.tag else None

    @property
    def may_submit(self) -> bool:
        """Whether no pause holds, and every loan that exists is known, so that none is asked for twice."""
        are_all_read = all(map(self._is_read, self._cache.loans))
        return self._now() >= self._not_before and are_all_read and self._cache.unended() is not None

    async def submit(self, settings: LoanSettings, *exclusions: frozenset[str]) -> None:
        spec = loan_job(settings, self._slurm.installation, secrets.token_hex(16))
        try:
            job_id = await self._slurm.submit(spec, *exclusions)
        except Refused as error:
            self._pause(Verdict(Reason.LOAN_FAILED, f"Slurm refused the loan: {error}"))
        except SlurmError as error:
            seconds = _RECHECKS_TO_FIND_A_JOB * self._slurm.settings.recheck_seconds
            self._pause(Verdict(Reason.SLURM_UNREACHABLE, str(error)), seconds)
        else:
            self._submitted.add(spec.tag)
            self._cache.loans[job_id] = settings.user
            await self._cache.read(job_id)

    async def exclude(self, job: Job, nodes: frozenset[str]) -> None:
        await self._slurm.api.exclude(self._as_its_user(job), nodes)
        await self._cache.read(job.id)

    async def cancel(self, job: Job, failure: str = "") -> None:
        if failure:
            self.note_failure(job, failure)
        await self._slurm.api.cancel(self._as_its_user(job))
        log.info("cancelled Slurm job %d, a loan: %s", job.id, failure or "it is not needed")
        self.forget(job)
        await self._cache.read(job.id)

    def forget(self, job: Job) -> None:
        """Notes that the job has been cancelled, or entered in a ledger."""
        self._submitted.discard(job.tag)

    def note_failure(self, job: Job, why: str) -> None:
        self._pause(Verdict(Reason.LOAN_FAILED, f"The loan in Slurm job {job.id} is of no use: {why}"))

    def note_success(self) -> None:
        self.failure, self._failures = None, 0

    def _is_read(self, job_id: int) -> bool:
        return isinstance(self._cache.view(job_id), Job | Gone)

    def _if_a_loan(self, job: JobView | None) -> Job | None:
        """Returns the job if it is a loan of ours that has not ended."""
        if not (isinstance(job, Job) and job.tag and job.tag.is_loan and self._cache.ownership.covers(job)):
            return None
        return None if phase_of(job.states) is Phase.ENDED else job

    def _as_its_user(self, job: Job) -> Job:
        return replace(job, user=self._cache.ownership.user_to_act_as(job))

    def _pause(self, failure: Verdict, least_seconds: float = 0) -> None:
        self.failure, self._failures = failure, self._failures + 1
        self._not_before = self._now() + max(least_seconds, min(_LONGEST_PAUSE, 2.0 ** min(self._failures - 1, 16)))

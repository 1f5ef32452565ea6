"""What gresgate needs of Slurm. One contract suite holds every backend to it."""

from collections.abc import Collection
from typing import Protocol, runtime_checkable

from gresgate.core.errors import RemoteError
from gresgate.core.report.advice import missing_association, missing_qos, unknown_user
from gresgate.core.slurm.external_nodes import ExternalNode
from gresgate.core.slurm.gpu_jobs import AccountedJob, GpuJob
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.core.slurm.jobs import Gone, Job, JobView, Unknown
from gresgate.core.slurm.nodes import SlurmNode
from gresgate.slurm import placeholder

PLACEHOLDER_SCRIPT = placeholder.SCRIPT

NO_SUCH_JOB, ALREADY_DONE, INVALID_ACCOUNT, INVALID_QOS, UNKNOWN_USER = 2017, 2021, 2045, 2066, 6010
PLUGIN_ERROR, NO_TIME_LIMIT = -1, 8000  # with which job_submit plugins refuse
# Slurm 24.11 keeps the reason of a drain that is over, and it can only be replaced. `sinfo` prints this for none.
NO_REASON = "none"


class SlurmError(RemoteError):
    """Slurm gave no answer that can be trusted. A write may or may not have happened."""


class Refused(SlurmError):
    """Slurm understood, and said no. The message is in its words."""


class NoAccounting(SlurmError):
    """slurmrestd does not serve Slurm's accounting."""


def is_refusal(error_number: int) -> bool:
    """Says whether the error is one of slurmctld, its plugins or slurmrestd's parser.

    The others are about reaching it.
    """
    return error_number // 1000 in (2, 9) or error_number in (UNKNOWN_USER, PLUGIN_ERROR, NO_TIME_LIMIT)


def explain_refusal(error_number: int, words: str, spec: JobSpec) -> str:
    """Returns slurm's words for refusing a job, with the cause or the fix where they give neither."""
    if error_number == INVALID_ACCOUNT:
        return f"{words}. {missing_association(spec)}"
    if error_number == INVALID_QOS:
        return f"{words}. {missing_qos(spec)}"
    if error_number == UNKNOWN_USER:
        return f"{words}. {unknown_user(spec.user)}"
    if error_number == PLUGIN_ERROR:
        return f"{words}, as from a job_submit plugin. slurmrestd writes the plugin's own message to its log alone"
    return words


class Slurm(Protocol):
    async def states(self) -> dict[int, tuple[str, ...]]:
        """Lists every plain job's states. A job that is missing here need not be gone."""

    async def job(self, job_id: int, user: str | None = None) -> Job | Gone:
        """Reads one job. `Gone` is only proof when `user` is the job's own, for PrivateData hides a job from others."""

    async def submit(self, spec: JobSpec) -> int: ...

    async def exclude(self, job: Job, nodes: Collection[str]) -> None:
        """Replaces a pending job's excluded nodes."""

    async def cancel(self, job: Job) -> None:
        """Frees the job's resources without waiting for KillWait. A job that has ended already is no error."""

    async def nodes(self) -> dict[str, SlurmNode]: ...

    async def node(self, name: str) -> SlurmNode: ...

    async def drain(self, name: str, reason: str) -> None: ...

    async def undrain(self, name: str) -> None: ...

    async def register(self, node: ExternalNode) -> None: ...

    async def unregister(self, name: str) -> None: ...


@runtime_checkable
class Finishing(Protocol):
    """A backend that can end a job as its pod ended. Without this, every job is cancelled."""

    async def finish(self, job: Job, exit_code: int) -> None:
        """Tells a running job's script to exit, which it does a moment later. `Refused` if the job cannot do that."""


@runtime_checkable
class Retiming(Protocol):
    """A backend that can change a job's time limit. Without this, every edit of `timelimit` is refused."""

    async def set_time_limit(self, job: Job, minutes: int) -> None:
        """Sets it as the job's user, so that Slurm's own rules hold. `Refused` if they forbid it."""


class Survey(Protocol):
    """Reads of everybody's jobs. No pod is admitted or deleted on their word."""

    async def listed(self) -> dict[int, tuple[str, ...]]:
        """Lists the states under each job id. PrivateData does not apply to this list."""

    async def gpu_jobs(self, job_id: int, user: str | None = None) -> list[GpuJob]:
        """Reads the jobs under this id that hold GPUs or wait for some, as far as `user` may see them."""

    async def gpus_in_use(self, node: str) -> tuple[int, ...]: ...

    async def partitions(self) -> list[str]: ...

    async def accounted(self, start: int, end: int) -> list[AccountedJob]:
        """Reads from the accounting every run of a job that waited or ran in this period."""

    async def cancelled_by(self, job_id: int) -> str: ...


@runtime_checkable
class Surveying(Protocol):
    """A backend that can tell of other people's jobs. Without this, `status` and `usage` leave them out."""

    @property
    def survey(self) -> Survey: ...


async def look_up(slurm: Slurm, job_id: int, user: str | None) -> JobView:
    try:
        return await slurm.job(job_id, user)
    except SlurmError as error:
        return Unknown(str(error))

"""What gresgate needs of Slurm. One contract suite holds every backend to it."""

from collections.abc import Collection
from typing import Protocol

from gresgate.core.external_nodes import ExternalNode
from gresgate.core.job_spec import JobSpec
from gresgate.core.jobs import Gone, Job, JobView, Unknown
from gresgate.core.slurm_nodes import SlurmNode

# Outliving SIGTERM keeps the GPUs held for KillWait while the pod stops. SIGUSR1 says that the pod has gone already.
PLACEHOLDER_SCRIPT = """#!/bin/sh
trap 'ended=1' TERM
trap 'gone=1' USR1
until [ "$ended" ] && [ "$gone" ]; do sleep 60 & wait $!; done
"""

NO_SUCH_JOB, ALREADY_DONE = 2017, 2021


class SlurmError(Exception):
    """Slurm gave no answer that can be trusted. A write may or may not have happened."""


class Refused(SlurmError):
    """Slurm understood, and said no. The message is in its words."""


def is_refusal(error_number: int) -> bool:
    """slurmctld's own errors, and those of slurmrestd's parser. The others are about reaching it."""
    return error_number // 1000 in (2, 9)


class Slurm(Protocol):
    async def states(self) -> dict[int, tuple[str, ...]]:
        """Every plain job's states. A job that is missing here need not be gone."""

    async def job(self, job_id: int, user: str | None = None) -> Job | Gone:
        """`Gone` is only proof when `user` is the job's own, for PrivateData hides a job from others."""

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


async def look_up(slurm: Slurm, job_id: int, user: str | None) -> JobView:
    try:
        return await slurm.job(job_id, user)
    except SlurmError as error:
        return Unknown(str(error))

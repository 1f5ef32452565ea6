"""Decides which jobs gresgate submitted, and so may cancel."""

from collections.abc import Iterable

from gresgate.core.objects.pod import Pod
from gresgate.core.slurm.jobs import Job


class Ownership:
    """Tells our jobs from others' by their tag and their user.

    Anyone can copy our comment onto a job. One that has the tag only there must also be of a user whom we act as.
    """

    def __init__(self, installation: str, users: Iterable[str]) -> None:
        self._installation = installation
        self._users = set(users)
        self._uids: set[int] = set()

    def add_user(self, user: str) -> None:
        """Notes a user whom we act as."""
        self._users.add(user)

    def covers(self, job: Job) -> bool:
        by_our_user = job.user in self._users or job.uid in self._uids or job.has_no_user
        return job.made_by(self._installation) and (job.tag_is_command or by_our_user)

    def user_to_act_as(self, job: Job) -> str:
        """Returns the job's user if slurmrestd calls it what we do, or else "" for the token's own user."""
        return job.user if job.user in self._users else ""

    def learn(self, job: Job, pod: Pod) -> bool:
        """Notes the user of a pod's job, and says whether that is news. Only Slurm knows the uid of a tenant's user."""
        if pod.ticket is None or not job.belongs_to(pod, self._installation):
            return False
        known = len(self._users) + len(self._uids)
        self._users.add(pod.ticket.user)
        if job.uid is not None and (job.tag_is_command or job.user.partition("@")[0] in ("", pod.ticket.user)):
            self._uids.add(job.uid)
        return len(self._users) + len(self._uids) > known

"""Gives a pod's Slurm job the time limit that its `timelimit` was edited to.

Watches: the pods that have a job. The owners of a pod whose job waits in the queue are read again now and then.
Decides: `core.slurm.edits`, after a fresh read of the job.
Writes: the job's time limit, as the job's user, its record on the pod, and an event that says how the edit went.
"""

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.cluster.owners import Owners
from gresgate.core import durations, names
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.edits import check_time_limit
from gresgate.core.slurm.job_settings import time_limit_in
from gresgate.core.slurm.jobs import Job, Phase, Unknown
from gresgate.runtime.work import Work
from gresgate.slurm.api import Refused, Retiming, SlurmError

_REREAD_SECONDS, _REREADS_A_SECOND = 30, 10  # owners are not watched


class Edits:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._owners = Owners(cluster.kube)
        self._refused: dict[str, tuple[int | None, int]] = {}  # by pod, the job and the minutes
        self._reread_at: dict[str, float] = {}
        self._work = Work("edits", self._reconcile)

    async def run(self) -> None:
        async with self._cluster.snapshot.pods.watching(self._on_pod):
            await self._work.run()

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        if new is None:
            self._refused.pop(pod.key, None)
            self._reread_at.pop(pod.key, None)
        elif pod.job and (old is None or (old.job, old.notes) != (pod.job, pod.notes)):
            self._work.add(pod.key)

    async def _reconcile(self, pod_uid: str) -> float | None:
        pod = self._cluster.snapshot.pods.get(pod_uid)
        if pod is None or pod.timing.job_minutes is None or pod.finished or pod.kill_time is not None:
            return None
        minutes, again = 0, None
        try:
            if not (minutes := time_limit_in(pod.notes)) and pod.controller and not pod.node:
                again = max(_REREAD_SECONDS, len(self._slurm.jobs.listed) / _REREADS_A_SECOND)
                minutes = await self._asked_by_owners(pod, again)
            if minutes not in (0, pod.timing.job_minutes) and self._refused.get(pod_uid) != (pod.job, minutes):
                await self._apply(pod, minutes)
        except (Invalid, Refused) as error:
            verdict = Verdict(Reason.TIME_LIMIT_REFUSED, f"Slurm job {pod.job} keeps its time limit: {error}")
            await self._cluster.pods.record_event(pod, verdict)
            if self._cluster.snapshot.pods.get(pod_uid):
                self._refused[pod_uid] = pod.job, minutes
        return again

    async def _asked_by_owners(self, pod: Pod, pause: float) -> int:
        """Returns 0 at first, so that a pod which starts at once costs no read."""
        if (now := self._cluster.snapshot.now()) < self._reread_at.setdefault(pod.key, now + pause / 2):
            return 0
        lineage = await self._owners.of(pod)
        return time_limit_in(*lineage.annotations)

    async def _apply(self, pod: Pod, minutes: int) -> None:
        if pod.job is None or pod.ticket is None:
            return
        api, job = self._slurm.api, await self._slurm.jobs.read(pod.job, pod.ticket.user)
        if isinstance(job, Unknown):
            raise SlurmError(job.why)
        if not isinstance(job, Job) or not job.belongs_to(pod, self._slurm.installation) or job.phase is Phase.ENDED:
            return
        check_time_limit(
            pod, minutes, job, self._slurm.settings.tenants.get(pod.ref.namespace), self._cluster.snapshot.now()
        )
        if not isinstance(api, Retiming):
            raise Refused("this Slurm backend cannot change one")
        await api.set_time_limit(replace(job, user=pod.ticket.user), minutes)
        await self._slurm.jobs.read(job.id, pod.ticket.user)  # the list of states does not show the change
        message = f"Slurm job {job.id} now has a time limit of {durations.spell(minutes)}"
        await self._cluster.pods.record_event(pod, Verdict(Reason.TIME_LIMIT_CHANGED, message))
        await self._cluster.pods.patch_metadata(pod, annotations={names.JOB_MINUTES: minutes})

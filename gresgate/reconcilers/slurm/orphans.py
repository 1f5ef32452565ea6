"""Deletes bound pods whose job or loan no longer runs.

Watches: our Slurm jobs, the bound pods that need one, and the loans in the ledgers.
Decides: `core.slurm.orphans`, once more after a fresh read of the job.
Writes: the pod's deletion, and its brake label.
"""

from gresgate import metrics
from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core import names
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.jobs import Gone, Job, JobView, Phase, Unknown
from gresgate.core.slurm.loans import why_loan_is_lost
from gresgate.core.slurm.orphans import CONFIRMED, HELD, brake_engages, depends_on_job, grace_within, why_orphaned
from gresgate.runtime.work import Work

_BRAKE = Verdict(
    Reason.DELETION_HELD,
    "Slurm has lost many jobs at once, this pod's among them, and may now grant its GPUs again. To have such pods "
    f"deleted, an admin runs: kubectl label pods -A -l {names.BRAKE}={HELD} {names.BRAKE}={CONFIRMED} --overwrite",
)


class Orphans:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._braked_at = float("-inf")
        self._work = Work("orphans", self._reconcile, workers=16)

    async def run(self) -> None:
        async with (
            self._slurm.jobs.listeners.adding(self._on_job),
            self._cluster.snapshot.pods.watching(self._on_pod),
            self._cluster.snapshot.gpu_nodes.watching(self._on_record),
        ):
            await self._work.run()

    def _on_pod(self, pod: Pod, *_: object) -> None:
        if pod.needs_job and pod.node:
            self._work.add(pod.key)

    def _on_record(self, record: GpuNode, *_: object) -> None:
        if any(loan.ended for loan in record.spec.loans):
            self._work.add_all(allocation.pod.uid for allocation in record.spec.allocations)

    def _on_job(self, job_id: int) -> None:
        self._work.add_all(pod.key for pod in self._cluster.snapshot.pods_of_job[job_id] if pod.node)

    async def _reconcile(self, pod_uid: str) -> float | None:
        pod = self._cluster.snapshot.pods.get(pod_uid)
        if pod is None or not depends_on_job(pod):
            return None
        grace = grace_within(pod, self._slurm.settings.kill_wait_seconds)
        if pod.kill_time is not None and pod.grace <= grace:
            return None
        view = self._last_view(pod)
        verdict = self._why_orphaned(pod, view)
        if verdict and verdict.reason is Reason.JOB_VANISHED and pod.brake != CONFIRMED:
            if pod.brake == HELD:
                return None
            if not self._slurm.jobs.settled:
                return self._slurm.settings.recheck_seconds
            if self._brake_is_on():
                await self._cluster.pods.record_event(pod, _BRAKE)
                await self._cluster.pods.patch_metadata(pod, {names.BRAKE: HELD})
                metrics.WITHHELD.labels("brake").inc()
                return None
        if verdict:
            return await self._evict(pod, verdict, grace)
        if pod.brake and isinstance(view, Job) and view.phase is Phase.RUNNING:
            await self._cluster.pods.patch_metadata(pod, {names.BRAKE: None})
        return None

    def _last_view(self, pod: Pod) -> JobView:
        if pod.job_in_use is None:
            return Gone()
        return self._slurm.jobs.view(pod.job_in_use) or Unknown("it has not been read yet")

    def _why_orphaned(self, pod: Pod, view: JobView) -> Verdict | None:
        """Asks about the pod's own job first, so that the brake also holds for loans that Slurm has lost with it."""
        if (verdict := why_orphaned(pod, view, self._slurm.installation)) or not isinstance(view, Job):
            return verdict
        return why_loan_is_lost(pod, self._cluster.snapshot.gpu_nodes.get(pod.node))

    def _brake_is_on(self) -> bool:
        now = self._cluster.snapshot.now()
        if now - self._braked_at > self._slurm.settings.poll_seconds:  # one count serves all the pods of a poll
            bound = [pod for pod in self._cluster.snapshot.pods if depends_on_job(pod) and pod.kill_time is None]
            verdicts = (self._why_orphaned(pod, self._last_view(pod)) for pod in bound if pod.brake != CONFIRMED)
            if not brake_engages(sum(1 for v in verdicts if v and v.reason is Reason.JOB_VANISHED), len(bound)):
                return False
            self._braked_at = now
        return True

    async def _evict(self, pod: Pod, suspicion: Verdict, grace: int) -> float | None:
        """Deletes the pod if a fresh read of its job confirms why. That read begins after the pod was seen bound."""
        job_id, user = pod.job_in_use, pod.ticket.user if pod.ticket else None
        verdict = self._why_orphaned(pod, await self._slurm.jobs.read(job_id, user) if job_id else Gone())
        if verdict is None or verdict.reason is not suspicion.reason:
            return self._slurm.settings.recheck_seconds
        await self._cluster.pods.evict(pod, verdict, grace)
        return None

"""Gets each waiting pod a Slurm job: its own, or a node in its gang's.

Watches: the pods that wait for a job, Slurm's nodes, and the gate's plan. Owners are read again now and then.
Decides: which pods go together (`core.slurm.gangs`), and whether a job of their gang has a node to spare.
Writes: through `Submitter`, the job and the pod's job label. Why a pod has no job yet goes to the gate.
"""

import asyncio
from dataclasses import dataclass, field

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.unused_nodes import in_live_jobs, unused_nodes
from gresgate.core.workloads.declared import DeclaredKinds
from gresgate.reconcilers.gate import Gate
from gresgate.reconcilers.slurm.submitter import NotSubmitted, Submitter
from gresgate.reconcilers.slurm.workloads import Workload, Workloads
from gresgate.runtime.work import Work, run_all

_REREAD_SECONDS = 30  # owners are not watched
_PACE_SECONDS = 0.25
_OUTAGE_PAUSE, _LONGEST_PAUSE = 1, 120


@dataclass
class _Submission:
    """The pods that wait for one job: a gang, or one pod alone. One task at a time works on it."""

    members: dict[str, Workload] = field(default_factory=dict)
    verdict: Verdict | None = None
    refusals: int = 0
    not_before: float = 0


class Submissions:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, gate: Gate, kinds: DeclaredKinds) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._gate = gate
        self._submitter = Submitter(cluster, slurm, gate.inventory)
        self._workloads = Workloads(cluster.kube, slurm.settings, kinds)
        self._submissions: dict[str, _Submission] = {}
        self._submission_of: dict[str, str] = {}
        self._grouping = Work("job-settings", self._group)
        self._submitting = Work("submissions", self._reconcile)
        self._retrying: Work[None] = Work("submission-retries", self._retry, workers=1)

    async def run(self) -> None:
        async with (
            self._cluster.tenant_changes.adding(self._on_tenant),
            self._slurm.map.listeners.adding(lambda: self._retrying.add(None)),
            self._gate.planned.adding(lambda: self._retrying.add(None)),
            self._cluster.snapshot.pods.watching(self._on_pod),
        ):
            await run_all(self._grouping, self._submitting, self._retrying)

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        if new is None or not pod.awaits_job:
            self._forget(pod.key)
        elif old is None or not old.awaits_job or (old.notes, old.rules) != (pod.notes, pod.rules):
            self._forget(pod.key)
            self._grouping.add(pod.key)
        if old and old.ticket and old.ticket.gang in self._submissions:
            self._submitting.add(old.ticket.gang)

    def _on_tenant(self, namespace: str) -> None:
        for pod in self._cluster.snapshot.waiting:
            if pod.awaits_job and pod.ref.namespace == namespace:
                self._forget(pod.key)
                self._grouping.add(pod.key)

    async def _group(self, pod_uid: str) -> float | None:
        """Reads the pod's job settings and gang, and adds it to its submission."""
        if (pod := self._waiting(pod_uid)) is None:
            return None
        if (back_off := pod.setback.retry_at - self._cluster.snapshot.now()) > 0:
            return back_off
        try:
            workload = await self._workloads.of(pod)
        except Invalid as error:
            self._forget(pod_uid)
            self._gate.report(pod, Verdict(Reason.INVALID_JOB, str(error)))
            return _REREAD_SECONDS
        if self._waiting(pod_uid):
            key = workload.gang.key_for(pod) if workload.gang else pod_uid
            if self._submission_of.get(pod_uid) != key:
                self._forget(pod_uid)
            self._submission_of[pod_uid] = key
            self._submissions.setdefault(key, _Submission()).members[pod_uid] = workload
            self._submitting.add(key)
        return _REREAD_SECONDS

    async def _retry(self, _: None) -> None:
        """Tries again the submissions that lacked a node, at a pace that a busy cluster does not quicken."""
        self._submitting.add_all(
            key for key, submission in self._submissions.items() if submission.verdict and not submission.refusals
        )
        await asyncio.sleep(_PACE_SECONDS)

    async def _reconcile(self, key: str) -> float | None:
        if (submission := self._submissions.get(key)) is None:
            return None
        now = self._cluster.snapshot.now()
        if now >= submission.not_before:
            submission.verdict = await self._assign_all(key, submission)
            if submission.verdict and submission.verdict.reason in (Reason.SLURM_REFUSED, Reason.JOB_LABEL_REFUSED):
                submission.refusals += 1
                submission.not_before = now + min(_LONGEST_PAUSE, 2.0 ** min(submission.refusals, 16))
            elif submission.verdict and submission.verdict.reason is Reason.SLURM_UNREACHABLE:
                submission.not_before = now + _OUTAGE_PAUSE
        for pod in self._members(submission):
            if submission.verdict and submission.verdict.reason is not Reason.LOAN_PENDING:  # the gate says more
                self._gate.report(pod, submission.verdict)
        return submission.not_before - now if submission.not_before > now else None

    def _waiting(self, pod_uid: str) -> Pod | None:
        pod = self._cluster.snapshot.pods.get(pod_uid)
        return pod if pod and pod.awaits_job else None

    def _members(self, submission: _Submission) -> list[Pod]:
        return sorted(filter(None, map(self._waiting, submission.members)), key=lambda pod: pod.rank)

    def _forget(self, pod_uid: str) -> None:
        if key := self._submission_of.pop(pod_uid, None):
            del self._submissions[key].members[pod_uid]
            if not self._submissions[key].members:
                del self._submissions[key]

    async def _assign_all(self, key: str, submission: _Submission) -> Verdict | None:
        try:
            while pods := self._members(submission):
                await self._assign_first(key, pods, submission.members[pods[0].key])
        except NotSubmitted as why:
            return why.verdict
        except Invalid as error:
            return Verdict(Reason.INVALID_JOB, str(error))
        return None

    async def _assign_first(self, key: str, pods: list[Pod], workload: Workload) -> None:
        """Gives the first of the pods a job: an unused node of its gang's, or else a new one."""
        if self._gate.awaits_loan(pods[0]) and pods[0].key not in self._gate.loans.room:
            raise NotSubmitted(Reason.LOAN_PENDING, "Waiting for a loan")
        gang, room = workload.gang, self._gate.loans.room.get(pods[0].key, "")
        if gang is None:
            return await self._submitter.submit(pods[:1], workload, room=room)
        assigned = [pod for pod in self._cluster.snapshot.pods_of_gang[key] if pod.created >= gang.since]
        needed, view_of = self._submitter.resources_for(pods[:1], workload), self._slurm.jobs.view
        for job_id, membership in unused_nodes(assigned, view_of, self._slurm.installation):
            if membership.shape.covers(needed):
                return await self._submitter.assign(pods[0], job_id, membership, workload)
        size, holding = gang.size_after(assigned), in_live_jobs(assigned, view_of, self._slurm.installation)
        if gang.elastic and sum(pod.kill_time is None for pod in holding) >= size:
            return await self._submitter.submit(pods[:1], workload)
        if count := gang.next_job(len(pods), holding, size):
            return await self._submitter.submit(pods[:count], workload, key, room if count == 1 else "")
        whose = f", of which only those of user {pods[0].user} count" if pods[0].user else ""
        cause = f". {gang.why_too_few}" if gang.why_too_few else ""
        raise NotSubmitted(Reason.GANG_INCOMPLETE, f"Waiting for all {size} pods of its gang{whose}{cause}")

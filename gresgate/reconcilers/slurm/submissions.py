"""Gets each waiting pod a job: its own, or a seat in its gang's.

Pods are first sorted into parties. A party is a gang, or one pod alone, and is worked on by one task at a time.
"""

import asyncio
from dataclasses import dataclass, field

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core.errors import Invalid
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.slurm.unused_nodes import unused_nodes
from gresgate.reconcilers.gate import Gate
from gresgate.reconcilers.slurm.submitter import NotSubmitted, Submitter
from gresgate.reconcilers.slurm.workloads import Workload, Workloads
from gresgate.runtime.work import Work, run_all

_REREAD_SECONDS = 30  # owners are not watched
_PACE_SECONDS = 0.25
_OUTAGE_PAUSE, _LONGEST_PAUSE = 1, 120


@dataclass
class _Submission:
    members: dict[str, Workload] = field(default_factory=dict)
    verdict: Verdict | None = None
    refusals: int = 0
    not_before: float = 0


class Submissions:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, gate: Gate) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._gate = gate
        self._submitter = Submitter(cluster, slurm, gate.inventory)
        self._workloads = Workloads(cluster.kube, slurm.settings.tenants)
        self._parties: dict[str, _Submission] = {}
        self._party_of: dict[str, str] = {}
        self._sorting = Work("job-settings", self._sort)
        self._serving = Work("submissions", self._serve)
        self._retrying: Work[None] = Work("submission-retries", self._retry, workers=1)

    async def run(self) -> None:
        async with (
            self._slurm.map.listeners.adding(lambda: self._retrying.add(None)),
            self._gate.planned.adding(lambda: self._retrying.add(None)),
            self._cluster.snapshot.pods.watching(self._on_pod),
        ):
            await run_all(self._sorting, self._serving, self._retrying)

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        if new is None or not pod.awaits_job:
            self._leave(pod.key)
        elif old is None or not old.awaits_job or (old.notes, old.rules) != (pod.notes, pod.rules):
            self._leave(pod.key)
            self._sorting.add(pod.key)
        if old and old.ticket and old.ticket.gang in self._parties:
            self._serving.add(old.ticket.gang)

    async def _retry(self, _: None) -> None:
        """Serves again those that lacked a node, at a pace that a busy cluster does not quicken."""
        self._serving.add_all(key for key, party in self._parties.items() if party.verdict and not party.refusals)
        await asyncio.sleep(_PACE_SECONDS)

    def _leave(self, pod_uid: str) -> None:
        if key := self._party_of.pop(pod_uid, None):
            del self._parties[key].members[pod_uid]
            if not self._parties[key].members:
                del self._parties[key]

    def _waiting(self, pod_uid: str) -> Pod | None:
        pod = self._cluster.snapshot.pods.get(pod_uid)
        return pod if pod and pod.awaits_job else None

    async def _sort(self, pod_uid: str) -> float | None:
        if (pod := self._waiting(pod_uid)) is None:
            return None
        if (back_off := pod.setback.retry_at - self._cluster.snapshot.now()) > 0:
            return back_off
        try:
            workload = await self._workloads.of(pod)
        except Invalid as error:
            self._leave(pod_uid)
            self._gate.report(pod, Verdict(Reason.INVALID_JOB, str(error)))
            return _REREAD_SECONDS
        if self._waiting(pod_uid):
            key = f"{pod.ref.namespace}/{workload.gang.key}" if workload.gang else pod_uid
            if self._party_of.get(pod_uid) != key:
                self._leave(pod_uid)
            self._party_of[pod_uid] = key
            self._parties.setdefault(key, _Submission()).members[pod_uid] = workload
            self._serving.add(key)
        return _REREAD_SECONDS

    async def _serve(self, key: str) -> float | None:
        if (party := self._parties.get(key)) is None:
            return None
        now = self._cluster.snapshot.now()
        if now >= party.not_before:
            party.verdict = await self._try(key, party)
            if party.verdict and party.verdict.reason in (Reason.SLURM_REFUSED, Reason.JOB_LABEL_REFUSED):
                party.refusals += 1
                party.not_before = now + min(_LONGEST_PAUSE, 2.0 ** min(party.refusals, 16))
            elif party.verdict and party.verdict.reason is Reason.SLURM_UNREACHABLE:
                party.not_before = now + _OUTAGE_PAUSE
        for pod in self._members(party):
            if party.verdict:
                self._gate.report(pod, party.verdict)
        return party.not_before - now if party.not_before > now else None

    async def _try(self, key: str, party: _Submission) -> Verdict | None:
        try:
            while pods := self._members(party):
                await self._seat_first(key, pods, party.members[pods[0].key])
        except NotSubmitted as why:
            return why.verdict
        except Invalid as error:
            return Verdict(Reason.INVALID_JOB, str(error))
        return None

    async def _seat_first(self, key: str, pods: list[Pod], workload: Workload) -> None:
        gang, seated = workload.gang, self._cluster.snapshot.pods_of_gang[key]
        if gang is None:
            return await self._submitter.submit(pods[:1], workload)
        needed = self._submitter.resources_for(pods[:1], workload)
        for job_id, ticket in unused_nodes(seated, self._slurm.jobs.view, self._slurm.installation):
            if ticket.shape.covers(needed):
                return await self._submitter.seat(pods[0], job_id, ticket)
        if gang.elastic and sum(not pod.finished and pod.kill_time is None for pod in seated) >= gang.size:
            return await self._submitter.submit(pods[:1], workload)
        if len(pods) < gang.size:
            raise NotSubmitted(Reason.GANG_INCOMPLETE, f"Waiting for all {gang.size} pods of its gang")
        return await self._submitter.submit(pods[: gang.size], workload, key)

    def _members(self, party: _Submission) -> list[Pod]:
        return sorted(filter(None, map(self._waiting, party.members)), key=lambda pod: pod.rank)

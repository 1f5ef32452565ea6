"""Follows the Slurm job of each unbound pod, until the pod has its node or the job is given back.

Watches: our Slurm jobs, and the unbound pods that have one.
Decides: `core.scheduling.grants`.
Writes: the granted node on the pod, a pending job's excluded nodes, and the removal of the job label. It deletes the
    bound pods of a gang that timed out. Why a pod waits, or that it needs a loan, goes to the gate.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.core import names
from gresgate.core.errors import Paused
from gresgate.core.objects.pod import Pod, Retries
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.advice import unknown_user
from gresgate.core.scheduling.candidate_nodes import candidates_for
from gresgate.core.scheduling.grants import (
    borrowers_of,
    exclusions_for,
    grant_for,
    is_alone,
    should_leave,
    why_pending,
    why_unusable,
)
from gresgate.core.scheduling.queue import Borrower
from gresgate.core.slurm.jobs import Job, Phase, Unknown
from gresgate.core.slurm.nodes import NodeMap
from gresgate.core.slurm.unused_nodes import is_over
from gresgate.reconcilers.gate import Gate
from gresgate.runtime.work import Work
from gresgate.slurm.api import Refused

_NO_GRANT = {names.GRANTED_NODE: None, names.GRANT: None}
_RECHECK_SECONDS = 0.25  # only while a running job's node cannot take its pod


class Grants:
    def __init__(self, cluster: Cluster, slurm: SlurmCluster, gate: Gate) -> None:
        self._cluster = cluster
        self._slurm = slurm
        self._gate = gate
        self._deadlines: dict[int, float] = {}
        self._work = Work("grants", self._reconcile, workers=16)

    async def run(self) -> None:
        async with (
            self._slurm.jobs.listeners.adding(self._work.add),
            self._cluster.snapshot.pods.watching(self._on_pod),
        ):
            await self._work.run()

    def _on_pod(self, _latest: Pod, *versions: Pod | None) -> None:
        self._work.add_all(pod.job for pod in versions if pod and pod.job and not pod.node)

    async def _reconcile(self, job_id: int) -> float | None:
        jobs, installation, now = self._slurm.jobs, self._slurm.installation, self._cluster.snapshot.now()
        members = [pod for pod in self._cluster.snapshot.pods_of_job[job_id] if not pod.finished]
        waiting = [pod for pod in members if pod.awaits_node]
        job, nodes = jobs.view(job_id) if waiting else None, self._slurm.map.current
        if waiting and (job is None or any(is_over(job, pod, installation) for pod in waiting)):
            job = await jobs.read(job_id, waiting[0].ticket.user if waiting[0].ticket else None)
        if lost := [pod for pod in waiting if is_over(job, pod, installation)]:
            ours = isinstance(job, Job) and job.belongs_to(lost[0], installation)
            await self._give_back(
                lost, f"Slurm job {job_id} is {job.state if ours and isinstance(job, Job) else 'gone'}"
            )
        elif isinstance(job, Job) and job.has_no_user and (membership := waiting[0].ticket):
            await self._give_back(waiting, unknown_user(membership.user), reason=Reason.SLURM_REFUSED)
        elif isinstance(job, Unknown):
            self._report(waiting, Verdict(Reason.SLURM_UNREACHABLE, job.why))
        elif isinstance(job, Job) and nodes is None:
            return _RECHECK_SECONDS
        elif isinstance(job, Job) and nodes and job.phase is Phase.RUNNING:
            return await self._grant(job, [pod for pod in members if job.belongs_to(pod, installation)], nodes)
        elif isinstance(job, Job) and nodes:
            await self._wait(job, waiting, nodes)
        self._deadlines.pop(job_id, None)  # time that was not spent running, for all we know, does not count
        return min((pod.setback.avoid_until - now for pod in waiting if now < pod.setback.avoid_until), default=None)

    async def _wait(self, job: Job, waiting: Sequence[Pod], nodes: NodeMap) -> None:
        """Reports why the job does not run, and keeps its excluded nodes up to date while it is pending."""
        waiting, now = [await self._revoke(pod) for pod in waiting], self._cluster.snapshot.now()
        # A pod keeps its room on a loan until Slurm has looked at its job.
        told = [pod for pod in waiting if job.is_held_up or not self._gate.awaits_loan(pod)]
        self._report(told, why_pending(job, now))
        if not job.is_pending or (membership := waiting[0].ticket) is None:
            return
        candidates = candidates_for(waiting, membership, nodes, self._gate.inventory, now)
        if len(candidates.possible) < membership.seats or exclusions_for(job, candidates, nodes) is None:
            return
        fresh = await self._slurm.jobs.read(job.id)
        if not isinstance(fresh, Job) or fresh.tag != job.tag or not fresh.is_pending:
            return
        if (excluded := exclusions_for(fresh, candidates, nodes)) is None:
            return
        if deleted := fresh.excluded - nodes.slurm_nodes.keys():  # Slurm refuses every update of such a job
            await self._give_back(waiting, f"Slurm job {job.id} excludes node {min(deleted)}, which has been deleted")
            return
        try:
            await self._slurm.api.exclude(replace(fresh, user=membership.user), excluded)
        except Refused:
            self._slurm.map.refresh_soon()  # a node may have been deleted since the last list
            raise

    async def _grant(self, job: Job, members: Sequence[Pod], nodes: NodeMap) -> float | None:
        """Writes on each pod its node of the running job, once all of them can go there."""
        now, waiting = self._cluster.snapshot.now(), [pod for pod in members if pod.awaits_node]
        left = self._deadlines.setdefault(job.id, now + self._slurm.settings.bind_seconds) - now
        if moved := [p for p in waiting if p.granted_node and nodes.slurm_names.get(p.granted_node) != job.node_for(p)]:
            await self._revoke(moved[0])
            return 0
        unusable = why_unusable(job, members, nodes, self._gate.inventory)
        if unusable and unusable.needs_loan and (left > 0 or is_alone(waiting[0])):
            return await self._await_loan(job, [await self._revoke(pod) for pod in waiting], nodes, left <= 0)
        if left <= 0 or (unusable and unusable.lasting):
            why = unusable.verdict.message if unusable else f"The pod was not bound in time under Slurm job {job.id}"
            avoid = [unusable.avoid] if unusable else [job.node_for(pod) or "" for pod in waiting]
            await self._abandon(job, members, why, [node for node in avoid if node])
            return None
        if unusable:
            self._report(waiting, unusable.verdict)
            return _RECHECK_SECONDS
        for pod in waiting:
            node = nodes.nodes.get(job.node_for(pod) or "")
            grant = grant_for(pod, job, self._gate.inventory.nodes.get(node.name)) if node else pod.grant
            if node and (pod.granted_node, pod.grant) != (node.name, grant):
                await self._cluster.pods.patch_metadata(pod, {}, {names.GRANTED_NODE: node.name, names.GRANT: grant})
        return left

    async def _await_loan(self, job: Job, waiting: Sequence[Pod], nodes: NodeMap, is_overdue: bool) -> float | None:
        """Has a GPU borrowed for the pods. A lone pod may give its job back, and go on waiting without one."""
        for borrower in borrowers_of(job, waiting, nodes):
            if is_overdue or should_leave(borrower, self._gate.loans):
                retries = borrower.pod.setback.again(0, ())  # no back-off, for the gate says when to try again
                self._gate.await_loan(Borrower(await self._take_job_off(borrower.pod, retries), borrower.grant))
                self._deadlines.pop(job.id, None)
                return None
            self._gate.await_loan(borrower)
        return _RECHECK_SECONDS

    async def _revoke(self, pod: Pod) -> Pod:
        return await self._cluster.pods.patch_metadata(pod, annotations=_NO_GRANT) if pod.granted_node else pod

    async def _abandon(self, job: Job, members: Sequence[Pod], why: str, avoid: Sequence[str]) -> None:
        """Gives the job back, and deletes those of its pods that are bound.

        The unbound pods go first. If one has been bound meanwhile that write fails, and nothing is deleted.
        """
        snapshot = self._cluster.snapshot
        if any(pod.node for pod in members) and snapshot.switches.is_paused(snapshot.now()):
            raise Paused(f"end the partly bound gang of Slurm job {job.id}")
        await self._give_back([pod for pod in members if pod.awaits_node], why, avoid)
        self._deadlines.pop(job.id, None)
        verdict = Verdict(Reason.GANG_TIMED_OUT, f"Only a part of the gang of Slurm job {job.id} could be bound")
        for pod in members:
            if pod.node and (live := await self._cluster.pods.read(pod.ref)) and not live.finished:
                await self._cluster.pods.evict(live, verdict, max(live.grace, 1))

    async def _give_back(
        self, pods: Sequence[Pod], why: str, avoid: Sequence[str] = (), reason: Reason = Reason.JOB_GIVEN_BACK
    ) -> None:
        """Takes the job off the pods, which then get a new one. `Leaks` cancels a job that no pod names."""
        now = self._cluster.snapshot.now()
        for pod in pods:
            pod = await self._take_job_off(pod, pod.setback.again(now, avoid))
            self._gate.report(pod, Verdict(reason, f"{why}; the pod will get a new job"))

    async def _take_job_off(self, pod: Pod, retries: Retries) -> Pod:
        annotations = {names.TICKET: None, names.SETBACK: retries, **_NO_GRANT}
        return await self._cluster.pods.patch_metadata(pod, {names.JOB: None}, annotations)

    def _report(self, pods: Sequence[Pod], verdict: Verdict) -> None:
        for pod in pods:
            self._gate.report(pod, verdict)

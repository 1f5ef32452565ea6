"""Answers the questions of `gresgate explain`, with the planner's own functions."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from gresgate.cluster.history import History
from gresgate.cluster.snapshot import Snapshot
from gresgate.config import Settings
from gresgate.core import durations
from gresgate.core.errors import suggestion
from gresgate.core.objects.pod import JobMembership, Pod
from gresgate.core.pools.limits import why_not_more
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.report.explanation import Answer, Evidence, Question
from gresgate.core.report.history import Ending
from gresgate.core.report.loans import holdings_of
from gresgate.core.report.shortage import most_free_gpus, shortage
from gresgate.core.scheduling.candidate_nodes import candidates_for
from gresgate.core.scheduling.cycle import judge
from gresgate.core.scheduling.dedicated_pools import wanted_pool
from gresgate.core.scheduling.evictions import forecast
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.machines import Machines
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.state import why_other_gate
from gresgate.core.scheduling.time_limits import WARN_SECONDS, TimeLimit, limit_of_job, limit_of_pool
from gresgate.core.scheduling.turns import place_in_queue
from gresgate.core.slurm.job_settings import read_settings, within_bounds
from gresgate.core.slurm.jobs import Job
from gresgate.core.slurm.nodes import NodeMap
from gresgate.slurm.api import Slurm, SlurmError, Surveying

_MOST_ENDINGS, _MOST_LOOKED_UP = 200, 5
_ISOLATED = {
    "User": "Its job takes only a node on which no other user's job runs, however many GPUs are free elsewhere",
    "MCS": "Its job takes only a node on which no sbatch job runs, however many GPUs are free elsewhere",
    "Node": "Its job takes only a node on which no other job runs, however many GPUs are free elsewhere",
}
_SLURM_SECONDS = 3  # the API server waits ten for a webhook


class Answers:
    def __init__(
        self,
        snapshot: Snapshot,
        inventory: Callable[[], Inventory],
        settings: Settings,
        history: History,
        slurm: Slurm | None,
    ) -> None:
        self._snapshot = snapshot
        self._inventory = inventory
        self._settings = settings
        self._history = history
        self._slurm = slurm

    async def answer(self, question: Question, dry_run_pod: Pod) -> Answer:
        """Answers one question. `dry_run_pod` carries it, and is as admission would leave it."""
        if not self._snapshot.is_synced:
            return Answer()
        if question.history is not None:
            return Answer(endings=await self._endings(dry_run_pod.ref.namespace, question.history))
        if not question.uid:
            newcomer = replace(dry_run_pod, created=self._snapshot.now())
            verdict = await self._why_slurm_would_not(newcomer) or self._forecast(newcomer, max(question.together, 1))
            return Answer(verdict, self._evidence(newcomer))
        pod = self._snapshot.pods.get(question.uid)
        if pod is None or pod.ref.namespace != dry_run_pod.ref.namespace:
            return Answer()
        limit = await self._time_limit(pod)
        left = max(0, int(limit.stop - self._snapshot.now())) if limit else None
        return Answer(evidence=replace(self._evidence(pod), seconds_left=left))

    async def _endings(self, namespace: str, name: str) -> tuple[Ending, ...]:
        """Returns the latest endings. Who has cancelled a job is known to Slurm's accounting alone."""
        endings = [ending for ending in await self._history.of(namespace) if ending.is_of(name)][-_MOST_ENDINGS:]
        async with _while_slurm_answers():
            for at, ending in list(enumerate(endings))[-_MOST_LOOKED_UP:]:
                if ending.job and "CANCELLED" in ending.message and isinstance(self._slurm, Surveying):
                    user = await self._slurm.survey.cancelled_by(ending.job)
                    endings[at] = replace(ending, by=f"Slurm user {user}") if user else ending
        return tuple(endings)

    async def _time_limit(self, pod: Pod) -> TimeLimit | None:
        if pod.node and pod.job_in_use and self._slurm:
            async with _while_slurm_answers():
                if isinstance(job := await self._slurm.job(pod.job_in_use), Job):
                    return limit_of_job(pod, job, self._snapshot.pods_of_job[job.id])
        elif (record := self._snapshot.gpu_nodes.get(pod.node)) and (
            pool := self._snapshot.pools.get(record.spec.pool)
        ):
            return limit_of_pool(pod, pool, WARN_SECONDS, self._snapshot.now())
        return None

    async def _why_slurm_would_not(self, pod: Pod) -> Verdict | None:
        """Says so if the pod's job would name a partition that Slurm lacks, or would find no node."""
        if not (pod.needs_job and self._slurm and (tenant := self._settings.tenant(pod.ref.namespace))):
            return None
        asked = within_bounds(read_settings(pod.notes), tenant, pod.deadline_seconds, pod.priority_class).partition
        async with _while_slurm_answers():
            if asked and isinstance(self._slurm, Surveying):
                known = await self._slurm.survey.partitions()
                if name := next((name for name in asked.split(",") if name not in known), ""):
                    return Verdict(Reason.SLURM_REFUSED, f"Slurm has no partition {name!r}; {suggestion(name, known)}")
            nodes = NodeMap(await self._slurm.nodes(), self._snapshot.nodes)
            candidates = candidates_for([pod], JobMembership("", ""), nodes, self._inventory(), self._snapshot.now())
            if not candidates.possible:
                return candidates.why_too_few(1)
        return None

    def _evidence(self, pod: Pod) -> Evidence:
        tenant, pool_claim = self._settings.tenant(pod.ref.namespace), self._snapshot.pool_claims.get(pod.pool)
        evidence = Evidence(slurm_user=(pod.user or tenant.user) if tenant and pod.needs_job else "")
        if pool_claim:
            evidence = replace(evidence, pool_progress=f"{pool_claim.status.phase}: {pool_claim.status.message}")
        if record := self._snapshot.gpu_nodes.get(pod.node):
            return replace(evidence, holds=holdings_of(pod.key, record))
        if pod.shown and pod.shown[0] == Reason.SLURM_PENDING:  # what is free then says nothing of when it starts
            isolation = pod.ticket.shape.isolation if pod.ticket else "None"
            return replace(evidence, why_it_does_not_fit=_ISOLATED.get(isolation, ""))
        if not (pod.claim and pod.awaits_node):
            return evidence
        return self._with_free_slices(evidence, pod) if pod.needs_slices else self._with_free_gpus(evidence, pod)

    def _with_free_slices(self, evidence: Evidence, pod: Pod) -> Evidence:
        cluster, loans = self._inventory(), self._settings.policy.loans
        if pod.needs_job and loans and cluster.lenders:
            borrowed = sum(not loan.ended for _, loan in cluster.loans())
            evidence = replace(evidence, borrowed_gpus=borrowed, max_borrowed_gpus=loans.max_gpus)
        free, why = shortage(pod, cluster)
        place = self._place_in_queue(pod) if why and not pod.needs_job else None
        return replace(evidence, place_in_queue=place, free_slices=free, why_it_does_not_fit=why)

    def _with_free_gpus(self, evidence: Evidence, pod: Pod) -> Evidence:
        if pod.needs_job:
            return evidence  # only Slurm knows which of its GPUs are free
        free = most_free_gpus(pod, self._inventory())
        is_queued = pod.shown is not None and pod.shown[0] == Reason.NO_GPU_FREE
        return replace(evidence, place_in_queue=self._place_in_queue(pod) if is_queued else None, free_gpus=free)

    def _place_in_queue(self, pod: Pod) -> int:
        rivals = (other for other in self._snapshot.waiting if other.claim and other.gated and not other.needs_job)
        return place_in_queue(pod, rivals, self._inventory(), self._settings.policy.weights)

    def _forecast(self, pod: Pod, together: int) -> Verdict:
        if held := why_other_gate(pod):
            return held
        if pod.needs_job and (tenant := self._settings.tenant(pod.ref.namespace)):
            job = within_bounds(read_settings(pod.notes), tenant, pod.deadline_seconds, pod.priority_class)
            where = f"partition {job.partition}" if job.partition else "the default partition"
            limit = f", for {durations.spell(job.timelimit)}" if job.timelimit else ""
            return Verdict(
                Reason.SLURM_PENDING, f"It would get a Slurm job in {where}{limit}, and wait for that to run"
            )
        if pod.needs_pool:
            return self._forecast_pool(pod, together)
        verdict = judge(pod, Search(pod, self._inventory()).anywhere(), self._settings.policy)
        if not verdict.admits and (eviction := forecast(pod, self._inventory(), self._snapshot.now())):
            return eviction
        pools = (pool.key for pool in self._snapshot.pools if pool.provision_for(pod.ref.namespace, pod.demand))
        if pod.needs_slices and not verdict.admits and (pool := next(pools, None)):
            return verdict._replace(message=f"{verdict.message}; GpuPool {pool} may add a node for it")
        return verdict

    def _forecast_pool(self, pod: Pod, together: int) -> Verdict:
        machines = Machines(self._inventory(), self._settings.policy.default_zones)
        order = wanted_pool(pod, PoolWorkload("", None, together), self._inventory(), machines)
        if isinstance(order, Verdict):
            return order
        specs = (pool_claim.spec for pool_claim in self._snapshot.pool_claims)
        refusal = why_not_more(order.spec, order.provision, specs, self._settings.pools.providers)
        message = f"Unless idle nodes serve it, GpuPool {order.pool.key} would provide {order.spec.shapes[0]}"
        return refusal or Verdict(Reason.POOL_PROVISIONING, message)


@asynccontextmanager
async def _while_slurm_answers() -> AsyncIterator[None]:
    """Leaves out what Slurm would add to an answer, if it is down or slow."""
    with suppress(SlurmError, TimeoutError):
        async with asyncio.timeout(_SLURM_SECONDS):
            yield

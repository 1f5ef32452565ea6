"""Runs the scheduling cycle, and carries out its plan.

Watches: pods, nodes, GpuNodes, GpuPools, NodePoolClaims, volumes, budgets, and what the admission checks report.
Decides: `core.scheduling.cycle.plan`, which does not await and so sees one state.
Writes: NodePoolClaims and reservations, and through `PodWriter` and `Evictor` all that concerns a pod. The
    reconcilers of loans read their part of the plan.
"""

import asyncio
import logging

from gresgate import metrics
from gresgate.cluster.feeding import feeding
from gresgate.cluster.handles import Cluster
from gresgate.core.mig.gpu_node import GpuNode, reserving
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.gpu_pool import GpuPool
from gresgate.core.pools.workloads import PoolWorkload
from gresgate.core.reasons import Verdict
from gresgate.core.scheduling.plan import LoanPlan, NodeRequest, Plan
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.queue import Borrower
from gresgate.core.scheduling.state import State
from gresgate.reconcilers.gate.evictor import Evictor
from gresgate.reconcilers.gate.pod_writer import PodWriter
from gresgate.runtime.listeners import Listeners
from gresgate.runtime.work import Work, run_all

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 0.05  # after an admission, so that the events of its release and its bind share a cycle
_PACE_SECONDS = 0.2  # a reservation that moves and is used within this is never written
_REST_SECONDS = 0.8  # after a write, for in a busy cluster the reservation moves with each pod that starts


class Gate:
    """Admits pods. Other reconcilers report to it and listen to it, and it calls none of them."""

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster = cluster
        self._snapshot = cluster.snapshot
        self._state = State(policy)
        self.inventory = self._state.cluster
        self.synced = asyncio.Event()  # set once the inventory shows the caches
        self.planned: Listeners[[]] = Listeners()
        self._longest_cycle = 0.0
        self._cycles: Work[None] = Work("gate", self._cycle, workers=1)
        self._reservations: Work[None] = Work("reservations", self._store_reservations, workers=1)
        self._pods = PodWriter(cluster, self._state, policy, lambda: self._cycles.add(None))
        self._evictor = Evictor(cluster, self._state, lambda: self._cycles.add(None))

    @property
    def awaited(self) -> frozenset[str] | None:
        """The shared NodePoolClaims that pods wait for, or None until that is known."""
        return self._state.last.shared.awaited

    @property
    def loans(self) -> LoanPlan:
        return self._state.last.loans

    def awaits_loan(self, pod: Pod) -> bool:
        return pod.key in self._state.queue.borrowers

    def await_loan(self, borrower: Borrower) -> None:
        """Says that a pod needs only a loan. That holds until the next `report` on it."""
        if self._state.await_loan(borrower):
            self._cycles.add(None)

    def report_loans(self, news: dict[frozenset[str], Verdict]) -> None:
        """Says how the loans that were asked for fare, by the nodes of each request."""
        if news != self._state.queue.loan_news:
            self._state.queue.loan_news = news
            self._cycles.add(None)

    def report(self, pod: Pod, verdict: Verdict) -> None:
        """Says why an admission check, such as the pod's Slurm job, still holds the pod."""
        if self._state.report(pod.key, verdict):
            self._cycles.add(None)

    def describe(self, pod: Pod, workload: PoolWorkload | Verdict) -> None:
        """Says what the owners of a dedicated pool's largest pod ask for."""
        self._state.describe(pod, workload)
        self._cycles.add(None)

    async def run(self) -> None:
        async with (
            feeding(self._snapshot, self.inventory, self._on_pod, self._on_change),
            self._snapshot.gpu_nodes.watching(self._on_record),
            self._snapshot.pool_claims.watching(self._on_pool_claim),
            self._snapshot.pools.watching(self._on_gpu_pool),
            self._snapshot.volume_claims.watching(lambda *_: self._state.reconsider_pools(with_volumes=True)),
        ):
            self.synced.set()
            self._cycles.add(None)
            await run_all(self._cycles, self._reservations, self._pods, self._evictor)

    def _on_pod(self, pod: Pod, exists: bool) -> None:
        self._state.update_pod(pod, exists, self._snapshot.now())
        self._pods.notice(pod, exists)
        self._cycles.add(None)

    def _on_change(self, displaced: list[str]) -> None:
        self._state.requeue(displaced, self._snapshot.now())
        self._cycles.add(None)

    def _on_record(self, record: GpuNode, old: GpuNode | None, _new: GpuNode | None) -> None:
        if record.spec.reservations != (old.spec.reservations if old else ()):
            self._reservations.add(None)

    def _on_pool_claim(self, claim: NodePoolClaim, _old: NodePoolClaim | None, new: NodePoolClaim | None) -> None:
        self._state.reconsider_pools(only=claim.key if new else None)  # one that goes makes room under a cap

    def _on_gpu_pool(self, pool: GpuPool, old: GpuPool | None, new: GpuPool | None) -> None:
        if not (old and new) or old.spec != pool.spec:
            self._state.reconsider_pools()

    async def _cycle(self, _: None) -> float | None:
        if self._state.is_idle:
            self.planned.notify()
            return None
        clock, before = asyncio.get_running_loop().time, self._state.last
        began = clock()
        self._pods.write(self._state.cycle(self._snapshot.now()))
        plan, took = self._state.last, clock() - began
        self._longest_cycle = max(took, self._longest_cycle)
        metrics.LONGEST_CYCLE.set(self._longest_cycle)
        for pod, error in plan.failures:
            metrics.ERRORS.labels("gate").inc()
            log.error("cannot plan for %s", f"pod {pod.ref}" if pod else "the blocked pods", exc_info=error)
        if plan.reservations != before.reservations or not before.reserve.version:
            self._reservations.add(None)
        self._evictor.notice()
        self.planned.notify()
        if is_unfinished := plan.again_at is not None and plan.again_at <= self._snapshot.now():
            self._cycles.add(None)
        await self._provision(plan)
        # The pause leaves requests at least half of the time, and makes a burst share a cycle.
        await asyncio.sleep(max(took, _RELEASE_SECONDS) if plan.admit and not is_unfinished else took)
        return None if plan.again_at is None else plan.again_at - self._snapshot.now()

    async def _provision(self, plan: Plan) -> None:
        """Writes the NodePoolClaims. The next cycle waits for that, so that it counts them against the caps."""
        outcomes = await asyncio.gather(*map(self._request_nodes, plan.provision), return_exceptions=True)
        for request, outcome in zip(plan.provision, outcomes, strict=True):
            if outcome:
                self._state.reconsider_pools(only=request.name)
        if failure := next(filter(None, outcomes), None):
            raise failure

    async def _request_nodes(self, request: NodeRequest) -> None:
        if request.stored:
            await self._cluster.pool_claims.update_spec(request.stored, request.spec)
        else:
            await self._cluster.pool_claims.create(request.name, request.spec)

    async def _store_reservations(self, _: None) -> None:
        """Stores the reservations, so that the extender on any replica respects them too."""
        await asyncio.sleep(_PACE_SECONDS)
        rest = 0.0
        for name in sorted({*self._state.last.reservations, *self.inventory.reserved}):
            record, plan = self._snapshot.gpu_nodes.get(name), self._state.last
            wanted = plan.reservations.get(name, ())
            if record and plan.reserve.version and record.spec.reservations != wanted:
                await self._cluster.ledger.swap(record, **reserving(wanted))
                rest = _REST_SECONDS
        await asyncio.sleep(rest)

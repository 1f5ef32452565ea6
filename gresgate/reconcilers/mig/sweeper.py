"""Removes the allocations of pods that are gone, finished or not coming.

Watches: GpuNodes, and the pods that have allocations.
Decides: whether the pod runs on the node or may still be bound there, by a read from the API server.
Writes: a GpuNode's allocations, by compare-and-swap.

The order makes it safe: it takes the GpuNode first, then reads the pod, and then swaps. A pod that is still unbound is
touched before the swap, which defeats a Binding in flight.
"""

from gresgate.cluster.handles import Cluster
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.pod import Pod, PodRef
from gresgate.runtime.work import Work

_BIND_SECONDS = 15  # longer than the scheduler waits for a bind


class Sweeper:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes_of: dict[str, tuple[str, ...]] = {}  # by pod. A set for each would take four times the memory.
        self._first_seen: dict[str, dict[str, float]] = {}  # by node, then attempt
        self._work = Work("sweeper", self._reconcile)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with snapshot.gpu_nodes.watching(self._on_record), snapshot.pods.watching(self._on_pod):
            await self._work.run()

    def _on_record(self, record: GpuNode, old: GpuNode | None, new: GpuNode | None) -> None:
        before, after = (r.spec.allocations if r else () for r in (old, new))
        if before == after:
            return
        had, has = ({allocation.pod.uid for allocation in each} for each in (before, after))
        for pod_uid in had - has:
            if others := tuple(name for name in self._nodes_of.pop(pod_uid) if name != record.key):
                self._nodes_of[pod_uid] = others
        here = (record.key,)  # which the node's pods share
        for pod_uid in has - had:
            self._nodes_of[pod_uid] = self._nodes_of.get(pod_uid, ()) + here
        self._work.add(record.key)

    def _on_pod(self, pod: Pod, _old: Pod | None, _new: Pod | None) -> None:
        self._work.add_all(self._nodes_of.get(pod.key, ()))

    async def _reconcile(self, node: str) -> float | None:
        snapshot, seen = self._cluster.snapshot, self._first_seen.pop(node, {})
        record, now = snapshot.gpu_nodes.get(node), snapshot.now()
        if record is None:
            return None
        attempts = {allocation.pod: allocation.attempt for allocation in record.spec.allocations}
        doubtful = {ref: attempt for ref, attempt in attempts.items() if not _runs_on(snapshot.pods.get(ref.uid), node)}
        seen = self._first_seen[node] = {attempt: seen.get(attempt, now) for attempt in doubtful.values()}
        left = {ref: seen[attempt] + _BIND_SECONDS - now for ref, attempt in doubtful.items()}
        dead = [ref for ref in doubtful if await self._is_dead(ref, node, overdue=left[ref] <= 0)]
        if dead:
            await self._cluster.ledger.swap(
                record, allocations=[a for a in record.spec.allocations if a.pod not in dead]
            )
        return min((max(seconds, 1) for ref, seconds in left.items() if ref not in dead), default=None)

    async def _is_dead(self, ref: PodRef, node: str, overdue: bool) -> bool:
        """Says whether the pod's allocations on the node can go. It touches an unbound pod whose bind is overdue."""
        cached = self._cluster.snapshot.pods.get(ref.uid)
        if cached and cached.awaits_node and not overdue:
            return False
        pod = await self._cluster.pods.read(ref)
        if pod and pod.awaits_node:
            if overdue:
                await self._cluster.pods.touch(pod)
            return overdue
        return not _runs_on(pod, node)


def _runs_on(pod: Pod | None, node: str) -> bool:
    return pod is not None and pod.node == node and not pod.finished

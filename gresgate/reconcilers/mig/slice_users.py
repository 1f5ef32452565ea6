"""Acts on what the agents report about the slices and whole GPUs of bound pods.

Watches: bound pods that have those from the agent, GpuNodes and nodes.
Decides: by the agent's report since the node's last boot, whether a pod's slices are lost, delayed or still unused.
Writes: deletes the pod, records an event, or touches the pod so that its kubelet tries again.
"""

from dataclasses import dataclass

from gresgate.cluster.handles import Cluster
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.runtime.work import Work

# A kubelet that failed to prepare a ResourceClaim waits a minute or more to try again, unless the pod changes.
_NUDGE_PAUSES = (1, 2, 4, 8, 16, 32)
# An agent that ends between preparing a claim and answering leaves its kubelet waiting too. That is rare, and looks
# like a slow sandbox, so such a pod is touched less soon.
_LEAST_PAUSE_ONCE_PREPARED = 8


@dataclass
class _Nudging:
    boot_id: str
    last: float
    count: int = 0


class SliceUsers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nudging: dict[str, _Nudging] = {}
        self._recorded: dict[str, str] = {}  # the fault in each pod's last event
        self._work = Work("slice-users", self._reconcile)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with (
            snapshot.pods.watching(self._on_pod),
            snapshot.gpu_nodes.watching(self._on_node),
            snapshot.nodes.watching(self._on_node),
        ):
            await self._work.run()

    def _on_pod(self, pod: Pod, old: Pod | None, _new: Pod | None) -> None:
        if pod.claim and pod.node and (old or not pod.finished):
            self._work.add(pod.key)

    def _on_node(self, latest: Node | GpuNode, *_: object) -> None:
        pods = self._cluster.snapshot.pods_on[latest.key]
        self._work.add_all(pod.key for pod in pods if pod.claim and not pod.finished)

    async def _reconcile(self, pod_uid: str) -> float | None:
        pod = self._cluster.snapshot.pods.get(pod_uid)
        record = self._current_report(pod.node) if pod and not pod.finished and pod.kill_time is None else None
        fault = record and next((fault for fault in record.status.faults if fault.pod_uid == pod_uid), None)
        if pod and fault and fault.fatal:
            await self._evict_if_lost(pod)
        elif pod and fault and self._recorded.get(pod_uid) != fault.message:
            await self._cluster.pods.record_event(pod, Verdict(Reason.SLICE_DELAYED, fault.message))
            self._recorded[pod_uid] = fault.message
        if not fault:
            self._recorded.pop(pod_uid, None)
        if pod and record and not fault:
            prepared = [piece.prepared for piece in record.status.slices if piece.pod_uid == pod_uid]
            if len(prepared) == len(pod.devices) and (pod.awaits_sandbox or not any(prepared)):
                return await self._nudge(pod, record.status.boot_id, _LEAST_PAUSE_ONCE_PREPARED * any(prepared))
        self._nudging.pop(pod_uid, None)
        return None

    async def _evict_if_lost(self, pod: Pod) -> None:
        """Reads the GpuNode live first. In a cache that lags, the fault may be that of an earlier try to bind."""
        await self._cluster.ledger.refresh(pod.node)
        if (record := self._current_report(pod.node)) and (fault := record.fatal_fault_of(pod.key)):
            await self._cluster.pods.evict(pod, Verdict(Reason.SLICE_LOST, fault.message), max(pod.grace, 1))

    def _current_report(self, name: str) -> GpuNode | None:
        node, record = self._cluster.snapshot.nodes.get(name), self._cluster.snapshot.gpu_nodes.get(name)
        return record if node and record and record.status.boot_id == node.boot_id else None

    async def _nudge(self, pod: Pod, boot_id: str, least_pause: float) -> float | None:
        now, nudging = self._cluster.snapshot.now(), self._nudging.get(pod.key)
        if nudging is None or nudging.boot_id != boot_id:
            nudging = self._nudging[pod.key] = _Nudging(boot_id, now)
        if nudging.count == len(_NUDGE_PAUSES):
            return None
        if (wait := nudging.last + max(_NUDGE_PAUSES[nudging.count], least_pause) - now) > 0:
            return wait
        await self._cluster.pods.touch(pod)
        nudging.last, nudging.count = now, nudging.count + 1
        return 0

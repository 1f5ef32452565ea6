"""Points the scheduler at a node that fits, when the extender has refused all that it was offered.

In a large cluster the scheduler offers only a sample of nodes, and in a quiet one it would not try again for minutes.
"""

from dataclasses import dataclass, field

from gresgate.cluster.cache import Versioned
from gresgate.cluster.handles import Cluster
from gresgate.cluster.work import Work
from gresgate.core.admission import REFUSAL
from gresgate.core.inventory import Inventory
from gresgate.core.pod import Pod

_FIRST_PAUSE, _LAST_PAUSE = 0.1, 30


@dataclass
class _Stranded:
    tried: set[str] = field(default_factory=set)
    tries: int = 0
    next_try: float = 0


class Nominations:
    def __init__(self, cluster: Cluster, inventory: Inventory) -> None:
        self._cluster = cluster
        self._inventory = inventory
        self._stranded: dict[str, _Stranded] = {}
        self._work = Work("nominations", self._reconcile)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with (
            snapshot.nodes.watching(self._on_record),
            snapshot.gpu_nodes.watching(self._on_record),
            snapshot.pods.watching(self._on_pod),
        ):
            await self._work.run()

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        if old and old.granted_node != pod.granted_node:
            self._stranded.pop(pod.key, None)
        if new and pod.awaits_node and REFUSAL in pod.unschedulable:
            self._stranded.setdefault(pod.key, _Stranded())
            self._work.add(pod.key)
        else:
            self._stranded.pop(pod.key, None)
        if pod.node and (new is None or pod.finished):
            self._on_node(pod.node)  # it may have had a seat or a static slice that another pod waits for

    def _on_record(self, latest: Versioned, *_: object) -> None:
        self._on_node(latest.key)

    def _on_node(self, name: str) -> None:
        for pod_uid, stranded in self._stranded.items():
            stranded.tried.discard(name)
            self._work.add(pod_uid)

    async def _reconcile(self, pod_uid: str) -> float | None:
        pod, stranded = self._cluster.snapshot.pods.get(pod_uid), self._stranded.get(pod_uid)
        if pod is None or stranded is None:
            return None
        candidates = self._inventory.nodes_that_fit(pod) if pod.claim else filter(None, [pod.granted_node])
        node = next((name for name in candidates if name not in stranded.tried), None)
        record = self._cluster.snapshot.gpu_nodes.get(node or "")
        if node is None or (record and record.allocations_of(pod_uid)):
            return None  # a change to the pod would defeat the bind that has allotted this
        now = self._cluster.snapshot.now()
        if now < stranded.next_try:
            return stranded.next_try - now
        await self._cluster.pods.nominate(pod, node)
        stranded.next_try = now + min(_LAST_PAUSE, _FIRST_PAUSE * 2.0 ** min(stranded.tries, 16))
        stranded.tries += 1
        stranded.tried.add(node)
        return stranded.next_try - now

"""Points kube-scheduler at the node that fits, when the extender has refused all that it was offered.

In a large cluster the scheduler offers only a sample of nodes, and in a quiet one it would not try again for minutes.
The scheduler writes and clears `nominatedNodeName` too, so a nomination is repeated, less and less often.
"""

from dataclasses import dataclass

from gresgate.cluster.handles import Cluster
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.plan import Admission
from gresgate.core.scheduling.refusal import REFUSAL_PREFIX


@dataclass
class _Nomination:
    admission: Admission
    node: str
    pause: float = 0.5
    due: float = 0


class Nominations:
    def __init__(self, cluster: Cluster, inventory: Inventory) -> None:
        self._cluster = cluster
        self._inventory = inventory
        self._nominations: dict[str, _Nomination] = {}

    def forget(self, pod_uid: str) -> None:
        self._nominations.pop(pod_uid, None)

    async def nudge(self, pod: Pod, admission: Admission | None = None) -> float | None:
        """Nominates the pod if that is due. Returns the seconds until it is due again."""
        nomination = self._nomination_for(pod, admission) if REFUSAL_PREFIX in pod.unschedulable else None
        if nomination is None or pod.key in self._inventory.allotted_on:
            return None  # a change to the pod would defeat the bind that has allotted its slices
        now = self._cluster.snapshot.now()
        if now >= nomination.due:
            await self._cluster.pods.nominate(pod, nomination.node)
            nomination.due, nomination.pause = now + nomination.pause, 2 * nomination.pause
        return nomination.due - now

    def _nomination_for(self, pod: Pod, admission: Admission | None) -> _Nomination | None:
        known, placement = self._nominations.get(pod.key), self._inventory.assumed.get(pod.key)
        if admission and placement:
            if known is None or known.admission is not admission:
                known = self._nominations[pod.key] = _Nomination(admission, placement.node)
            return known
        # A refused pod goes on being tried, for it alone can show that the cause has gone.
        refusal = self._inventory.refusals.get(pod.signature)
        return known if refusal and pod.key in refusal.pods and not pod.needs_job else None

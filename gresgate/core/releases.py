"""The room kept for pods that have left the gate's queue and have no allocation yet."""

from operator import attrgetter

from gresgate.core.inventory import Inventory, Placement
from gresgate.core.pod import Pod


class Releases:
    """The extender chooses for itself, so a hold only stands for "as much room as this", and moves when displaced."""

    def __init__(self, inventory: Inventory, patience: float) -> None:
        self._inventory = inventory
        self._patience = patience
        self._pods: dict[str, Pod] = {}
        self._unplaced: set[str] = set()
        self._stuck_since: dict[str, float] = {}
        self._given_up: dict[str, str] = {}  # with the scheduler's complaint at the time

    def __contains__(self, pod_uid: str) -> bool:
        return pod_uid in self._pods

    def add(self, pod: Pod, placement: Placement | None = None) -> None:
        self._pods[pod.key] = pod
        if placement:
            self._inventory.hold(pod, placement)
        if pod.claim and pod.key not in self._inventory.holds and self._given_up.get(pod.key) != pod.unschedulable:
            self._unplaced.add(pod.key)

    def remove(self, pod_uid: str) -> None:
        self._pods.pop(pod_uid, None)
        self._given_up.pop(pod_uid, None)
        self._unplaced.discard(pod_uid)
        self._let_go(pod_uid)

    def node_changed(self, name: str) -> None:
        room = self._inventory.rooms.get(name)
        for allocation in room.record.spec.allocations if room else ():
            if allocation.pod.uid in self._pods:
                self.remove(allocation.pod.uid)
        for pod_uid in self._inventory.displaced_on(name):
            self._let_go(pod_uid)
            self._unplaced.add(pod_uid)

    def settle(self, now: float) -> float | None:
        """Gives these pods room before any in the queue. Returns the seconds until one of them loses it."""
        for pod in sorted((self._pods[uid] for uid in self._unplaced), key=attrgetter("rank")):
            if not pod.node and (placement := self._inventory.best_anywhere(pod)):
                self._unplaced.discard(pod.key)
                self._inventory.hold(pod, placement)
        for pod in [self._pods[uid] for uid in self._inventory.holds]:
            if pod.unschedulable and now - self._stuck_since.setdefault(pod.key, now) >= self._patience:
                self._let_go(pod.key)
                self._given_up[pod.key] = pod.unschedulable
        return min((since + self._patience - now for since in self._stuck_since.values()), default=None)

    def _let_go(self, pod_uid: str) -> None:
        self._inventory.let_go(pod_uid)
        self._stuck_since.pop(pod_uid, None)

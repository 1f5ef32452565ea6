"""The gate: pods wait here, where they cost the scheduler nothing, until there is room for them.

A pass decides for the whole queue without awaiting. The writes that follow from it run side by side.
"""

from gresgate.cluster.handles import Cluster
from gresgate.cluster.work import Work, run_all
from gresgate.config import MigSettings
from gresgate.core.admission import decide
from gresgate.core.inventory import Inventory
from gresgate.core.pod import Pod
from gresgate.core.queue import Line, Queue
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.releases import Releases
from gresgate.kube.errors import Denied, NotServed
from gresgate.reconcilers.mig.claims import create_claim
from gresgate.reconcilers.mig.reservations import Reservations
from gresgate.reconcilers.pools.shared import SharedPools

_CLAIM_RETRY_SECONDS = 10
_LACK_OF_ROOM = {
    *(Reason.NO_SLICE_FREE, Reason.NO_CARVING_NODE, Reason.NODES_UNAVAILABLE),
    *(Reason.PROFILE_NOT_OFFERED, Reason.NEVER_FITS),
}


class Gate:
    def __init__(self, cluster: Cluster, settings: MigSettings, shared: SharedPools) -> None:
        self._cluster = cluster
        self._shared = shared
        self._settings = settings
        self._inventory = Inventory()
        self._queue = Queue()
        self._releases = Releases(self._inventory, settings.unschedulable_seconds)
        self._reservations = Reservations(cluster, self._inventory, settings.reserve_after_seconds)
        self._admitted: dict[str, Verdict] = {}
        self._set_aside: set[str] = set()
        self._passes: Work[None] = Work("gate", self._pass, workers=1)
        self._writes: Work[str] = Work("release", self._write, workers=32)

    async def run(self) -> None:
        snapshot = self._cluster.snapshot
        async with snapshot.feeding(self._inventory, self._on_node), snapshot.pods.watching(self._on_pod):
            self._shared.attach(self._inventory, self._lines_that_need_a_node, lambda: self._passes.add(None))
            self._passes.add(None)
            await run_all(self._passes, self._writes, self._reservations, self._shared)

    def _on_node(self, name: str) -> None:
        self._releases.node_changed(name)
        self._passes.add(None)

    def _on_pod(self, pod: Pod, old: Pod | None, new: Pod | None) -> None:
        if pod.needs_pool:
            return
        self._passes.add(None)
        if old and (old.granted_node, old.rules) != (pod.granted_node, pod.rules):
            self._forget(pod.key)
        if new is None or not (pod.awaits_node or self._allocation_is_on_its_way(pod)):
            self._forget(pod.key)
        elif pod.needs_job and not pod.granted_node and not pod.other_gates:
            self._forget(pod.key)  # the Slurm loops say why it waits
        elif not pod.gated or pod.key in self._admitted:
            self._queue.remove(pod.key)
            self._releases.add(pod)
            if pod.shown:
                self._writes.add(pod.key)
        elif pod.key not in self._set_aside:
            self._queue.add(pod)

    def _allocation_is_on_its_way(self, pod: Pod) -> bool:
        """The watch on pods may show a bind before the watch on GpuNodes does."""
        return pod.key in self._inventory.holds and bool(pod.node) and not pod.finished

    def _forget(self, pod_uid: str) -> None:
        self._queue.remove(pod_uid)
        self._releases.remove(pod_uid)
        self._admitted.pop(pod_uid, None)

    async def _pass(self, _: None) -> float | None:
        again = self._releases.settle(self._cluster.snapshot.now())
        self._reservations.consider([pod for pod, _, why in self._admit() if why is Reason.NO_SLICE_FREE])
        self._shared.consider()
        return again

    def _lines_that_need_a_node(self) -> list[Line]:
        """Whatever has room is admitted first, so that no node is bought for it."""
        self._releases.settle(self._cluster.snapshot.now())
        listed = set(self._settings.profiles)
        return [line for pod, line, _ in self._admit() if listed.issuperset(pod.demand.profiles)]

    def _admit(self) -> list[tuple[Pod, Line, Reason]]:
        """Returns the first pod of each line that lacks nothing but room."""
        blocked = []
        for pod, line in self._queue.in_order():
            verdict, placement = decide(pod, self._inventory, self._settings.profiles)
            reason, lacks_room = verdict.reason, verdict.reason in _LACK_OF_ROOM and not pod.needs_job
            if lacks_room and line.outlook:
                verdict = line.outlook
            if verdict.admits:
                self._queue.remove(pod.key)
                self._releases.add(pod, placement)
                self._admitted[pod.key] = verdict
                self._writes.add(pod.key)
                continue
            self._writes.add_all(line.block(verdict))
            if lacks_room:
                blocked.append((pod, line, reason))
        return blocked

    async def _write(self, pod_uid: str) -> float | None:
        pod = self._cluster.snapshot.pods.get(pod_uid)
        if pod_uid in self._set_aside:
            self._set_aside.remove(pod_uid)
            if pod:
                self._on_pod(pod, pod, pod)
        elif pod and pod.awaits_node:
            if verdict := self._queue.verdict_for(pod_uid):
                await self._cluster.pods.show(pod, verdict)
            elif pod_uid in self._releases:
                return await self._release(pod)
        return None

    async def _release(self, pod: Pod) -> float | None:
        try:
            if pod.claim and pod.gated:
                await create_claim(self._cluster.kube, pod)
        except (Denied, NotServed) as error:
            self._forget(pod.key)
            self._set_aside.add(pod.key)
            await self._cluster.pods.show(pod, Verdict(Reason.CLAIM_REFUSED, f"Its claim was refused: {error}"))
            return _CLAIM_RETRY_SECONDS
        # The condition goes first: written after the release, it would defeat the Binding.
        verdict = self._admitted.get(pod.key) or Verdict(Reason.ADMITTED, "The scheduler may place the pod")
        pod = await self._cluster.pods.show(pod, verdict)
        if pod.gated:
            await self._cluster.pods.ungate(pod)
        return None

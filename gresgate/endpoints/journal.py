"""Recent decisions, read off the caches, so that every replica knows them."""

import asyncio
from collections import deque
from typing import NamedTuple

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.pod import Pod
from gresgate.core.pools.claim import NodePoolClaim

_KEPT = 200


class Decision(NamedTuple):
    at: float
    subject: str
    reason: str
    message: str


class Journal:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.decisions: deque[Decision] = deque(maxlen=_KEPT)  # the latest first

    async def run(self) -> None:
        async with self._snapshot.pods.watching(self._on_pod), self._snapshot.pool_claims.watching(self._on_pool_claim):
            await asyncio.Future()

    def _on_pod(self, pod: Pod, old: Pod | None, _new: Pod | None) -> None:
        if old is None:
            return
        if pod.node and not old.node:
            self._note(str(pod.ref), "Bound", f"to {pod.node}")
        for before, now in ((old.shown, pod.shown), (old.disruption, pod.disruption)):
            if now and now != before:
                self._note(str(pod.ref), *now)

    def _on_pool_claim(self, claim: NodePoolClaim, old: NodePoolClaim | None, _new: NodePoolClaim | None) -> None:
        if old and old.status.message != claim.status.message:
            self._note(claim.key, claim.status.reason, claim.status.message)

    def _note(self, subject: str, reason: str, message: str) -> None:
        self.decisions.appendleft(Decision(self._snapshot.now(), subject, reason, message))

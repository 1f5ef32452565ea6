"""Writes to NodePoolClaims, each by compare-and-swap."""

import asyncio
import logging

from gresgate.cluster import events
from gresgate.cluster.snapshot import Snapshot
from gresgate.core import names
from gresgate.core.pools.claim import ClaimSpec, ClaimStatus, NodePoolClaim
from gresgate.core.reasons import Reason, Verdict
from gresgate.kube import paths
from gresgate.kube.client import Kube

log = logging.getLogger(__name__)

_KIND = {"apiVersion": f"{names.GROUP}/{names.VERSION}", "kind": "NodePoolClaim"}


class PoolClaims:
    def __init__(self, kube: Kube, snapshot: Snapshot) -> None:
        self._kube = kube
        self._snapshot = snapshot
        self._cache = snapshot.pool_claims
        self.counting = asyncio.Lock()  # held from a look at the budget for deletions until the write that it allows

    async def read(self, name: str) -> NodePoolClaim | None:
        claim = await self._kube.find(_path(name), NodePoolClaim)
        return claim and self._cache.absorb(claim)

    async def create(self, name: str, spec: ClaimSpec) -> NodePoolClaim:
        """Creates the NodePoolClaim. Returns once the cache shows it, so that the next look at a cap counts it."""
        body = {**_KIND, "metadata": {"name": name}, "spec": spec}
        claim = await self._kube.create(paths.POOL_CLAIMS, body, NodePoolClaim)
        await self._cache.until_seen(claim)
        return claim

    async def update_spec(self, seen: NodePoolClaim, spec: ClaimSpec) -> NodePoolClaim:
        """Replaces the spec."""
        return self._cache.absorb(await self._kube.swap(_path(seen.key), seen.version, "spec", spec, NodePoolClaim))

    async def update_status(self, seen: NodePoolClaim, status: ClaimStatus) -> NodePoolClaim:
        """Replaces the status, and records an event if its message is new."""
        if status == seen.status:
            return seen
        claim = self._cache.absorb(
            await self._kube.swap(_path(seen.key), seen.version, "status", status, NodePoolClaim)
        )
        if status.reason and status.message != seen.status.message:
            await self.record_event(claim, Verdict(Reason(status.reason), status.message))
        return claim

    async def delete(self, seen: NodePoolClaim) -> None:
        """Deletes the NodePoolClaim."""
        await self._kube.delete(_path(seen.key), uid=seen.metadata.uid, version=seen.version)

    async def record_event(self, claim: NodePoolClaim, verdict: Verdict) -> None:
        log.info("pool %s: %s", claim.key, verdict.message)
        subject = {**_KIND, "name": claim.key, "uid": claim.metadata.uid}
        await events.record(self._kube, subject, verdict, self._snapshot.now(), occasion=claim.status.since)


def _path(name: str) -> str:
    return paths.named(paths.POOL_CLAIMS, name)

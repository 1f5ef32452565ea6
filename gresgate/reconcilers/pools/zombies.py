"""Finds our cloud pools that have no NodePoolClaim, and gives each one.

Watches: nothing. It polls each cloud's list of pools.
Decides: by a pool's name and tags, whether this installation made it.
Writes: a NodePoolClaim. `PoolLifecycle` then collects the pool like any other, with the same checks.
"""

from collections.abc import Mapping

from gresgate.cluster.handles import Cluster
from gresgate.config import Settings
from gresgate.core import names
from gresgate.core.pools.claim import ClaimSpec
from gresgate.core.pools.cloud import CloudState
from gresgate.core.pools.provision import ProviderName
from gresgate.core.reasons import Reason, Verdict
from gresgate.providers.api import Provider
from gresgate.runtime.work import Work


class Zombies:
    def __init__(self, cluster: Cluster, providers: Mapping[ProviderName, Provider], settings: Settings) -> None:
        self._cluster = cluster
        self._providers = providers
        self._settings = settings
        self._work = Work("zombies", self._reconcile, workers=1)

    async def run(self) -> None:
        self._work.add_all(self._providers)
        await self._work.run()

    async def _reconcile(self, provider: ProviderName) -> float:
        claims = self._cluster.pool_claims
        for pool in await self._providers[provider].pools():
            ours = pool.tags.installation == self._settings.installation and pool.name.startswith(names.POOL_PREFIX)
            if ours and pool.state is not CloudState.STOPPING and not self._cluster.snapshot.pool_claims.get(pool.name):
                claim = await claims.create(pool.name, ClaimSpec(provider, pool.tags.gpu_pool))
                await claims.record_event(
                    claim, Verdict(Reason.POOL_FOUND, "The cloud has this pool of ours, which had no NodePoolClaim")
                )
        return self._settings.pools.sweep_seconds

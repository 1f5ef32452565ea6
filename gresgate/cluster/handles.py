"""Bundles the caches and the writers that the extender and the reconcilers work with."""

from contextlib import suppress

from msgspec.structs import replace

from gresgate.cluster.job_cache import JobCache
from gresgate.cluster.ledger import Ledger
from gresgate.cluster.pods import Pods
from gresgate.cluster.pool_claims import PoolClaims
from gresgate.cluster.slurm_map import SlurmMap
from gresgate.cluster.snapshot import Snapshot
from gresgate.config import SlurmSettings
from gresgate.core.slurm.job_spec import JobSpec
from gresgate.kube.client import Kube
from gresgate.runtime.listeners import Listeners
from gresgate.slurm.api import Refused, Slurm


class Cluster:
    def __init__(self, kube: Kube, snapshot: Snapshot | None = None) -> None:
        self.kube = kube
        self.snapshot = snapshot or Snapshot(kube)
        self.pods = Pods(kube, self.snapshot)
        self.ledger = Ledger(kube, self.snapshot)
        self.pool_claims = PoolClaims(kube, self.snapshot)
        self.tenant_changes: Listeners[[str]] = Listeners()  # told the namespace of each, once the settings have it


class SlurmCluster:
    def __init__(self, api: Slurm, snapshot: Snapshot, settings: SlurmSettings, installation: str) -> None:
        self.api = api
        self.settings = settings
        self.installation = installation
        users = [user for tenant in settings.tenants.values() for user in tenant.named_users]
        users += [settings.loans.user] if settings.loans else []
        self.jobs = JobCache(api, snapshot, installation, settings.poll_seconds, users)
        self.map = SlurmMap(api, snapshot, settings.node_poll_seconds)

    async def submit(self, spec: JobSpec, *exclusions: frozenset[str]) -> int:
        """Submits the job with each set of excluded nodes in turn, until Slurm takes it. Raises the last refusal.

        The preferred nodes may all lie outside the job's partition, so a refusal is tried again with the rest.
        """
        self.jobs.ownership.add_user(spec.user)  # which may be new since this term began
        *preferred, last = dict.fromkeys(exclusions)
        for excluded in preferred:
            with suppress(Refused):
                return await self.api.submit(replace(spec, excluded=excluded))
        try:
            return await self.api.submit(replace(spec, excluded=last))
        except Refused:
            self.map.refresh_soon()  # an excluded node may have been deleted
            raise

"""Bundles the caches and the writers that the extender and the reconcilers work with."""

from gresgate.cluster.job_cache import JobCache
from gresgate.cluster.ledger import Ledger
from gresgate.cluster.pods import Pods
from gresgate.cluster.pool_claims import PoolClaims
from gresgate.cluster.slurm_map import SlurmMap
from gresgate.cluster.snapshot import Snapshot
from gresgate.config import SlurmSettings
from gresgate.kube.client import Kube
from gresgate.slurm.api import Slurm


class Cluster:
    def __init__(self, kube: Kube, snapshot: Snapshot | None = None) -> None:
        self.kube = kube
        self.snapshot = snapshot or Snapshot(kube)
        self.pods = Pods(kube, self.snapshot)
        self.ledger = Ledger(kube, self.snapshot)
        self.pool_claims = PoolClaims(kube, self.snapshot)


class SlurmCluster:
    def __init__(self, api: Slurm, snapshot: Snapshot, settings: SlurmSettings, installation: str) -> None:
        self.api = api
        self.settings = settings
        self.installation = installation
        users = (tenant.user for tenant in settings.tenants.values())
        self.jobs = JobCache(api, snapshot, installation, settings.poll_seconds, users)
        self.map = SlurmMap(api, snapshot, settings.node_poll_seconds)

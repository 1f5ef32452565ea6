"""One term of leadership. Each starts from the caches alone, with nothing remembered from an earlier one."""

from collections.abc import Mapping

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.cluster.work import Loop, run_all
from gresgate.config import Settings
from gresgate.core.inventory import Inventory
from gresgate.core.pools.provision import ProviderName
from gresgate.providers.api import Provider
from gresgate.reconcilers.farewell import Farewell
from gresgate.reconcilers.gate import Gate
from gresgate.reconcilers.jobs.grants import Grants
from gresgate.reconcilers.jobs.jobless import JoblessPods
from gresgate.reconcilers.jobs.leaks import Leaks
from gresgate.reconcilers.jobs.node_labels import NodeLabels
from gresgate.reconcilers.jobs.node_states import NodeStates
from gresgate.reconcilers.jobs.orphans import Orphans
from gresgate.reconcilers.jobs.submissions import Submissions
from gresgate.reconcilers.mig.node_records import NodeRecords
from gresgate.reconcilers.mig.slice_users import SliceUsers
from gresgate.reconcilers.mig.sweeper import Sweeper
from gresgate.reconcilers.nominations import Nominations
from gresgate.reconcilers.pools.dedicated import DedicatedPools
from gresgate.reconcilers.pools.lifecycle import PoolLifecycle
from gresgate.reconcilers.pools.shared import SharedPools
from gresgate.reconcilers.pools.totals import PoolTotals
from gresgate.reconcilers.pools.zombies import Zombies
from gresgate.slurm.api import Slurm


async def lead(
    cluster: Cluster, api: Slurm | None, providers: Mapping[ProviderName, Provider], settings: Settings
) -> None:
    await cluster.snapshot.synced()
    slurm = (
        SlurmCluster(api, cluster.snapshot, settings.slurm, settings.installation) if api and settings.slurm else None
    )
    inventory, shared = Inventory(), SharedPools(cluster, providers, settings.installation)
    loops: list[Loop] = [
        Gate(cluster, settings.mig, shared),
        Nominations(cluster, inventory),
        NodeRecords(cluster, slurm.map if slurm else None),
        SliceUsers(cluster),
        Sweeper(cluster),
        PoolTotals(cluster, inventory, providers),
        DedicatedPools(cluster, providers, settings.installation),
        PoolLifecycle(cluster, providers, shared, settings),
        Zombies(cluster, providers, settings),
        Farewell(cluster, slurm, providers.values(), settings.installation),
    ]
    if slurm:
        loops += [
            Submissions(cluster, slurm, inventory),
            Grants(cluster, slurm, inventory),
            Orphans(cluster, slurm),
            Leaks(cluster, slurm),
            NodeStates(cluster, slurm),
            NodeLabels(cluster, slurm),
            JoblessPods(cluster, slurm.settings),
            slurm.board,
            slurm.map,
        ]
    async with cluster.snapshot.feeding(inventory):
        await run_all(*loops)

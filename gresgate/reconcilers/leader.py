"""Starts the reconcilers for one term of leadership.

Each term starts from the caches alone, with nothing remembered from an earlier one.
"""

import asyncio
from collections.abc import Mapping

from gresgate.cluster.handles import Cluster, SlurmCluster
from gresgate.cluster.time_limits import TimeLimits
from gresgate.config import Settings
from gresgate.core.pools.provision import ProviderName
from gresgate.providers.api import Provider
from gresgate.reconcilers.gate import Gate
from gresgate.reconcilers.mig.faulty_gpus import FaultyGpus
from gresgate.reconcilers.mig.node_records import NodeRecords
from gresgate.reconcilers.mig.slice_users import SliceUsers
from gresgate.reconcilers.mig.sweeper import Sweeper
from gresgate.reconcilers.pools.dedicated import DedicatedPools
from gresgate.reconcilers.pools.lifecycle import PoolLifecycle
from gresgate.reconcilers.pools.totals import PoolTotals
from gresgate.reconcilers.pools.zombies import Zombies
from gresgate.reconcilers.slurm.borrowing import Borrowing
from gresgate.reconcilers.slurm.cordon_jobs import CordonJobs
from gresgate.reconcilers.slurm.edits import Edits
from gresgate.reconcilers.slurm.grants import Grants
from gresgate.reconcilers.slurm.jobless import JoblessPods
from gresgate.reconcilers.slurm.leaks import Leaks
from gresgate.reconcilers.slurm.loans import Loans
from gresgate.reconcilers.slurm.node_labels import NodeLabels
from gresgate.reconcilers.slurm.node_states import NodeStates
from gresgate.reconcilers.slurm.orphans import Orphans
from gresgate.reconcilers.slurm.submissions import Submissions
from gresgate.reconcilers.time_limits.replacements import Replacements
from gresgate.reconcilers.time_limits.stops import Stops
from gresgate.reconcilers.uninstall import UninstallReport
from gresgate.runtime.work import Loop, run_all
from gresgate.slurm.api import Slurm


async def lead(
    cluster: Cluster, api: Slurm | None, providers: Mapping[ProviderName, Provider], settings: Settings
) -> None:
    await cluster.snapshot.synced()
    slurm = (
        SlurmCluster(api, cluster.snapshot, settings.slurm, settings.installation) if api and settings.slurm else None
    )
    gate = Gate(cluster, settings.policy._replace(providers=providers.keys()))
    limits = TimeLimits(cluster, slurm)
    loops: list[Loop] = [
        NodeRecords(cluster, slurm.map if slurm else None),
        FaultyGpus(cluster),
        SliceUsers(cluster),
        Sweeper(cluster),
        Stops(cluster, limits),
        Replacements(cluster, limits),
        PoolTotals(cluster, gate.inventory, providers),
        DedicatedPools(cluster, gate, settings),
        PoolLifecycle(cluster, providers, gate, settings),
        Zombies(cluster, providers, settings),
        UninstallReport(cluster, slurm, providers.values(), settings.installation),
    ]
    if slurm:
        loops += [
            Submissions(cluster, slurm, gate, settings.workload_kinds),
            Grants(cluster, slurm, gate),
            Edits(cluster, slurm),
            Orphans(cluster, slurm),
            Leaks(cluster, slurm),
            Borrowing(cluster, slurm, gate),
            Loans(cluster, slurm, gate),
            CordonJobs(cluster, slurm),
            NodeStates(cluster, slurm),
            NodeLabels(cluster, slurm),
            JoblessPods(cluster, slurm.settings, gate),
            slurm.jobs,
            slurm.map,
        ]
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(gate.run())
        await gate.synced.wait()  # so that the gate hears of each change before those who report to it
        await run_all(*loops)

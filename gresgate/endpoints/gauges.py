"""The metrics that are read off the caches at each scrape."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Collection
from itertools import islice

from gresgate import metrics
from gresgate.cluster.snapshot import Snapshot
from gresgate.config import Settings
from gresgate.core.mig.gpu_node import LoanState
from gresgate.core.objects.demand import Demand
from gresgate.core.objects.profiles import parse_profile
from gresgate.core.pools.claim import Phase
from gresgate.core.reasons import Reason
from gresgate.core.report.loans import is_due_back
from gresgate.core.report.shortage import fragmentation
from gresgate.core.report.usage import in_use_by
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.slurm.orphans import HELD
from gresgate.runtime.turns import in_turns

_REASONS = set(Reason)
_MOST_NAMED, _PODS_A_TURN = 100, 2000


async def refresh_gauges(snapshot: Snapshot, inventory: Inventory, settings: Settings) -> None:
    await _count_usage(snapshot)
    waiting: Counter[tuple[str, Demand]] = Counter()
    oldest: dict[str, float] = {}
    for pod in snapshot.waiting:
        reason = pod.shown[0] if pod.shown else Reason.UNSCHEDULABLE if pod.unschedulable else Reason.NOT_SEEN
        if reason in _REASONS:
            waiting[reason, pod.demand] += 1
            oldest[reason] = min(pod.created, oldest.get(reason, pod.created))
    metrics.WAITING_PODS.clear()
    metrics.OLDEST_WAIT.clear()
    for (reason, demand), pods in waiting.items():
        metrics.WAITING_PODS.labels(reason, _profile(demand, settings.mig.profiles)).inc(pods)
        metrics.OLDEST_WAIT.labels(reason).set(snapshot.now() - oldest[reason])

    nodes, phases = inventory.nodes.values(), Counter(claim.status.phase for claim in snapshot.pool_claims)
    metrics.FRAGMENTATION.set(fragmentation(Counter(layout for node in nodes for layout in node.gpus.values())))
    metrics.CLOSED_NODES.set(sum(map(_takes_no_pod, nodes)))
    _count_shared_gpus(inventory)
    metrics.BRAKED_PODS.set(len(snapshot.pods_by_brake[HELD]))
    metrics.TASKS.set(len(asyncio.all_tasks()))
    metrics.PAUSED.set(snapshot.switches.is_paused(snapshot.now()))
    _name_cordoned_gpus(snapshot)
    for phase in Phase:
        metrics.CLOUD_POOLS.labels(phase).set(phases[phase])
    if settings.slurm:
        _name_jobless_pods(snapshot, settings.slurm.exempt_namespaces)


def _takes_no_pod(node: NodeInfo) -> bool:
    return (node.record.spec.carve or node.record.spec.whole_gpus) and bool(node.closed or node.gpu_map.doubt)


def _count_shared_gpus(inventory: Inventory) -> None:
    sharing = (node.record.spec for node in inventory.nodes.values() if not node.record.spec.carve)
    metrics.WHOLE_GPUS.set(sum(allocation.is_whole for spec in sharing for allocation in spec.allocations))
    states = Counter(loan.state for _, loan in inventory.loans())
    for state in LoanState:
        metrics.LOANS.labels(state).set(states[state])
    metrics.LOANS_DUE.clear()
    due = ((loan.job, name) for name, loan in inventory.loans() if is_due_back(loan, inventory.nodes[name].record))
    for job, name in heapq.nsmallest(_MOST_NAMED, due):
        metrics.LOANS_DUE.labels(name, job).set(1)


def _name_cordoned_gpus(snapshot: Snapshot) -> None:
    metrics.CORDONED_GPUS.clear()
    cordons = ((not c.by_fault, record.key, c.index) for record in snapshot.gpu_nodes for c in record.spec.cordons)
    for by_admin, node, index in heapq.nsmallest(_MOST_NAMED, cordons):
        metrics.CORDONED_GPUS.labels(node, index, "admin" if by_admin else "fault").set(1)


async def _count_usage(snapshot: Snapshot) -> None:
    """Exports what is in use now. Prometheus adds it up, so that a restart loses no count."""
    pools = {record.key: record.spec.pool for record in snapshot.gpu_nodes}
    others = (pod for node in snapshot.other_gpu_pods_on for pod in snapshot.other_gpu_pods_on[node])
    like: Counter[tuple[str, Demand, bool, str | None]] = Counter()
    async for pod in in_turns([*snapshot.pods, *others], _PODS_A_TURN):
        if not pod.finished:
            like[pod.ref.namespace, pod.demand, pod.needs_job, pools.get(pod.node, "") if pod.node else None] += 1
    metrics.USAGE.clear()
    for (namespace, demand, has_job, pool), pods in like.items():
        for measure, profile, amount in islice(in_use_by(demand), 1 if pool is None else None):
            labels = namespace, pool or "", profile, str(has_job).lower()
            metrics.USAGE.labels("waiting" if pool is None else measure, *labels).inc(
                pods if pool is None else pods * amount
            )
    metrics.USAGE_IS_CURRENT.labels("caches").set(1)


def _name_jobless_pods(snapshot: Snapshot, exempt: Collection[str]) -> None:
    metrics.JOBLESS_PODS.clear()
    pods = (pod for pod in snapshot.jobless_on_slurm_nodes if pod.ref.namespace not in exempt)
    for pod in heapq.nsmallest(_MOST_NAMED, pods, key=lambda pod: pod.rank):
        metrics.JOBLESS_PODS.labels(pod.ref.namespace, pod.ref.name, pod.node).set(1)


def _profile(demand: Demand, listed: Collection[str]) -> str:
    """Returns the value of the label `profile`. Users can make names up, so only listed ones become labels."""
    if not demand.slices:
        return "tpu" if demand.tpus else "gpu" if demand.gpus else "none"
    largest = max(demand.profiles, key=parse_profile)
    return largest if largest in listed else "other"

"""Builds a `Status` from the caches. It takes turns with other tasks, for it looks at every node."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import replace

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.pod import Pod
from gresgate.core.report import overview
from gresgate.core.report.gpus import HIDDEN, Sightings, full_row
from gresgate.core.report.overview import NodeRow, PoolClaimRow, Use
from gresgate.core.report.slurm_state import Rights, SlurmState
from gresgate.core.report.status import PendingRow, Query, Status, SummaryRow, Totals
from gresgate.core.slurm.jobless import is_slurms
from gresgate.core.slurm.jobs import expected_start
from gresgate.runtime.turns import in_turns

_T = TypeVar("_T")
_BY_NAME = attrgetter("key")


class Overview:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._uses: dict[str, tuple[int, tuple[Use, ...]]] = {}  # by node, with a hash of what they were made from

    async def status(self, query: Query, slurm: SlurmState, rights: Rights) -> Status:
        snapshot, uses = self._snapshot, await self._uses_of_nodes(slurm)
        names = [name for name in sorted(uses) if query.node in ("", name) and query.pool in ("", self._pool_of(name))]
        if (of_nodes := replace(query, namespace="") if query.every_node else query).looks_at_holders:
            names = [name async for name in in_turns(names) if of_nodes.keeps_node(self._row(name, slurm, rights))]
        records = filter(None, map(snapshot.gpu_nodes.get, _page(names, query)))
        has_queue = not (query.node or query.pool)  # what waits has no node yet
        pods = self.visible(snapshot.waiting, query, rights) if has_queue else []
        jobs = [
            job for job in slurm.pending if has_queue and not job.tag and rights.shows_job(job) and query.keeps_job(job)
        ]
        first_pods = heapq.nsmallest((query.page + 1) * query.rows, pods, attrgetter("rank"))
        return Status(
            pools=[overview.pool_row(pool) for pool in sorted(snapshot.pools, key=_BY_NAME)],
            cloud_pools=[
                _masked(overview.pool_claim_row(c), rights) for c in sorted(snapshot.pool_claims, key=_BY_NAME)
            ],
            nodes=[self._row(name, slurm, rights) async for name in in_turns(_page(names, query))],
            queue=[overview.pod_row(pod) for pod in _page(first_pods, query)],
            hidden=[] if rights.namespaces is None else ["the pods of other namespaces"],
            loans=[row for record in records for row in overview.loan_rows(record)],
            pending_jobs=[
                PendingRow(
                    j.label,
                    j.user,
                    j.name,
                    j.asks,
                    j.submit_time,
                    expected_start(j.start_time, snapshot.now()),
                    j.reason,
                )
                for j in _page(jobs, query)
            ],
            summary=self._summary(uses),
            notices=list(_notices(slurm)),
            totals=Totals(len(names), len(pods), len(jobs)),
        )

    @staticmethod
    def visible(pods: Sequence[Pod], query: Query, rights: Rights) -> list[Pod]:
        shown = pods if rights.namespaces is None else [p for p in pods if p.ref.namespace in rights.namespaces]
        return list(filter(query.keeps_pod, shown) if query.looks_at_holders else shown)

    async def _uses_of_nodes(self, slurm: SlurmState) -> dict[str, tuple[Use, ...]]:
        """Returns what each GPU is used for, on each node that has some, should have, or is Slurm's."""
        names = {*(n.name for n in self._snapshot.nodes), *(r.key for r in self._snapshot.gpu_nodes), *slurm.nodes}
        known = {}
        async for name in in_turns(names):
            seen = self._sightings(name, slurm)
            if (entry := self._uses.get(name)) is None or entry[0] != _fingerprint(seen):
                entry = _fingerprint(seen), tuple(gpu.summed_as for gpu in full_row(seen, Rights()).gpus)
            if entry[1] or seen.record or is_slurms(seen.node):
                known[name] = entry
        self._uses = known
        return {name: uses for name, (_, uses) in known.items()}

    def _summary(self, uses: dict[str, tuple[Use, ...]]) -> list[SummaryRow]:
        by_pool: defaultdict[str, list[tuple[Use, ...]]] = defaultdict(list)
        for name, each in uses.items():
            by_pool[self._pool_of(name)].append(each)
        counted = (
            (pool, nodes, Counter(use for each in nodes for use in each)) for pool, nodes in sorted(by_pool.items())
        )
        return [SummaryRow(pool, len(nodes), dict(counts)) for pool, nodes, counts in counted]

    def _pool_of(self, name: str) -> str:
        return record.spec.pool if (record := self._snapshot.gpu_nodes.get(name)) else ""

    def _row(self, name: str, slurm: SlurmState, rights: Rights) -> NodeRow:
        return full_row(self._sightings(name, slurm), rights)

    def _sightings(self, name: str, slurm: SlurmState) -> Sightings:
        snapshot = self._snapshot
        pods = [pod for pod in (*snapshot.pods_on[name], *snapshot.other_gpu_pods_on[name]) if not pod.finished]
        return Sightings(name, snapshot.nodes.get(name), snapshot.gpu_nodes.get(name), pods, slurm.nodes.get(name))


def _fingerprint(seen: Sightings) -> int:
    slurm = seen.slurm and (
        seen.slurm.node,
        seen.slurm.is_complete,
        *((i, j.id) for i, j in seen.slurm.holders.items()),
    )
    return hash(
        (seen.node and seen.node.version, seen.record and seen.record.version, slurm, *(p.key for p in seen.pods))
    )


def _page(rows: Sequence[_T], query: Query) -> Sequence[_T]:
    return rows[query.page * query.rows : (query.page + 1) * query.rows]


def _masked(row: PoolClaimRow, rights: Rights) -> PoolClaimRow:
    """Hides a pool that is another namespace's. Its name and its messages hold that of its workload."""
    is_shown = not row.owner or rights.shows_namespace(row.owner.partition("/")[0])
    return row if is_shown else replace(row, name=HIDDEN, owner=HIDDEN, message="")


def _notices(slurm: SlurmState) -> list[str]:
    unread = f"{slurm.unread} of Slurm's jobs have not been read yet, so ask again" if slurm.unread else ""
    return list(filter(None, (slurm.trouble and f"Slurm's jobs are not shown: {slurm.trouble}", unread)))

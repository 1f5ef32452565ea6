"""What `gresgate status` and the live page ask for, and what they get.

The command asks in a dry run of a StatusReview, which the webhook answers in its refusal. So the API server has
checked who asks, and the asker needs neither a route to the service nor the right to read other people's pods.
"""

import math
from typing import Annotated

from msgspec import Meta, field

from gresgate.core.objects.pod import Pod
from gresgate.core.objects.records import Record, Resource
from gresgate.core.report.overview import GpuRow, LoanRow, NodeRow, PodRow, PoolClaimRow, PoolRow, Use
from gresgate.core.slurm.gpu_jobs import GpuJob

MOST_ROWS = 200


class Query(Record, frozen=True):
    """Which part of the cluster to show. Empty filters keep everything."""

    namespace: str = ""
    user: str = ""
    node: str = ""
    pool: str = ""
    job: int = 0
    text: str = ""  # a part of the name of a node, a pod or a job
    every_node: bool = False  # `namespace` narrows the queue alone
    page: Annotated[int, Meta(ge=0)] = 0
    rows: Annotated[int, Meta(ge=1, le=MOST_ROWS)] = 50

    @property
    def looks_at_holders(self) -> bool:
        return bool(self.namespace or self.user or self.job or self.text)

    def keeps_node(self, row: NodeRow) -> bool:
        is_named = self.text in row.name and not (self.namespace or self.user or self.job)
        return is_named or any(map(self._keeps_gpu, row.gpus))

    def keeps_pod(self, pod: Pod) -> bool:
        user = pod.ticket.user if pod.ticket else pod.user
        return self._keeps(pod.ref.namespace, user, pod.job_in_use, str(pod.ref))

    def keeps_job(self, job: GpuJob) -> bool:
        return self._keeps("", job.user, job.id, job.name)

    def _keeps_gpu(self, gpu: GpuRow) -> bool:
        pods = (self._keeps(row.owner.partition("/")[0], row.user, gpu.job, row.owner) for row in gpu.slices)
        return self._keeps("", gpu.user, gpu.job, gpu.holder) or any(pods)

    def _keeps(self, namespace: str, user: str, job: int | None, name: str) -> bool:
        return (
            self.namespace in ("", namespace) and self.user in ("", user) and self.job in (0, job) and self.text in name
        )


class StatusReview(Resource, frozen=True):
    """A question about who has which GPU, as `gresgate status` asks it. It is answered, and never stored."""

    spec: Query = field(default_factory=Query)


class PendingRow(Record, frozen=True, omit_defaults=False):
    """A GPU job in Slurm's queue that stands for no pod."""

    job: str
    user: str
    name: str
    gpus: int
    submitted: int
    expected_start: int | None
    reason: str


class SummaryRow(Record, frozen=True, omit_defaults=False):
    pool: str  # empty for the nodes that are in none
    nodes: int
    gpus: dict[Use, int]


class Totals(Record, frozen=True, omit_defaults=False):
    """How many rows the filters keep, on all pages."""

    nodes: int = 0
    queue: int = 0
    pending_jobs: int = 0


class Status(Record, frozen=True, omit_defaults=False):
    pools: list[PoolRow]
    cloud_pools: list[PoolClaimRow]
    nodes: list[NodeRow]
    queue: list[PodRow]
    hidden: list[str]  # what the user may not list
    loans: list[LoanRow]
    pending_jobs: list[PendingRow] = []
    summary: list[SummaryRow] = []  # of the whole cluster, whatever the filters
    notices: list[str] = []
    totals: Totals = Totals()


def pages_of(status: Status, query: Query) -> int:
    totals = status.totals
    return max(1, math.ceil(max(totals.nodes, totals.queue, totals.pending_jobs) / query.rows))

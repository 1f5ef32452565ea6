"""Shows pools, nodes, GPUs, loans and the queue, as far as the user's rights reach."""

import asyncio
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gresgate.cluster.cache import Cache
from gresgate.cluster.snapshot import Snapshot
from gresgate.commands.terminal import printable, table
from gresgate.core.objects.records import Record
from gresgate.core.report import overview
from gresgate.core.report.loans import spell_end
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Denied
from gresgate.runtime.work import run_all

_SLOT_WIDTH, _PACE_SECONDS = 10, 0.5
_COLOURS = {1: "green", 2: "cyan", 4: "yellow"}
_USUAL_SLOTS = 8  # the width at which a GPU without MIG is drawn
_UNCARVED = {"Loan": "borrowed from Slurm", "Slurm": "left to Slurm", "Free": "free, whole"}


class Status(Record, frozen=True, omit_defaults=False):
    pools: list[overview.PoolRow]
    cloud_pools: list[overview.PoolClaimRow]
    nodes: list[overview.NodeRow]
    queue: list[overview.PodRow]
    hidden: list[str]  # what the user may not list
    loans: list[overview.LoanRow]


class StatusReader:
    def __init__(self, kube: Kube) -> None:
        self._snapshot = Snapshot(kube)
        self._readable: list[Cache[Any]] = []
        self._hidden: list[str] = []

    async def open(self, namespace: str | None, fallback: str | None) -> None:
        """Lists what the user may read. One who may not list the pods of all namespaces gets those of `fallback`."""
        snapshot = self._snapshot
        for cache in (snapshot.pools, snapshot.pool_claims, snapshot.gpu_nodes, snapshot.nodes):
            try:
                await cache.fill()
                self._readable.append(cache)
            except Denied:
                self._hidden.append(cache.path.rpartition("/")[2])
        try:
            await self._open_pods(namespace)
        except Denied:
            if namespace or not fallback:
                raise
            await self._open_pods(fallback)
            self._hidden.append("the pods of other namespaces")

    def status(self) -> Status:
        snapshot, by_name = self._snapshot, attrgetter("key")
        records = sorted(snapshot.gpu_nodes, key=by_name) if snapshot.nodes in self._readable else []
        return Status(
            [overview.pool_row(pool) for pool in sorted(snapshot.pools, key=by_name)],
            [overview.pool_claim_row(claim) for claim in sorted(snapshot.pool_claims, key=by_name)],
            [overview.node_row(record, snapshot.nodes.get(record.key)) for record in records],
            [overview.pod_row(pod) for pod in sorted(snapshot.waiting, key=attrgetter("rank"))],
            self._hidden,
            [row for record in records for row in overview.loan_rows(record)],
        )

    async def watch(self, show: Callable[[Status], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_all(*self._readable))
            shown = None
            while True:
                if (status := self.status()) != shown:
                    show(shown := status)
                await asyncio.sleep(_PACE_SECONDS)

    async def _open_pods(self, namespace: str | None) -> None:
        pods = self._snapshot.pods
        pods.path = paths.namespaced("v1", namespace, "pods") if namespace else paths.PODS
        await pods.fill()
        self._readable.append(pods)


def drawn(status: Status) -> RenderableType:
    pools = ((p.name, p.nodes, p.gpus, p.free_slices, p.problem) for p in status.pools)
    cloud_pools = ((c.name, c.owner, c.phase, c.message) for c in status.cloud_pools)
    loans = ((n.job, n.node, n.gpu, n.state, n.slices, spell_end(n.end_time or 0), n.note) for n in status.loans)
    queue = ((p.pod, p.asks, _age(time.time() - p.created), p.job, p.reason, p.message) for p in status.queue)
    parts: list[RenderableType | None] = [
        table(("GPUPOOL", "NODES", "GPUS", "FREE SLICES", "PROBLEM"), pools) if status.pools else None,
        table(("CLOUD POOL", "FOR", "PHASE", "PROGRESS"), cloud_pools) if status.cloud_pools else None,
        Text("\n").join(_node(node) for node in status.nodes if node.gpus or node.problem),
        table(("LOAN", "NODE", "GPU", "STATE", "SLICES", "ENDS", "NOTE"), loans) if status.loans else None,
        table(("WAITING", "ASKS", "AGE", "JOB", "REASON", "WHY"), queue) if status.queue else Text("No pod waits."),
        Text(f"You may not list {', '.join(status.hidden)}.", "dim") if status.hidden else None,
    ]
    return Group(*[line for part in parts if part for line in (part, "")][:-1])


def _node(node: overview.NodeRow) -> Text:
    text = Text.assemble((node.name, "bold"), (f" ({node.pool}) ", "dim"), (printable(node.problem), "red"))
    text.append(node.lending, "dim" if node.lends else "red")
    for gpu in node.gpus:
        text.append(f"\n  GPU {gpu.index:<2}").append(_slots(gpu) if gpu.use == "Slices" else _whole(gpu))
        text.append("" if gpu.slurm_index in (None, gpu.index) else f" index {gpu.slurm_index} in Slurm", "dim")
        text.append(f" {printable(gpu.problem)}".rstrip(), "red").append(f" {printable(gpu.fixed)}".rstrip(), "yellow")
    return text


def _slots(gpu: overview.GpuRow) -> Text:
    text, slices, slot = Text(), {piece.start: piece for piece in gpu.slices}, 0
    while slot < gpu.slots:
        piece = slices.get(slot)
        size, style = (piece.size, _COLOURS.get(piece.size, "magenta")) if piece else (1, "dim")
        text.append(f"[{_label(piece, size * _SLOT_WIDTH - 2)}]", style)
        slot += size
    return text


def _whole(gpu: overview.GpuRow) -> Text:
    width = (gpu.slots or _USUAL_SLOTS) * _SLOT_WIDTH - 2
    if gpu.use == "Pod":
        return Text(f"[{_label(gpu.slices[0], width)}]", "blue")
    return Text(f"[{_UNCARVED[gpu.use].center(width)}]", "dim")


def _label(piece: overview.SliceRow | None, width: int) -> str:
    """Fits a slice's owner into `width`. The end of a pod's name is what tells it from its siblings."""
    owner = (piece.owner or piece.state) if piece else "free"
    choices = (
        f"{owner} {piece.profile}" if piece else owner,
        owner,
        owner.rpartition("/")[2],
        f"~{owner[1 - width :]}",
    )
    return next(label for label in choices if len(label) <= width).center(width)


def _age(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{seconds // size:.0f}{unit}" for unit, size in units if seconds >= size), f"{max(seconds, 0):.0f}s")

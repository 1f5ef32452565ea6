"""Draws a `Status` in a terminal."""

import time
from collections.abc import Iterator
from operator import itemgetter

from rich.console import Group, RenderableType
from rich.text import Text

from gresgate.commands.terminal import printable, table
from gresgate.core.report import overview
from gresgate.core.report.loans import spell_end
from gresgate.core.report.status import Status

_SLOT_WIDTH = 10
_COLOURS = {1: "green", 2: "cyan", 4: "yellow"}
_USUAL_SLOTS = 8  # the width at which a GPU without MIG is drawn
_SUMMED: dict[overview.Use, str] = {
    "Free": "FREE",
    "Job": "SLURM JOBS",
    "Pod": "PODS",
    "Slices": "SLICES",
    "Loan": "IDLE LOANS",
    "OutOfService": "OUT OF SERVICE",
    "Slurm": "NOT KNOWN",
}


def drawn(status: Status) -> RenderableType:
    summary = ((s.pool or "(none)", s.nodes, *(s.gpus.get(use, 0) for use in _SUMMED)) for s in status.summary)
    pools = ((p.name, p.nodes, p.gpus, p.free_slices, p.problem) for p in status.pools)
    cloud_pools = ((c.name, c.owner, c.phase, c.message) for c in status.cloud_pools)
    loans = ((n.job, n.node, n.gpu, n.state, n.slices, spell_end(n.end_time or 0), n.note) for n in status.loans)
    queue = [row[1:] for row in sorted(_queue(status), key=itemgetter(0))]
    parts: list[RenderableType | None] = [
        Text("\n".join(map(printable, status.notices)), "yellow"),
        table(("GPUS OF POOL", "NODES", *_SUMMED.values()), summary) if status.summary else None,
        table(("GPUPOOL", "NODES", "GPUS", "FREE SLICES", "PROBLEM"), pools) if status.pools else None,
        table(("CLOUD POOL", "FOR", "PHASE", "PROGRESS"), cloud_pools) if status.cloud_pools else None,
        Text("\n").join(_node(node) for node in status.nodes if node.gpus or node.problem),
        table(("LOAN", "NODE", "GPU", "STATE", "SLICES", "ENDS", "NOTE"), loans) if status.loans else None,
        table(("WAITING", "ASKS", "AGE", "JOB", "REASON", "WHY"), queue) if queue else Text("No pod waits."),
        Text(_left_out(status), "dim"),
        Text(f"You may not list {', '.join(status.hidden)}.", "dim") if status.hidden else None,
    ]
    return Group(*[line for part in parts if part for line in (part, "")][:-1])


def _left_out(status: Status) -> str:
    totals = status.totals
    if totals.nodes <= len(status.nodes):
        return ""
    waiting = totals.queue + totals.pending_jobs - len(status.queue) - len(status.pending_jobs)
    more = f" and {waiting} more that wait" if waiting else ""
    return f"{totals.nodes} nodes{more} are not drawn. Choose some with --pool, --node, --namespace or --user."


def _queue(status: Status) -> Iterator[tuple[object, ...]]:
    """Yields the rows, each after the time by which it is sorted. Pods keep their own order, which is by priority."""
    now, latest = time.time(), 0.0
    for pod in status.queue:
        latest = max(latest, pod.created)
        yield latest, pod.pod, pod.asks, spell_age(now - pod.created), pod.job, pod.reason, pod.message
    for job in status.pending_jobs:
        start = f"Slurm expects it to start at {spell_end(job.expected_start)}" if job.expected_start else ""
        who, age = f"{job.user}: {job.name}", spell_age(now - job.submitted)
        yield job.submitted, who, f"{job.gpus} x GPU", age, job.job, job.reason, start


def _node(node: overview.NodeRow) -> Text:
    text = Text.assemble((node.name, "bold"), (f" ({node.pool}) " if node.pool else " ", "dim"))
    text.append(printable(node.problem), "red").append(
        " " * bool(node.problem) + node.lending, "dim" if node.lends else "red"
    )
    for gpu in node.gpus:
        text.append(f"\n  GPU {gpu.index:<2}").append(_slots(gpu) if gpu.use == "Slices" else _whole(gpu))
        text.append("" if gpu.slurm_index in (None, gpu.index) else f" index {gpu.slurm_index} in Slurm", "dim")
        text.append(f" {printable(gpu.problem)}".rstrip(), "red").append(f" {printable(gpu.fixed)}".rstrip(), "yellow")
        for line in _footnotes(gpu, node):
            text.append(f"\n{'':8}{printable(line)}", "dim")
    return text


def _footnotes(gpu: overview.GpuRow, node: overview.NodeRow) -> Iterator[str]:
    if gpu.note not in ("", node.problem):
        yield gpu.note
    if gpu.reserved_for:
        yield f"reserved for {gpu.reserved_for}"
    for piece in gpu.slices:
        if piece.owner not in _label(piece, (piece.size or _USUAL_SLOTS) * _SLOT_WIDTH - 2):
            yield f"slot {piece.start}: {piece.owner}"


def _slots(gpu: overview.GpuRow) -> Text:
    text, slices, slot = Text(), {piece.start: piece for piece in gpu.slices}, 0
    while slot < gpu.slots:
        piece = slices.get(slot)
        size, style = (piece.size, _COLOURS.get(piece.size, "magenta")) if piece else (1, "dim")
        is_drawn = piece or slot in gpu.free_slots
        text.append(f"[{_label(piece, size * _SLOT_WIDTH - 2)}]" if is_drawn else " " * _SLOT_WIDTH, style)
        slot += max(size, 1)
    return text


def _whole(gpu: overview.GpuRow) -> Text:
    width = (gpu.slots or _USUAL_SLOTS) * _SLOT_WIDTH - 2
    if gpu.use == "Pod":
        return Text(f"[{_label(gpu.slices[0], width)}]", "blue")
    style = {"Job": "magenta", "OutOfService": "red"}.get(gpu.use, "dim")
    return Text(f"[{printable(gpu.in_words).center(width)}]", style)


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


def spell_age(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{seconds // size:.0f}{unit}" for unit, size in units if seconds >= size), f"{max(seconds, 0):.0f}s")

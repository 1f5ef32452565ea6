"""Compares the three sets of rules on one trace. The two that carve fixed nodes get their best split, in hindsight."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from rich.console import Console, Group
from rich.progress import track
from rich.table import Table

from gresgate.bench.share.replay import Outcome, Rules, Site, TooMuchWaiting, replay
from gresgate.bench.share.trace import MODEL, SBATCH, Request, Trace
from gresgate.core.errors import Invalid
from gresgate.core.mig.geometry import layout_of
from gresgate.core.mig.packing import can_pack

_TITLES = {
    "by_node": "by node (device plugin)",
    "by_gpu": "by GPU (wholeGpus: Agent)",
    "on_demand": "on demand (mig: OnDemand)",
}
_KINDS = {"sbatch_jobs": "sbatch jobs", "whole_gpu_pods": "whole-GPU pods", "slice_pods": "slice pods"}
_CAUSES = {
    "too_large": "that could never fit; see --nodes and --gpus-per-node",
    "no_gpus": "without GPUs",
    "never_ran": "that never ran",
    "still_running": "that had not ended",
    "listed_twice": "that were listed before",
    "loan": "of gresgate's own loans",
}


def measure(trace: Trace, site: Site) -> dict[str, Any]:
    requests = sorted(request for request in trace.requests if _fits(request, site))
    skipped = Counter(trace.skipped) + Counter(too_large=len(trace.requests) - len(requests))
    if not requests:
        raise Invalid(f"no request of the trace fits {site.nodes} node(s) of {site.gpus_per_node} GPUs")
    contenders: dict[str, Callable[[], tuple[int | None, Outcome]]] = {
        "by_node": lambda: best_split(requests, site, isolated=True),
        "by_gpu": lambda: best_split(requests, site, isolated=False),
        "on_demand": lambda: (None, replay(requests, site, Rules(None))),
    }
    names = track(contenders, "Replaying", console=Console(stderr=True), transient=True)
    results = {name: contenders[name]() for name in names}

    def for_each(figure: Callable[[list[float]], float], kind: str = "") -> dict[str, float]:
        return {
            name: figure([wait for request, wait in outcome.waits if kind in ("", _kind(request))])
            for name, (_, outcome) in results.items()
        }

    kinds = Counter(map(_kind, requests))
    return {
        "mean_wait_seconds": for_each(fmean),
        "share_waiting": for_each(lambda waits: fmean(wait > 0 for wait in waits)),
        "p99_wait_seconds": for_each(lambda waits: sorted(waits)[math.ceil(0.99 * len(waits)) - 1]),
        "mean_wait_seconds_of": {kind: for_each(fmean, kind) for kind in _KINDS if kinds[kind]},
        "carved_nodes": {name: carved for name, (carved, _) in results.items() if carved is not None},
        "loans": results["on_demand"][1].loans,
        "requests": len(requests),
        "requests_of": {kind: kinds[kind] for kind in _KINDS},
        "skipped": dict(sorted(skipped.items())),
        **site._asdict(),
    }


def best_split(requests: Sequence[Request], site: Site, isolated: bool) -> tuple[int | None, Outcome]:
    """Tries every number of carved nodes that serves all requests. If none does, each slice takes a whole GPU.

    The two parts of a split never meet, so each is replayed alone, and only until the split has lost.
    """
    whole, sliced = [r for r in requests if r.gpus], [r for r in requests if r.slices]
    most = site.nodes - max((request.nodes for request in whole), default=0)
    if not (most and sliced):
        return 0, replay([_uncarved(request, site) for request in requests], site, Rules(0, isolated))
    likely = site.nodes * _work(sliced) / (_work(requests) or 1)
    to_beat = math.inf
    for carved in sorted(range(1, most + 1), key=lambda carved: abs(carved - likely)):
        crowded, roomy = (sliced, whole) if carved < likely else (whole, sliced)
        with suppress(TooMuchWaiting):
            first = replay(crowded, site, Rules(carved, isolated), to_beat)
            second = replay(roomy, site, Rules(carved, isolated), to_beat - first.total)
            best = carved, Outcome(first.waits + second.waits, 0)
            to_beat = best[1].total
    return best


def _work(requests: Sequence[Request]) -> float:
    return sum(request.size * request.seconds for request in requests)


def _uncarved(request: Request, site: Site) -> Request:
    return request._replace(gpus=request.gpus or min(len(request.slices), site.gpus_per_node))


def _fits(request: Request, site: Site) -> bool:
    if request.slices:
        return can_pack((layout_of(MODEL),) * site.gpus_per_node, request.slices)
    return request.gpus <= site.gpus_per_node and request.nodes <= site.nodes


def _kind(request: Request) -> str:
    return "slice_pods" if request.slices else "sbatch_jobs" if request.source == SBATCH else "whole_gpu_pods"


def table(report: dict[str, Any]) -> Group:
    kinds = report["mean_wait_seconds_of"]
    result = Table("rules")
    for heading in ("carved nodes", "requests that wait", "mean wait", *map(_KINDS.get, kinds), "p99 wait"):
        result.add_column(heading or "", justify="right")
    for name, title in _TITLES.items():
        waits = (report["mean_wait_seconds"], *kinds.values(), report["p99_wait_seconds"])
        carved = report["carved_nodes"].get(name, f"{report['loans']:,} loans")
        result.add_row(
            title, str(carved), f"{report['share_waiting'][name]:.1%}", *(f"{w[name]:,.0f} s" for w in waits)
        )
    counts = ", ".join(f"{report['requests_of'][kind]:,} {words}" for kind, words in _KINDS.items())
    return Group(f"On {report['nodes']} node(s) of {report['gpus_per_node']} H100s: {counts}", result, *_notes(report))


def _notes(report: dict[str, Any]) -> list[str]:
    notes = [f"Skipped: {count:,} {_CAUSES[cause]}" for cause, count in report["skipped"].items()]
    if report["requests_of"]["slice_pods"] and not report["carved_nodes"]["by_gpu"]:
        notes.append("No node can be spared for carving, so under the first two rules each slice takes a whole GPU.")
    if not report["requests_of"]["whole_gpu_pods"]:
        notes.append("No pod asks for whole GPUs, so the first two rules are alike. For sacct's output, see --tenant.")
    return notes

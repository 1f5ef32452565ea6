"""Reads which GPUs a job holds. A wrong index would give a pod someone else's GPU, so any doubt gives no indices."""

import re
from collections.abc import Sequence

_MOST_GPUS = 1024  # on one node
_ITEM = r"[^,()]+(?:\([^()]*\))?"
_ITEMS = re.compile(rf"{_ITEM}(?:,{_ITEM})*+")
_GPUS = re.compile(r"gpu(?::[^:()]+)?:([0-9]{1,4})\(IDX:([^()]*)\)")
_SPAN = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


def gpus_by_node(nodes: Sequence[str], details: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Pairs a job's nodes, in Slurm's own order, with its `gres_detail`. A node without certain indices is left out."""
    if len(nodes) != len(details):
        return {}
    return {node: indices for node, detail in zip(nodes, details, strict=True) if (indices := _in_detail(detail))}


def _in_detail(detail: str) -> tuple[int, ...]:
    """Reads an entry like gpu:h100:3(IDX:0-1,3),mig(CNT:1), if the counts and indices of its GPUs all add up."""
    found: list[int] = []
    for item in re.findall(_ITEM, detail) if _ITEMS.fullmatch(detail) else ():
        if re.split(r"[:(]", item)[0] != "gpu":
            continue
        if not (gpus := _GPUS.fullmatch(item)) or len(indices := _expand(gpus[2])) != int(gpus[1]):
            return ()
        found += indices
    return tuple(sorted(found)) if len(set(found)) == len(found) else ()


def _expand(spans: str) -> list[int]:
    indices: list[int] = []
    for span in spans.split(","):
        if not (ends := _SPAN.fullmatch(span)) or len(indices) > _MOST_GPUS:
            return []
        if not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            return []
        indices += numbers
    return indices

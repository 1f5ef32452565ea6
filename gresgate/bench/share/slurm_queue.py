"""A model of how Slurm grants whole GPUs, to sbatch jobs, pods' jobs and loans alike.

Whatever fits starts at once, oldest first, on the lowest free GPUs of its nodes. There are no CPUs, priorities, time
limits or preemption, and nothing is kept free for a large job. Real Slurm tends to the first node that has room for a
job that names a count of tasks, and to the fullest for one that does not. The model does either, for all jobs alike.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Shape(NamedTuple):
    """What a job asks for. While one job does not fit, no younger one of its shape is looked at."""

    gpus: int
    nodes: int = 1
    source: str = ""  # jobs share a node only if theirs are equal
    excluded: frozenset[str] = frozenset()


class SlurmQueue:
    """Knows jobs by number. The lower one is the older."""

    def __init__(self, nodes: Iterable[str], gpus_per_node: int, fullest_first: bool) -> None:
        self.held: dict[int, dict[str, list[int]]] = {}  # by running job and node: the indices of its GPUs
        self._gpus_per_node = gpus_per_node
        self._fullest_first = fullest_first
        self._free = {node: list(range(gpus_per_node)) for node in nodes}
        self._source_on: dict[str, str] = {}
        self._pending: defaultdict[Shape, list[int]] = defaultdict(list)

    def submit(self, job: int, shape: Shape) -> None:
        insort(self._pending[shape], job)

    def withdraw(self, job: int, shape: Shape) -> None:
        self._pending[shape].remove(job)
        if not self._pending[shape]:
            del self._pending[shape]

    def end(self, job: int) -> None:
        for node, gpus in self.held.pop(job).items():
            self._free[node] = sorted(self._free[node] + gpus)

    def start_what_fits(self) -> list[int]:
        started, hopeful = [], set(self._pending)
        while hopeful:
            shape = min(hopeful, key=lambda shape: self._pending[shape][0])
            nodes = self._with_room(shape)[: shape.nodes]
            if len(nodes) == shape.nodes:
                started.append(job := self._pending[shape][0])
                self.withdraw(job, shape)
                self.held[job] = {node: self._take(node, shape) for node in nodes}
            if len(nodes) < shape.nodes or shape not in self._pending:
                hopeful.remove(shape)
        return started

    def _with_room(self, shape: Shape) -> list[str]:
        nodes = [
            node
            for node, free in self._free.items()
            if len(free) >= shape.gpus
            and (len(free) == self._gpus_per_node or self._source_on[node] == shape.source)
            and node not in shape.excluded
        ]
        return sorted(nodes, key=lambda node: len(self._free[node])) if self._fullest_first else nodes

    def _take(self, node: str, shape: Shape) -> list[int]:
        taken, self._free[node] = self._free[node][: shape.gpus], self._free[node][shape.gpus :]
        self._source_on[node] = shape.source
        return taken

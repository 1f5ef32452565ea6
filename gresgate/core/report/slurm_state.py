"""Slurm's side of a view, and what of both sides the asker may see."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gresgate.core.slurm.gpu_jobs import GpuJob
from gresgate.core.slurm.nodes import NodeMap, SlurmNode


class OnSlurmNode(NamedTuple):
    node: SlurmNode
    holders: Mapping[int, GpuJob]  # by Slurm's index
    is_complete: bool  # so a GPU without a holder is free


class SlurmState(NamedTuple):
    nodes: Mapping[str, OnSlurmNode] = {}  # by their name in Kubernetes, or else by Slurm's
    pending: Sequence[GpuJob] = ()
    are_public: bool = False  # PrivateData does not hide the jobs
    unread: int = 0
    trouble: str = ""

    @classmethod
    def of(cls, nodes: NodeMap, jobs: Iterable[GpuJob], are_public: bool, unread: int) -> "SlurmState":
        holders: defaultdict[str, dict[int, GpuJob]] = defaultdict(dict)
        pending = []
        for job in jobs:
            pending += [job] * job.is_pending
            for name, indices in job.gpus.items():
                holders[name] |= dict.fromkeys(indices, job)
        by_name = {
            peer.name if (peer := nodes.nodes.get(name)) else name: OnSlurmNode(node, holders[name], not unread)
            for name, node in nodes.slurm_nodes.items()
        }
        return cls(by_name, sorted(pending, key=lambda job: (job.submit_time, job.id)), are_public, unread)


class Rights(NamedTuple):
    """Whose names the asker may see. None stands for everybody's."""

    namespaces: Collection[str] | None = None
    slurm_users: Collection[str] | None = None

    def shows_namespace(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces

    def shows_job(self, job: GpuJob) -> bool:
        return self.slurm_users is None or job.user in self.slurm_users

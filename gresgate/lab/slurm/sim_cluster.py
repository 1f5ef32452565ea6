"""A small Slurm: first come first served with backfill, one task a node, time limits and KillWait."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from gresgate.core.objects.gres import Gres
from gresgate.lab.plan import KILL_WAIT_SECONDS
from gresgate.lab.slurm.inventory import CPUS, MEBIBYTES, PARTITIONS
from gresgate.slurm.placeholder import exit_signals

_MIN_JOB_AGE = 300
_EXIT_CODES = {frozenset(exit_signals(code)): code for code in range(256)}


class Rejected(Exception):
    def __init__(self, number: int, text: str) -> None:
        super().__init__(text)
        self.number = number


@dataclass
class SimNode:
    name: str
    gres: Gres
    reason: str = ""

    @property
    def capacity(self) -> Counter[str]:
        return Counter({"cpu": CPUS, "memory": MEBIBYTES, self.gres.name: self.gres.units})


@dataclass
class SimJob:
    user: str
    name: str = ""
    comment: str = ""
    partition: str = "k8s"
    node_count: int = 1
    cpus: int = 1
    mebibytes: int = 0
    gres: tuple[Gres, ...] = ()
    shared: str = ""
    minutes: int = 0
    excluded: set[str] = field(default_factory=set)
    command: str = ""

    id: int = 0
    submitted: float = 0
    priority: int = 1  # 0 holds it
    state: str = "PENDING"
    nodes: list[str] = field(default_factory=list)
    restarts: int = 0
    started: float = 0
    ends: float = 0
    held_until: float = 0
    told_to_leave: bool = False
    signals: set[int] = field(default_factory=set)
    exit_code: int = 0
    preempted: float = 0

    @property
    def needs(self) -> Counter[str]:
        return Counter({"cpu": self.cpus, "memory": self.mebibytes, **{item.name: item.units for item in self.gres}})

    @property
    def over(self) -> bool:
        return self.state not in ("PENDING", "RUNNING", "SUSPENDED")

    def suits(self, node: SimNode) -> bool:
        types_match = all(item.type in ("", node.gres.type) for item in self.gres)
        return node.name not in self.excluded and types_match and self.needs <= node.capacity

    def shuns(self, other: "SimJob") -> bool:
        return self.shared == "none" or (self.shared == "user" and self.user != other.user)


class SimCluster:
    def __init__(self, nodes: list[SimNode], now: Callable[[], float] = time.time) -> None:
        self._now = now
        self.nodes = {node.name: node for node in nodes}
        self.jobs: dict[int, SimJob] = {}
        self._last_id = 0

    def submit(self, job: SimJob) -> int:
        if not PARTITIONS.keys() >= set(job.partition.split(",")):
            raise Rejected(2000, "Invalid partition name specified")
        if any(item.name not in ("gpu", "mig") for item in job.gres):
            raise Rejected(2072, "Invalid generic resource (gres) specification")
        self.check_names(job.excluded)
        if sum(map(job.suits, self.nodes.values())) < job.node_count:
            raise Rejected(2014, "Requested node configuration is not available")
        job.id = self._last_id = self._last_id + 1
        job.submitted = self._now()
        self.jobs[job.id] = job
        return job.id

    def check_names(self, names: set[str]) -> None:
        if not self.nodes.keys() >= names:
            raise Rejected(2018, "Invalid node name specified")

    def job(self, job_id: int) -> SimJob:
        if job_id not in self.jobs:
            raise Rejected(2017, "Invalid job id specified")
        return self.jobs[job_id]

    def end(self, job: SimJob, state: str) -> None:
        if job.state in ("RUNNING", "SUSPENDED") and not job.told_to_leave:
            job.held_until = self._now() + KILL_WAIT_SECONDS
        job.state, job.ends = state, self._now()

    def signal(self, job: SimJob, number: int) -> None:
        """Does what the placeholder's script does with the digits of an exit code."""
        job.signals.add(number)
        if (exit_code := _EXIT_CODES.get(frozenset(job.signals))) is not None:
            job.told_to_leave, job.exit_code = True, exit_code
            self.end(job, "FAILED" if exit_code else "COMPLETED")

    def is_completing(self, job: SimJob) -> bool:
        return self._now() < job.held_until

    def states_of(self, job: SimJob) -> tuple[str, ...]:
        return (job.state, "COMPLETING") if self.is_completing(job) else (job.state,)

    def wipe(self) -> None:
        self.jobs, self._last_id = {}, 0

    def holders(self) -> dict[str, list[SimJob]]:
        holders: dict[str, list[SimJob]] = {name: [] for name in self.nodes}
        for job in self.jobs.values():
            for name in job.nodes if self.is_completing(job) or not (job.over or job.state == "PENDING") else ():
                holders[name].append(job)
        return holders

    def tick(self) -> None:
        now = self._now()
        for job in list(self.jobs.values()):
            if job.state == "RUNNING" and job.ends and now > job.ends:
                self.end(job, "TIMEOUT")
            elif job.over and job.ends and now > job.ends + _MIN_JOB_AGE:
                del self.jobs[job.id]
        holders, blocked = self.holders(), set()
        for job in self.jobs.values():
            kind = (job.user, job.node_count, job.cpus, job.mebibytes, job.gres, job.shared, frozenset(job.excluded))
            if job.state == "PENDING" and job.priority and kind not in blocked and not self._start(job, holders):
                blocked.add(kind)

    def _start(self, job: SimJob, holders: dict[str, list[SimJob]]) -> bool:
        free = [node.name for node in self.nodes.values() if _has_room(node, holders[node.name], job)][: job.node_count]
        if len(free) < job.node_count:
            return False
        job.state, job.nodes, job.started = "RUNNING", free, self._now()
        job.ends = job.started + job.minutes * 60 if job.minutes else 0
        for name in free:
            holders[name].append(job)
        return True


def _has_room(node: SimNode, holders: list[SimJob], job: SimJob) -> bool:
    if node.reason or not job.suits(node) or any(job.shuns(other) or other.shuns(job) for other in holders):
        return False
    return sum((other.needs for other in holders), job.needs) <= node.capacity

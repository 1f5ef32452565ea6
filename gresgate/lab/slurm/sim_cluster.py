"""A small Slurm: first come first served with backfill, one task a node, time limits, preemption and Epilogs."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, islice

from gresgate.core.durations import UNLIMITED
from gresgate.core.objects.gres import Gres
from gresgate.lab.plan import KILL_WAIT_SECONDS
from gresgate.lab.slurm.inventory import CPUS, GRACE_SECONDS, MEBIBYTES, PARTITIONS
from gresgate.slurm.placeholder import exit_signals

Poll = Callable[[], int | None]  # gives a program's exit code, or None while it runs

_MIN_JOB_AGE = 300
_YEAR = 365 * 86400
_EXIT_CODES = {frozenset(exit_signals(code)): code for code in range(256)}


class Rejected(Exception):
    def __init__(self, number: int, text: str) -> None:
        super().__init__(text)
        self.number = number


@dataclass
class SimNode:
    name: str
    gres: tuple[Gres, ...]
    reason: str = ""
    epilog: Callable[[int], Poll] | None = None  # starts it for a job id
    slurmd_start_time: int = 0
    powered: bool = True

    @property
    def capacity(self) -> Counter[str]:
        return Counter({"cpu": CPUS, "memory": MEBIBYTES, **{item.name: item.units for item in self.gres}})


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
    minutes: float = 0
    excluded: set[str] = field(default_factory=set)
    command: str = ""
    trivial: bool = False  # its script exits at once

    id: int = 0
    submitted: float = 0
    priority: int = 1  # 0 holds it
    state: str = "PENDING"
    nodes: list[str] = field(default_factory=list)
    gpus: dict[str, tuple[int, ...]] = field(default_factory=dict)
    epilogs: dict[str, Poll | None] = field(default_factory=dict)  # by node; None until it begins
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

    @property
    def started_and_not_over(self) -> bool:
        return self.state in ("RUNNING", "SUSPENDED")

    def suits(self, node: SimNode) -> bool:
        types_match = all(item.type in ("", *(own.type for own in node.gres)) for item in self.gres)
        return node.name not in self.excluded and types_match and self.needs <= node.capacity

    def shuns(self, other: "SimJob") -> bool:
        return self.shared == "none" or (self.shared == "user" and self.user != other.user)


class SimCluster:
    def __init__(self, nodes: list[SimNode], now: Callable[[], float] = time.time) -> None:
        self._now = now
        self.nodes = {node.name: node for node in nodes}
        self.jobs: dict[int, SimJob] = {}
        self._last_id = 0
        self.reconfigure()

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
        if job.started_and_not_over:
            job.held_until = 0 if job.told_to_leave else self._now() + KILL_WAIT_SECONDS
            job.epilogs = dict.fromkeys(name for name in job.nodes if self.nodes[name].epilog)
        job.state, job.ends = state, self._now()

    def set_time_limit(self, job: SimJob, minutes: float, is_admin: bool) -> None:
        """Sets the limit, where 0 is none. Only an admin may lengthen that of a job which has started."""
        if job.over:
            raise Rejected(2021, "Job/step already completing or completed")
        if job.started_and_not_over:
            if (minutes or UNLIMITED) > (job.minutes or UNLIMITED) and not is_admin:
                raise Rejected(2002, "Access/permission denied")
            job.ends = 0 if minutes in (0, UNLIMITED) else job.started + minutes * 60
        job.minutes = minutes

    def requeue(self, job: SimJob) -> None:
        self.end(job, "PENDING")
        job.restarts, job.ends, job.preempted, job.told_to_leave = job.restarts + 1, 0, 0, False

    def preempt(self, job: SimJob) -> None:
        if job.partition == "requeue":
            self.requeue(job)
        elif job.partition != "grace":
            self.end(job, "PREEMPTED")
        elif not job.preempted:
            job.preempted, job.ends = self._now(), self._now() + GRACE_SECONDS

    def reconfigure(self) -> None:
        for node in self.nodes.values():
            self._start_slurmd(node)

    def power_off(self, name: str) -> None:
        """Silences a node. Its jobs stay as they are until it is back, and then their Epilogs begin afresh."""
        self.nodes[name].powered = False
        for job in self.jobs.values():
            if name in job.epilogs:
                job.epilogs[name] = None

    def power_on(self, name: str, requeue: bool = False) -> None:
        self.nodes[name].powered = True
        self._start_slurmd(self.nodes[name])
        for job in self.jobs.values():
            if job.started_and_not_over and name in job.nodes:
                job.told_to_leave = True
                self.requeue(job) if requeue else self.end(job, "NODE_FAIL")

    def signal(self, job: SimJob, number: int) -> None:
        """Does what the placeholder's script does with the digits of an exit code."""
        job.signals.add(number)
        if (exit_code := _EXIT_CODES.get(frozenset(job.signals))) is not None:
            job.told_to_leave, job.exit_code = True, exit_code
            self.end(job, "FAILED" if exit_code else "COMPLETED")

    def is_completing(self, job: SimJob) -> bool:
        return bool(job.epilogs) or self._now() < job.held_until

    def states_of(self, job: SimJob) -> tuple[str, ...]:
        return (job.state, "COMPLETING") if self.is_completing(job) else (job.state,)

    def gpus_of(self, job: SimJob) -> dict[str, tuple[int, ...]]:
        """Returns the indices as Slurm reports them, which it stops doing before the job has let go of them."""
        return job.gpus if job.started_and_not_over else {}

    def end_time_of(self, job: SimJob) -> int:
        return int(job.started + _YEAR if job.started_and_not_over and not job.ends else job.ends)

    def wipe(self) -> None:
        self.jobs, self._last_id = {}, 0

    def holders(self) -> dict[str, list[SimJob]]:
        holders: dict[str, list[SimJob]] = {name: [] for name in self.nodes}
        now = self._now()
        for job in self.jobs.values():
            for name in job.nodes if now < job.held_until or not (job.over or job.state == "PENDING") else job.epilogs:
                holders[name].append(job)
        return holders

    def gpu_holders(self, name: str) -> dict[int, SimJob]:
        return _by_index(name, self.holders()[name])

    def tick(self) -> None:
        now = self._now()
        for job in list(self.jobs.values()):
            if job.state == "RUNNING" and job.ends and now > job.ends:
                self.end(job, "PREEMPTED" if job.preempted else "TIMEOUT")
            elif job.over and job.ends and now > job.ends + _MIN_JOB_AGE and not job.epilogs:
                del self.jobs[job.id]
            if job.epilogs and now >= job.held_until:
                self._run_epilogs(job)
        waiting = [job for job in self.jobs.values() if job.state == "PENDING" and job.priority]
        if waiting:
            self._schedule(sorted(waiting, key=lambda job: job.partition != "high"))

    def _start_slurmd(self, node: SimNode) -> None:
        node.slurmd_start_time = max(int(self._now()), 1)

    def _run_epilogs(self, job: SimJob) -> None:
        for name, poll in list(job.epilogs.items()):
            node = self.nodes[name]
            if not node.powered:
                continue
            poll = job.epilogs[name] = poll or (node.epilog(job.id) if node.epilog else lambda: 0)
            if (exit_code := poll()) is not None:
                del job.epilogs[name]
                node.reason = "Epilog error" if exit_code else node.reason

    def _schedule(self, waiting: list[SimJob]) -> None:
        holders, blocked = self.holders(), set()
        for job in waiting:
            kind = (job.user, job.node_count, job.cpus, job.mebibytes, job.gres, job.shared, frozenset(job.excluded))
            if kind in blocked or self.is_completing(job) or self._start(job, holders):
                continue
            blocked.add(kind)
            if job.partition == "high":
                self._make_room(job, holders)

    def _start(self, job: SimJob, holders: dict[str, list[SimJob]]) -> bool:
        free = [
            name
            for name, node in self.nodes.items()
            if _has_room(node, holders[name], job) and not any(name in other.epilogs for other in holders[name])
        ][: job.node_count]
        if len(free) < job.node_count:
            return False
        job.state, job.nodes, job.started = "RUNNING", free, self._now()
        job.ends = 0 if job.minutes in (0, UNLIMITED) else job.started + job.minutes * 60
        wanted = job.needs["gpu"]
        job.gpus = {name: _lowest_free(wanted, _by_index(name, holders[name])) for name in free if wanted}
        for name in free:
            holders[name].append(job)
        if job.trivial:
            job.told_to_leave = True
            self.end(job, "COMPLETED")
        return True

    def _make_room(self, job: SimJob, holders: dict[str, list[SimJob]]) -> None:
        """Preempts the youngest jobs of the other partitions, if that lets the job start."""
        choices = (_victims(node, holders[name], job) for name, node in self.nodes.items())
        chosen = sorted((victims for victims in choices if victims is not None), key=len)[: job.node_count]
        for victims in chosen if len(chosen) == job.node_count else ():
            for victim in victims:
                if victim.state == "RUNNING":
                    self.preempt(victim)


def _has_room(node: SimNode, holders: list[SimJob], job: SimJob) -> bool:
    if node.reason or not node.powered or not job.suits(node):
        return False
    if any(job.shuns(other) or other.shuns(job) for other in holders):
        return False
    return sum((other.needs for other in holders), job.needs) <= node.capacity


def _victims(node: SimNode, holders: list[SimJob], job: SimJob) -> list[SimJob] | None:
    """Returns the jobs that must leave the node for this one, or None if even all that may be preempted do not do."""
    staying = [other for other in holders if other.started_and_not_over and other.partition == "high"]
    if not _has_room(node, staying, job):
        return None
    victims: list[SimJob] = []
    for other in holders:
        if other.started_and_not_over and other.partition != "high":
            (staying if _has_room(node, [*staying, other], job) else victims).append(other)
    return victims


def _by_index(name: str, holders: list[SimJob]) -> dict[int, SimJob]:
    return {index: job for job in holders for index in job.gpus.get(name, ())}


def _lowest_free(wanted: int, taken: dict[int, SimJob]) -> tuple[int, ...]:
    return tuple(islice((index for index in count() if index not in taken), wanted))

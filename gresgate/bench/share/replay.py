"""Replays requests in virtual time. Slurm's model grants whole GPUs, and the production planner decides the rest."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.bench.share.planner import Planner
from gresgate.bench.share.slurm_queue import Shape, SlurmQueue
from gresgate.bench.share.trace import Request
from gresgate.core.mig.gpu_node import LoanState
from gresgate.core.scheduling.loan_requests import excluded_for, pair_up
from gresgate.core.scheduling.plan import LoanRequest, Plan
from gresgate.core.slurm.jobs import Job
from gresgate.core.slurm.loan_settings import LoanSettings


class Site(NamedTuple):
    nodes: int
    gpus_per_node: int
    idle_seconds: float
    switch_seconds: float  # from a loan's start to its first slice, and from giving it back to the GPU being free
    node_choice: str  # Slurm's: "first" or "fullest"


class Rules(NamedTuple):
    carved: int | None  # so many nodes hold slices and nothing else. None stands for `mig: OnDemand`.
    isolated: bool = False  # a node serves the whole-GPU work of one source at a time


class Outcome(NamedTuple):
    waits: list[tuple[Request, float]]
    loans: int

    @property
    def total(self) -> float:
        return math.fsum(wait for _, wait in self.waits)


class TooMuchWaiting(Exception):
    """The requests have waited as long in all as the replay was to beat."""


def replay(requests: Sequence[Request], site: Site, rules: Rules, to_beat: float = math.inf) -> Outcome:
    """Takes requests in order of arrival. Each must fit the empty cluster."""
    run = _Replay(site, rules, to_beat)
    for request in requests:
        run.arrive(request)
    run.finish()
    return Outcome(run.waits, run.loans)


class _Replay:
    def __init__(self, site: Site, rules: Rules, to_beat: float) -> None:
        names = [f"node-{number:05}" for number in range(site.nodes)]
        loans = LoanSettings(user="loans", idleSeconds=site.idle_seconds) if rules.carved is None else None
        self.waits: list[tuple[Request, float]] = []
        self.loans = 0
        self._site = site
        self._isolated = rules.isolated
        self._slurm = SlurmQueue(names[rules.carved :], site.gpus_per_node, site.node_choice == "fullest")
        self._planner = Planner(names[: rules.carved], site.gpus_per_node, loans)
        self._now = 0.0
        self._patience = to_beat
        self._numbers = count()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._plan_at: float | None = None
        self._waiting: dict[int, Request] = {}
        self._wanted: Sequence[LoanRequest] = ()
        self._pending_loans: dict[int, Job] = {}

    def arrive(self, request: Request) -> None:
        self._run_timers(until=request.arrival)
        self._set_clock(request.arrival)
        self._waiting[number := next(self._numbers)] = request
        if request.gpus:
            self._slurm.submit(number, Shape(request.gpus, request.nodes, request.source if self._isolated else ""))
        else:
            self._planner.create(number, request, self._now)
        self._settle()

    def finish(self) -> None:
        self._run_timers(until=math.inf)
        if self._waiting:
            raise RuntimeError(f"the cluster is empty, and this still waits: {min(self._waiting.values())}")

    def _run_timers(self, until: float) -> None:
        while self._timers and self._timers[0][0] <= until:
            self._set_clock(self._timers[0][0])
            while self._timers and self._timers[0][0] == self._now:
                heapq.heappop(self._timers)[2]()
            self._settle()

    def _set_clock(self, time: float) -> None:
        self._patience -= len(self._waiting) * (time - self._now)
        self._now = time
        if self._patience <= 0:
            raise TooMuchWaiting

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time, next(self._numbers), action))

    def _settle(self) -> None:
        """Lets gresgate and Slurm take turns, until neither has more to do."""
        while True:
            while plan := self._planner.plan(self._now):
                self._carry_out(plan)
            while self._planner.bound:
                self._start(self._planner.bound.pop(), self._planner.delete)
            self._match_loan_jobs()
            started = self._slurm.start_what_fits()
            loans = [job for job in started if job in self._pending_loans]
            for job in started:
                if job in loans:
                    self._lend(job)
                else:
                    self._start(job, self._slurm.end)
            untried = [job for job in self._pending_loans.values() if not job.is_held_up]
            self._pending_loans |= {job.id: replace(job, reason="Resources") for job in untried}
            if not (loans or untried):
                return

    def _start(self, number: int, end: Callable[[int], None]) -> None:
        request = self._waiting.pop(number)
        self.waits.append((request, self._now - request.arrival))
        self._at(self._now + request.seconds, partial(end, number))

    def _carry_out(self, plan: Plan) -> None:
        self._wanted = plan.loans.borrow
        for job in map(int, plan.loans.give_back):
            self._planner.set_loan(job, LoanState.RETURNING)
            self._at(self._now + self._site.switch_seconds, partial(self._end_loan, job))
        if plan.again_at is not None and plan.again_at != self._plan_at:
            self._plan_at = plan.again_at
            self._at(plan.again_at, lambda: None)

    def _match_loan_jobs(self) -> None:
        """Keeps a job in Slurm's queue for each GPU that the plan borrows, as the reconciler does."""
        if not (self._wanted or self._pending_loans):
            return
        pairs, spare = pair_up(self._wanted, list(self._pending_loans.values()), self._planner.nodes)
        for unwanted in spare:
            self._withdraw(unwanted)
        for request, old in pairs:
            excluded = excluded_for(request, old, self._planner.nodes)
            if old and old.excluded == excluded:
                continue
            if old:
                self._withdraw(old)
            job = Job(old.id if old else next(self._numbers), ("PENDING",), reason=old.reason if old else "")
            self._pending_loans[job.id] = replace(job, excluded=excluded)
            self._slurm.submit(job.id, Shape(1, excluded=excluded))

    def _withdraw(self, job: Job) -> None:
        del self._pending_loans[job.id]
        self._slurm.withdraw(job.id, Shape(1, excluded=job.excluded))

    def _lend(self, job: int) -> None:
        del self._pending_loans[job]
        [(node, [index])] = self._slurm.held[job].items()
        self.loans += 1
        self._planner.enter_loan(job, node, index)
        self._at(self._now + self._site.switch_seconds, partial(self._open_loan, job))

    def _open_loan(self, job: int) -> None:
        if self._planner.state_of(job) is LoanState.GRANTED:
            self._planner.set_loan(job, LoanState.OPEN)

    def _end_loan(self, job: int) -> None:
        self._planner.set_loan(job, None)
        self._slurm.end(job)

"""Decides which GPUs to borrow from Slurm for the slice pods that wait, and which to give back.

In order of rank, each pod takes room that exists, or else a place on a GPU that is on its way, or else has one more
borrowed. A loan on which no pod has a place is idle, and goes back after a while.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from gresgate.core import durations
from gresgate.core.mig.geometry import Layout
from gresgate.core.mig.gpu_node import Gpu, Loan, LoanState
from gresgate.core.mig.packing import Packing, can_pack, pack
from gresgate.core.objects.pod import Grant, Pod
from gresgate.core.reasons import Reason, Verdict
from gresgate.core.scheduling.filter import has_free_slices
from gresgate.core.scheduling.inventory import Inventory
from gresgate.core.scheduling.node_info import NodeInfo
from gresgate.core.scheduling.plan import LoanPlan, LoanRequest, Plan, Wait
from gresgate.core.scheduling.queue import Borrower, Queue
from gresgate.core.scheduling.search import Search
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.loans import why_lends_nothing

_MOST_ON_THEIR_WAY = 32  # bounds our jobs in Slurm's queue, and the work of a cycle
_START_SECONDS = 30  # allowed for a pod's next job to start, when asking whether a loan outlasts it
_FAILED_SECONDS = 10  # a GPU that did not switch is held this long, so that Slurm grants the next loan another
_ASKING = Verdict(Reason.LOAN_PENDING, "Waiting to borrow a GPU from Slurm")


def plan_loans(plan: Plan, cluster: Inventory, queue: Queue, settings: LoanSettings | None, now: float) -> None:
    if not (queue.borrowers or cluster.with_loans):
        plan.loans = LoanPlan(borrow=[])
        return
    last = plan.loans
    loans = [(cluster.nodes[name], loan) for name, loan in cluster.loans() if not loan.ended]
    borrowing = _Borrowing(cluster, queue, settings, loans)
    borrowers = sorted(queue.borrowers.values(), key=lambda borrower: borrower.pod.rank)
    with cluster.trial():
        verdicts = {borrower.pod.key: borrowing.serve(borrower, now) for borrower in borrowers}
        wanted = borrowing.awaited | {place.gpu for each in cluster.assumed.values() if loans for place in each.places}
    plan.wait += (
        Wait([queue.borrowers[uid].pod], new) for uid, new in verdicts.items() if new != last.verdicts.get(uid)
    )
    idle_since, give_back = {}, {}
    for node, loan in loans:
        if loan.gpu not in wanted and _is_idle(node, loan):
            since = idle_since[loan.attempt] = last.idle_since.get(loan.attempt, now)
            if now >= (due := since + _idle_seconds(node, loan, settings)):
                give_back[loan.attempt] = node.name
            else:
                plan.wake_at(due)
    counted = frozenset(loan.uid for _, loan in loans)
    plan.loans = LoanPlan(borrowing.requests, counted, borrowing.room, verdicts, idle_since, give_back)


@dataclass
class _Coming:
    """A GPU that takes no slices yet: it is borrowed and about to switch, or it is still to be borrowed."""

    nodes: frozenset[str]
    layout: Layout
    verdict: Verdict
    loan: Loan | None = None


class _Prospects(NamedTuple):
    """Where like pods could have a GPU borrowed for them."""

    nodes: frozenset[str]
    why_none: str


class _Borrowing:
    def __init__(
        self, cluster: Inventory, queue: Queue, settings: LoanSettings | None, loans: Sequence[tuple[NodeInfo, Loan]]
    ) -> None:
        self._cluster = cluster
        self._news = queue.loan_news
        self._settings = settings
        self._loans = loans
        self._coming = dict(_switching(loans)) if queue.borrowers else {}  # by UUID, or by a name made up for it
        self._prospects: dict[Hashable, _Prospects] = {}  # of the like pods that have found no room
        self._turned_away: dict[Hashable, Verdict] = {}
        self.requests: list[LoanRequest] = []
        self.room: dict[str, str] = {}
        self.awaited: set[str] = set()  # the GPUs on which a pod will have a place

    def serve(self, borrower: Borrower, now: float) -> Verdict:
        pod = replace(borrower.pod, grant=borrower.grant if borrower.node else started_soon(borrower.grant, now))
        like = pod.signature, borrower.grant.seconds, "" if borrower.may_move else borrower.node
        if like not in self._prospects:
            search, among = Search(pod, self._cluster), self._cluster.in_slurm if borrower.may_move else [borrower.node]
            if placement := (borrower.node and search.fit(borrower.node)) or search.best(among):
                self._cluster.assume(pod, placement)
                self.room[pod.key] = placement.node
                return Verdict(
                    Reason.LOAN_PENDING, f"Node {placement.node} has room, and the pod's job is to run there"
                )
            self._prospects[like] = self._prospects_of(search, self._cluster.lenders.intersection(among))
        if like not in self._turned_away:
            verdict = self._borrow_for(pod, borrower.node, self._prospects[like])
            if verdict.reason not in (Reason.NO_LOAN_POSSIBLE, Reason.LOANS_AT_LIMIT):
                return verdict
            self._turned_away[like] = verdict
        return self._turned_away[like]

    def _prospects_of(self, search: Search, lenders: set[str]) -> _Prospects:
        """Finds the nodes that lend, and that lack nothing for the pod but a carved GPU."""
        causes = {}
        for rule, name, why in sorted(filter(None, map(search.obstacle, lenders)), key=attrgetter("distance")):
            causes[name] = why_lends_nothing(self._cluster.nodes[name].record) if rule is has_free_slices else why
        why_none = next((f"Node {name} cannot: {why}" for name, why in causes.items() if why), "None is in Slurm")
        return _Prospects(frozenset(name for name, why in causes.items() if not why), why_none)

    def _borrow_for(self, pod: Pod, job_node: str, prospects: _Prospects) -> Verdict:
        if self._settings is None:
            return Verdict(Reason.NO_LOAN_POSSIBLE, "No GPU can be borrowed until an admin sets slurm.loans")
        if why := _why_too_long(pod, self._settings):
            return Verdict(Reason.NO_LOAN_POSSIBLE, why)
        if not prospects.nodes:
            return Verdict(Reason.NO_LOAN_POSSIBLE, f"No node can lend a GPU for the pod. {prospects.why_none}")
        nodes = self._nodes_for(pod, job_node, prospects.nodes)
        packing = self._pack(pod, nodes, {})
        return self._take(packing) if packing else self._borrow_more(pod, nodes, job_node, self._settings)

    def _nodes_for(self, pod: Pod, job_node: str, possible: frozenset[str]) -> frozenset[str]:
        """Returns where the pod's loans may land. If it needs several GPUs, that is one node, for Slurm cannot tell."""
        nodes = self._cluster.nodes
        if roomy := frozenset(name for name in possible if can_pack(nodes[name].emptied[:1], pod.demand.profiles)):
            return roomy
        return frozenset([min(possible, key=lambda name: (name != job_node, -len(_live(nodes[name])), name))])

    def _pack(self, pod: Pod, nodes: frozenset[str], new: dict[str, Layout]) -> Packing | None:
        """Places the pod on GPUs that are on their way. It may span several only if they will be on one node."""
        coming = {
            key: each.layout
            for key, each in self._coming.items()
            if each.nodes <= nodes and not (each.loan and pod.grant and not each.loan.outlasts(pod.grant))
        }
        if len(nodes) > 1:
            packings = (pack({key: layout}, pod.demand.profiles) for key, layout in (coming | new).items())
            return next(filter(None, packings), None)
        node = self._cluster.nodes[min(nodes)]
        barred = node.barred_gpus(pod)
        return pack(
            {uuid: gpu for uuid, gpu in node.gpus.items() if uuid not in barred} | coming | new, pod.demand.profiles
        )

    def _borrow_more(self, pod: Pod, nodes: frozenset[str], job_node: str, settings: LoanSettings) -> Verdict:
        """Asks for as few GPUs as the pod needs, or for none if that many cannot be had."""
        spare = {name: count for name in nodes if (count := _unlent(self._cluster.nodes[name])) > 0}
        asked = len(self.requests)
        bounds = {
            "Every GPU that the pod could use is borrowed or asked for already": sum(spare.values())
            - sum(request.nodes <= nodes for request in self.requests),
            f"{_MOST_ON_THEIR_WAY} loans wait in Slurm's queue already": _MOST_ON_THEIR_WAY - asked,
        }
        if settings.max_gpus is not None:
            why = f"Loans are at slurm.loans.maxGpus, {settings.max_gpus}"
            bounds = {why: settings.max_gpus - len(self._loans) - asked} | bounds
        why, most = min(bounds.items(), key=lambda bound: bound[1])
        for count in range(1, min(most, len(pod.devices)) + 1):
            new = {f"new-{asked + n}": self._cluster.nodes[min(spare)].emptied[0] for n in range(count)}
            if packing := self._pack(pod, nodes, new):
                request = LoanRequest(frozenset(spare), job_node if job_node in spare else "")
                verdict = self._failure_on(nodes) or self._news.get(request.nodes, _ASKING)
                self.requests += [request] * count
                self._coming |= {key: _Coming(request.nodes, layout, verdict) for key, layout in new.items()}
                return self._take(packing)
        return self._failure_on(nodes) or Verdict(Reason.LOANS_AT_LIMIT, f"{why}; the pod starts when slices are freed")

    def _take(self, packing: Packing) -> Verdict:
        verdict = _ASKING
        for place in packing.places:
            self.awaited.add(place.gpu)
            if coming := self._coming.get(place.gpu):
                coming.layout, verdict = coming.layout.plus(place.profile, place.mask), coming.verdict
        return verdict

    def _failure_on(self, nodes: frozenset[str]) -> Verdict | None:
        for node, loan in self._loans:
            if node.name in nodes and (gpu := _gpu_of(node, loan)) and gpu.whole and gpu.fixed:
                message = f"GPU {gpu.index} of node {node.name} was borrowed, but cannot be carved: {gpu.fixed}"
                return Verdict(Reason.LOAN_FAILED, message)
        return None


def _live(node: NodeInfo) -> list[Loan]:
    """Returns the loans that Slurm has not ended. Each counts against the bound until its job has."""
    return [loan for loan in node.record.spec.loans if not loan.ended]


def _unlent(node: NodeInfo) -> int:
    return len(node.emptied_gpus().keys() - {loan.gpu for loan in _live(node)})


def _gpu_of(node: NodeInfo, loan: Loan) -> Gpu | None:
    return next((gpu for gpu in node.record.status.gpus if gpu.uuid == loan.gpu), None)


def _switching(loans: Sequence[tuple[NodeInfo, Loan]]) -> Iterator[tuple[str, _Coming]]:
    for node, loan in loans:
        layout = (
            None if loan.state is LoanState.RETURNING or loan.gpu in node.gpus else node.emptied_gpus().get(loan.gpu)
        )
        if layout:
            message = f"Slurm job {loan.job} has borrowed a GPU on node {node.name}, and MIG is being turned on"
            yield loan.gpu, _Coming(frozenset([node.name]), layout, Verdict(Reason.LOAN_PENDING, message), loan)


def started_soon(grant: Grant, now: float) -> Grant:
    return replace(grant, end_time=int(now) + _START_SECONDS + grant.seconds) if grant.seconds else grant


def _why_too_long(pod: Pod, settings: LoanSettings) -> str:
    limit, seconds = settings.time_limit or durations.UNLIMITED, pod.grant.seconds if pod.grant else 0
    if limit == durations.UNLIMITED or 0 < seconds <= 60 * limit - _START_SECONDS:
        return ""
    own = durations.spell(round(seconds / 60) or durations.UNLIMITED)
    return (
        f"A loan lasts {durations.spell(limit)}, and must outlast the pod's time limit, {own}; set a shorter timelimit"
    )


def _is_idle(node: NodeInfo, loan: Loan) -> bool:
    """Says whether the loan has no slice, and could go back. A GPU that cannot leave MIG mode is kept for slices."""
    gpu, spec = _gpu_of(node, loan), node.record.spec
    is_stuck = gpu and gpu.fixed and not gpu.whole and spec.on_demand
    return not (loan.state is LoanState.RETURNING or is_stuck or any(a.gpu == loan.gpu for a in spec.allocations))


def _idle_seconds(node: NodeInfo, loan: Loan, settings: LoanSettings | None) -> float:
    if settings is None or not node.record.spec.on_demand or node.record.spec.cordon_of(loan.gpu):
        return 0
    gpu = _gpu_of(node, loan)
    return min(settings.idle_seconds, _FAILED_SECONDS) if gpu is None or gpu.fixed else settings.idle_seconds

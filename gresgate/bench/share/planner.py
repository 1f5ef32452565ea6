"""Drives the production planner with no I/O. It plays the ledgers, the agents and the reconcilers."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from gresgate.bench.share.trace import MODEL, Request
from gresgate.core.mig.gpu_node import (
    Allocation,
    Gpu,
    GpuNode,
    GpuNodeSpec,
    GpuNodeStatus,
    GpuState,
    Loan,
    LoanState,
    SlurmGpus,
)
from gresgate.core.objects.demand import Demand, SliceRequest
from gresgate.core.objects.node import Node
from gresgate.core.objects.pod import Grant, JobMembership, Pod, PodRef
from gresgate.core.objects.records import Metadata
from gresgate.core.scheduling.candidate_nodes import candidates_for
from gresgate.core.scheduling.plan import Plan
from gresgate.core.scheduling.policy import Policy
from gresgate.core.scheduling.queue import Borrower
from gresgate.core.scheduling.search import Search
from gresgate.core.scheduling.state import State
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.nodes import NodeMap, SlurmNode

_BOOT, _SLURMD_START = "boot", 1
_NO_TIME_LIMIT = Grant()


class Planner:
    """Places slice pods on nodes that are carved for good or, given `loans`, on GPUs that it borrows.

    Pods and loans go by the numbers of their Slurm jobs.
    """

    def __init__(self, names: Sequence[str], gpus_per_node: int, loans: LoanSettings | None) -> None:
        self.nodes = NodeMap({name: SlurmNode(name) for name in names}, [Node(name, boot_id=_BOOT) for name in names])
        self.bound: list[int] = []  # for the caller to empty
        self._state = State(Policy("bench", frozenset(profile.name for profile in MODEL.profiles), (), 0, 0, loans))
        self._cluster = self._state.cluster
        self._loans: dict[int, tuple[str, Loan]] = {}
        self._planned_version = -1
        for name in names:
            self._store(_record(name, gpus_per_node, on_demand=loans is not None))

    def create(self, number: int, request: Request, now: float) -> None:
        """Runs the pod's own job, which holds no GPU, on the first of the nodes that gresgate would let it have."""
        demand = Demand(slices=tuple(SliceRequest(profile, ()) for profile in request.slices))
        pod = Pod(PodRef("", "", str(number)), created=number, demand=demand, claim="-", needs_job=True)
        node = min(candidates_for([pod], JobMembership(pod.key, ""), self.nodes, self._cluster, now=0).tightest)
        if not self._bind(pod, node, now):
            self._state.update_pod(pod, True, now)
            self._state.await_loan(Borrower(pod, _NO_TIME_LIMIT, node))
            self._planned_version = -1

    def delete(self, number: int) -> None:
        record = self._cluster.nodes[self._cluster.allotted_on[str(number)]].record
        self._change(record, allocations=tuple(a for a in record.spec.allocations if a.pod.uid != str(number)))

    def plan(self, now: float) -> Plan | None:
        """Runs a cycle, unless nothing has changed and none is due. Binds each pod that it finds room for."""
        again_at = self._state.last.again_at
        if self._cluster.version == self._planned_version and (again_at is None or now < again_at):
            return None
        self._state.cycle(now)
        self._planned_version, plan = self._cluster.version, self._state.last
        for _, error in plan.failures:
            raise error
        for uid, node in plan.loans.room.items():
            self._bind(self._state.queue.borrowers[uid].pod, node, now)
        return plan

    def enter_loan(self, job: int, node: str, index: int) -> None:
        gpu = self._cluster.nodes[node].record.status.gpus[index].uuid
        self._loans[job] = node, Loan(gpu, job, str(job), str(job), _BOOT, LoanState.GRANTED)
        self.set_loan(job, LoanState.GRANTED)

    def state_of(self, job: int) -> LoanState | None:
        return self._loans[job][1].state if job in self._loans else None

    def set_loan(self, job: int, state: LoanState | None) -> None:
        """Changes a loan's state, or takes it out of the ledger. The agent reports MIG on while it is open."""
        node, loan = self._loans.pop(job)
        record = self._cluster.nodes[node].record
        loans = [other for other in record.spec.loans if other.job != job]
        if state:
            loans.append(replace(loan, state=state))
            self._loans[job] = node, loans[-1]
        is_whole = state is not LoanState.OPEN
        gpus = tuple(replace(gpu, whole=is_whole) if gpu.uuid == loan.gpu else gpu for gpu in record.status.gpus)
        self._change(replace(record, status=replace(record.status, gpus=gpus)), loans=tuple(loans))

    def _bind(self, pod: Pod, node: str, now: float) -> bool:
        placement = Search(replace(pod, grant=_NO_TIME_LIMIT), self._cluster).fit(node)
        if placement:
            record = self._cluster.nodes[node].record
            new = (Allocation(**asdict(p), pod=pod.ref, containers=(), claim="", attempt="") for p in placement.places)
            self._state.update_pod(pod, False, now)  # from here on, its slices are all that counts of it
            self._change(record, allocations=(*record.spec.allocations, *new))
            self.bound.append(int(pod.key))
        return placement is not None

    def _change(self, record: GpuNode, **spec: Any) -> None:
        self._store(replace(record, spec=replace(record.spec, **spec)))

    def _store(self, record: GpuNode) -> None:
        self._cluster.update_node(record.key, self.nodes.nodes[record.key], record)


def _record(name: str, count: int, on_demand: bool) -> GpuNode:
    gpus = tuple(
        Gpu(f"{name}/{index}", index, MODEL.name, GpuState.READY, whole=on_demand, bus_id=f"{index:02}", minor=index)
        for index in range(count)
    )
    slurm = SlurmGpus(count, "PCI", _SLURMD_START) if on_demand else None
    return GpuNode(
        Metadata(name),
        GpuNodeSpec("pool", carve=not on_demand, in_slurm=True, whole_gpus=on_demand, on_demand=on_demand, slurm=slurm),
        GpuNodeStatus(_BOOT, surveyed=True, models=(MODEL,), gpus=gpus, epilog_ran_since=_SLURMD_START),
    )

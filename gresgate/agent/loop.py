"""The agent's loop. Passes run one at a time, and each serves all the kubelet's requests that were waiting for it.

A pass runs in a thread, since NVML blocks and may hang. What must not wait for NVML is done beside it: `unprepare`,
putting up fences, and the reports.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from gresgate.agent.carver import Carver, Prepared
from gresgate.agent.holdings import Claim, claim_of
from gresgate.cluster.cache import Cache, only
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, GpuNodeStatus
from gresgate.core.objects.node import Node, NodeManifest
from gresgate.kube import paths
from gresgate.kube.client import Kube, Patch
from gresgate.nvml.api import DriverReplaced
from gresgate.runtime.work import Work, run_all

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_SURVEY_SECONDS, _RETRY_SECONDS = 10, 1
_PREPARE_SECONDS = 30  # the kubelet gives up after 45
_HUNG_SECONDS = 120  # a pass that resets eight GPUs, at ten seconds each, still ends in time


class NotPrepared(Exception):
    pass


def _for_a_pass(spec: GpuNodeSpec) -> GpuNodeSpec:
    """Leaves out what does not bear on the GPUs."""
    return replace(spec, reservation=None, later_reservations=(), epilog_tried_since=0)


def _is_troubled(spec: GpuNodeSpec, status: GpuNodeStatus) -> bool:
    is_held_up = status.problem and (spec.allocations or spec.loans)
    return bool(is_held_up or not status.surveyed or status.faults or any(piece.problem for piece in status.slices))


class Agent:
    def __init__(self, kube: Kube, name: str, carver: Carver) -> None:
        self._kube = kube
        self._name = name
        self._carver = carver
        self._records = Cache.of_one(kube, paths.GPU_NODES, name, GpuNode)
        self._nodes = Cache(kube, paths.NODES, NodeManifest, Node.of, only(name))
        self._preparing: dict[asyncio.Future[Prepared | None], Claim] = {}
        self._may_hand_over: set[Claim] = set()  # in the pass that is running
        self._status: GpuNodeStatus | None = None
        self.hung = ""  # why only a restart can help
        self._turn = asyncio.Lock()
        self._replaced: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._passes: Work[None] = Work("carving", self._pass, workers=1)
        self._reports: Work[None] = Work("report", self._report, workers=1)

    async def run(self) -> None:
        """Runs until cancelled. Raises DriverReplaced when only a new process can go on."""
        async with self._records.watching(self._on_record), self._nodes.watching(lambda *_: self._passes.add(None)):
            loops = asyncio.create_task(run_all(self._records, self._nodes, self._passes, self._reports))
            try:
                done, _ = await asyncio.wait((loops, self._replaced), return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                loops.cancel()
                await asyncio.wait([loops])
                await self._turn.acquire()  # a pass must not outlive its agent

    def record(self) -> GpuNode | None:
        return self._records.get(self._name)

    async def prepare(self, claim: Claim) -> Prepared:
        answer: asyncio.Future[Prepared | None] = asyncio.get_running_loop().create_future()
        self._preparing[answer] = claim
        self._passes.add(None)
        try:
            with suppress(TimeoutError):
                if prepared := await asyncio.wait_for(answer, _PREPARE_SECONDS):
                    return prepared
            raise NotPrepared(self._why_not_prepared(claim))
        finally:
            del self._preparing[answer]

    async def unprepare(self, claim: Claim) -> None:
        self._may_hand_over.discard(claim)  # first, so that a slow pass cannot undo what follows
        self._carver.unprepare(claim)
        self._passes.add(None)

    def _on_record(self, record: GpuNode, old: GpuNode | None, _new: GpuNode | None) -> None:
        if old is None or _for_a_pass(old.spec) != _for_a_pass(record.spec):
            self._passes.add(None)
        self._reports.add(None)

    async def _pass(self, _: None) -> float | None:
        record, node = self._records.get(self._name), self._nodes.get(self._name)
        if record is None or node is None:
            return None  # what is allotted is unknown, so nothing is destroyed
        self._carver.fences.put_up(record)
        asked = dict(self._preparing)
        claims = self._may_hand_over = set(asked.values())
        watchdog = asyncio.get_running_loop().call_later(_HUNG_SECONDS, self._on_hung, record)
        try:
            status, prepared = await self._off_the_loop(lambda: self._carver.reconcile(record.spec, node, claims))
        except DriverReplaced as error:
            self._replaced.set_exception(error)
            return None
        finally:
            watchdog.cancel()
            self.hung = ""
        self._status = status
        doomed = {fault.pod_uid for fault in status.faults if fault.fatal}
        hopeless = {claim_of(allocation) for allocation in record.spec.allocations if allocation.pod.uid in doomed}
        for answer, claim in asked.items():
            if not answer.done() and (claim in prepared or claim in hopeless):
                answer.set_result(None if claim in hopeless else prepared[claim])
        self._reports.add(None)
        latest = (self._records.get(self._name) or record).spec  # a fence may have gone up during the pass
        self._carver.take_down_fences(latest)
        is_urgent = _is_troubled(record.spec, status) or self._carver.fences.is_any_overdue(latest)
        return _RETRY_SECONDS if is_urgent else _SURVEY_SECONDS

    def _on_hung(self, last_seen: GpuNode) -> None:
        self.hung = f"NVML has not answered for {_HUNG_SECONDS} s; if a restart of the agent does not help, reboot"
        faults = self._carver.give_up(last_seen.spec, self.hung)
        self._status = replace(last_seen.status, problem=self.hung, surveyed=False, faults=faults)
        self._reports.add(None)

    async def _report(self, _: None) -> float | None:
        """Puts up the fences that are due, and lists them beside what the last pass saw. A bind is waiting for it."""
        if (record := self._records.get(self._name)) is None:
            return None
        fences, epilog = self._carver.fences, self._carver.epilog
        fences.put_up(record)
        if self._status is None and record.status.boot_id != self._carver.boot_id:
            return None
        proof = epilog.ran_since(record.spec)
        status = replace(self._status or record.status, fenced=fences.attempts, epilog_ran_since=proof)
        if status != record.status:
            if status.problem != record.status.problem:
                log.warning("node %s: %s", self._name, status.problem or "nothing is in the way any more")
            path = paths.named(paths.GPU_NODES, self._name) + "/status"
            patch = [{"op": "add", "path": "/status", "value": status}]
            self._records.absorb(await self._kube.patch(path, patch, GpuNode, Patch.JSON))
        return None if proof else epilog.next_look(record.spec, asyncio.get_running_loop().time())

    async def _off_the_loop(self, work: Callable[[], _T]) -> _T:
        """Runs the work in a thread, one at a time.

        A thread cannot be cancelled, so its turn lasts until it ends, whatever becomes of the caller.
        """
        await self._turn.acquire()
        running = asyncio.get_running_loop().run_in_executor(None, work)
        running.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(running)

    def _why_not_prepared(self, claim: Claim) -> str:
        record, status = self._records.get(self._name), self._status or GpuNodeStatus()
        pods = {a.pod.uid for a in record.spec.allocations if claim_of(a) == claim} if record else set()
        if not pods:
            return f"GpuNode {self._name} allots no slice to ResourceClaim {claim.name}"
        faults = [fault.message for fault in status.faults if fault.pod_uid in pods]
        return status.problem or next(iter(faults), "the slice has not been carved yet")

"""gresgate in a large, full cluster, beside one of a tenth of the size. Both run at once, and take turns."""

import asyncio
import itertools
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from gresgate.bench import fabric
from gresgate.bench.burst import api_writes, burst, clear, cpu_seconds, empty_ledgers, until, until_idle
from gresgate.bench.figures import Report, compared, machine, spread
from gresgate.bench.load import URGENT, Mixed, Uniform
from gresgate.bench.schedule import mix
from gresgate.commands.status import MOST_NODES_DRAWN, ask_status
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.core.reasons import Reason
from gresgate.core.report.status import Query
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.lab import startup
from gresgate.lab.api import pods_path
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import User

_WAITING_A_NODE, _LONGEST, _STREAMS, _PREEMPTIONS_A_ROUND = 2, 120, 4, 3
_VALUES = {"mig": {"reserveAfterSeconds": 5}}  # so that a small run need not wait two minutes for its reservation


class _Preemption(NamedTuple):
    seconds: float
    cpu_ms: float  # all that the service spent meanwhile, so planning took no more


class _Site:
    def __init__(self, lab: Lab, kube: Kube, load: Uniform) -> None:
        self.lab = lab
        self._kube = kube
        self._load = load
        self._nodes = list(load.labels)
        self.waiting = _WAITING_A_NODE * len(self._nodes)
        self.cpu_a_pod: list[float] = []
        self._turns, self._frees = itertools.count(), itertools.count()

    async def build(self) -> None:
        for process in ("player", "default-scheduler", "gresgate-0"):
            self.lab.processes.stop(process)
        await self._load.prepare(self._kube)
        self.lab.api.patch(paths.named(paths.GPU_POOLS, "mig"), {"spec": {"preemption": "LowerPriority"}})
        await fabric.for_each(self._nodes, lambda name: fabric.add_node(self._kube, name, self._load.labels[name]))
        self.start()

    def start(self) -> float:
        """Starts gresgate, and returns the seconds until it is ready, which is when its caches have synced."""
        self.lab.stop("gresgate")
        began = time.monotonic()
        self.lab.start("gresgate")
        return time.monotonic() - began

    async def burst(self, pods: int) -> None:
        wait_for(lambda: startup.admits_slices(self.lab), "the API server to call the webhook")
        await until_idle(self.lab)
        before = cpu_seconds(self.lab)
        bound = (await burst(self._kube, "", mix(pods, self._load.pod), _LONGEST)).bound
        self.cpu_a_pod.append(1000 * (cpu_seconds(self.lab) - before) / max(bound, 1))
        for namespace in self._load.namespaces:
            await clear(self._kube, namespace)

    async def fill(self) -> None:
        """Fills the cluster, and waits for all the writes that the waiting pods are due.

        The controller manager goes, for it would make no difference but its load.
        """
        for process in ("gresgate-0", "controller-manager"):
            self.lab.processes.stop(process)
        await empty_ledgers(self._kube)
        configuration = paths.named(paths.WEBHOOKS, "gresgate")
        others = [hook for hook in self.lab.api.get(configuration)["webhooks"] if hook["name"].startswith("status-")]
        self.lab.api.patch(configuration, {"webhooks": others})  # so that pods can be created as if admitted
        probe = fabric.as_admitted(fabric.slice_pod("probe", fabric.WHOLE))
        wait_for(
            lambda: self.lab.api.http.post(pods_path("mig"), json=probe, params={"dryRun": "All"}).is_success,
            "the webhook to go",
        )
        kube, make = self._kube, self._load.pod
        await fabric.for_each(self._nodes, lambda name: fabric.fill_node(kube, name, make))
        finished = (
            (make(f"{name}-done-{n}", fabric.WHOLE, name), name)
            for name in self._nodes
            for n in range(self._load.finished_a_node)
        )
        await fabric.for_each(finished, lambda pair: fabric.add_finished_pod(kube, *pair))
        pods = (fabric.as_admitted(make(f"waiting-{n:05}", fabric.WHOLE)) for n in range(self.waiting))
        await fabric.for_each(pods, lambda pod: fabric.create_pod(kube, pod))
        self.start()

        async def all_have_a_reason() -> bool:
            return (
                self.lab.metric("gresgate_waiting_pods", reason=Reason.NOT_SEEN)
                == 0
                < self.lab.metric("gresgate_waiting_pods")
            )

        async def has_reserved() -> bool:
            return any(record.spec.reservation for record in await self._kube.all(paths.GPU_NODES, GpuNode))

        await until(all_have_a_reason, "every waiting pod to be told why", pause=2)
        await until(has_reserved, "the first waiting pod to reserve a GPU", pause=2)

    async def at_rest(self, seconds: float) -> Report:
        await until_idle(self.lab)
        calls, writes = self._scheduler_calls(), api_writes(self.lab)
        cpu = cpu_seconds(self.lab)
        await asyncio.sleep(seconds)
        return {
            "percent_of_a_core": round(100 * (cpu_seconds(self.lab) - cpu) / seconds, 2),
            "writes": (api_writes(self.lab) - writes).total(),
            "scheduler_attempts": self._scheduler_calls() - calls,
        }

    async def free_slices(self, count: int) -> Report:
        """Frees GPUs, and times the binds that follow.

        Each freed GPU is the only place in the cluster for the next pod in the queue.
        """
        await until_idle(self.lab)
        writes, cpu, times = api_writes(self.lab), cpu_seconds(self.lab), []
        for _ in range(count):
            began = time.monotonic()
            if await self._gets_a_new_pod(await self._free_a_gpu()):
                times.append(time.monotonic() - began)
        cpu, writes = cpu_seconds(self.lab) - cpu, api_writes(self.lab) - writes
        return {
            "waiting": self.waiting,
            "bound": f"{len(times)} of {count}",
            "seconds": spread(times or [0]),
            "cpu_ms": round(1000 * cpu / count, 1),
            "api_writes": round(writes.total() / count, 1),
        }

    async def churn(self, seconds: float) -> Report:
        """Ends pods and adds as many to the queue, each stream as fast as its freed GPUs are taken again."""
        deadline, cpu, turns = time.monotonic() + seconds, cpu_seconds(self.lab), []

        async def stream() -> None:
            while time.monotonic() < deadline:
                await fabric.create_pod(
                    self._kube, fabric.as_admitted(self._load.pod(f"late-{next(self._turns)}", fabric.WHOLE))
                )
                turns.append(await self._gets_a_new_pod(await self._free_a_gpu()))

        await asyncio.gather(*(stream() for _ in range(_STREAMS)))
        return {
            "bound": f"{sum(turns)} of {len(turns)}",
            "pods_per_second": round(sum(turns) / seconds, 1),
            "cpu_ms_per_pod": round(1000 * (cpu_seconds(self.lab) - cpu) / len(turns), 1),
        }

    async def preempt(self) -> _Preemption:
        """Measures an urgent pod from its creation until it is told that a pod is evicted for it."""
        await until_idle(self.lab)
        pod = fabric.as_admitted(fabric.slice_pod(f"urgent-{next(self._turns)}", fabric.WHOLE))
        pod["spec"]["priorityClassName"] = URGENT
        cpu, began, user = cpu_seconds(self.lab), time.monotonic(), User(self.lab.api, "mig")
        await self._kube.send("POST", pods_path("mig"), pod)

        def reason() -> object:
            return user.condition(pod["metadata"]["name"]).get("reason")

        async def is_told() -> bool:
            return reason() in (Reason.MAKING_ROOM, Reason.ADMITTED)

        await until(is_told, "a preemption", pause=0.005)
        took = _Preemption(time.monotonic() - began, 1000 * (cpu_seconds(self.lab) - cpu))
        # It may have found a GPU that no waiting pod can use.
        return took if reason() == Reason.MAKING_ROOM else await self.preempt()

    async def seconds_to_first_bind(self) -> float:
        """Times a new leader from the start of its process until it has bound a pod, to a GPU freed before that."""
        self.lab.processes.stop("gresgate-0", signal.SIGTERM)
        record, began = await self._free_a_gpu(), time.monotonic()
        self.lab.processes.start("gresgate-0")
        if not await self._gets_a_new_pod(record, _LONGEST):
            raise LabError("the new leader has bound no pod")
        return time.monotonic() - began

    async def first_screen_seconds(self) -> float:
        began = time.monotonic()
        await ask_status(self._kube, Query(rows=MOST_NODES_DRAWN))
        return time.monotonic() - began

    async def _free_a_gpu(self) -> GpuNode:
        """Ends a pod, and returns its node's GpuNode as it was before."""
        name = self._nodes[next(self._frees) * 7919 % len(self._nodes)]  # a prime, to hop about
        record = await self._kube.get(paths.named(paths.GPU_NODES, name), GpuNode)
        leaving, *staying = record.spec.allocations
        await self._kube.delete(paths.pod(leaving.pod), uid=leaving.pod.uid, grace=0)
        await fabric.report_slices(self._kube, name, staying)
        return record

    async def _gets_a_new_pod(self, before: GpuNode, seconds: float = 30) -> bool:
        known, deadline = {allocation.pod for allocation in before.spec.allocations}, time.monotonic() + seconds
        while time.monotonic() < deadline:
            record = await self._kube.get(paths.named(paths.GPU_NODES, before.key), GpuNode)
            for ref in {allocation.pod for allocation in record.spec.allocations} - known:
                if (await self._kube.get(paths.pod(ref), Json))["spec"].get("nodeName"):
                    return True
            await asyncio.sleep(0.02)
        return False

    def _scheduler_calls(self) -> int:
        return int(self.lab.metric("gresgate_request_seconds_count", route="filter"))


def measure(
    nodes: int, rounds: int, rest_seconds: float, say: Callable[[str], object], uniform: bool = False
) -> Report:
    load = Uniform if uniform else Mixed
    shape = Shape(0, 0, slurm="none", values=_VALUES, least_node_grace_seconds=fabric.NODE_GRACE_SECONDS)
    say(f"Starting two control planes, with {nodes} and {nodes // 10} nodes")
    with startup.temporary(shape) as large, startup.temporary(shape) as small:
        return asyncio.run(_measure({large: load(nodes), small: load(nodes // 10)}, rounds, rest_seconds, say))


async def _measure(labs: dict[Lab, Uniform], rounds: int, rest_seconds: float, say: Callable[[str], object]) -> Report:
    async with AsyncExitStack() as stack:
        large, small = [
            _Site(lab, await stack.enter_async_context(Kube(lab.plan.kubeconfig)), load) for lab, load in labs.items()
        ]
        load = labs[large.lab]
        nodes = len(load.labels)
        for site in (large, small):
            await site.build()
        for number in range(rounds):
            say(f"Round {number + 1}: a burst of pods in each")
            for site in (large, small):
                await site.burst(min(500, nodes))
        say(f"Filling them: {fabric.GPUS * nodes} pods that run and {large.waiting} that wait, and a tenth of that")
        for site in (large, small):
            await site.fill()
        starts, first_binds, screens, stalls, sizes = [], [], [], [], []
        for number in range(rounds):
            say(f"Round {number + 1}: a start from nothing")
            starts.append(large.start())
            first_binds.append(await large.seconds_to_first_bind())
            await until_idle(large.lab)
            stalls.append(1000 * large.lab.metric("gresgate_longest_stall_seconds"))
            sizes.append(_peak_mebibytes(large.lab))
            screens.append(await large.first_screen_seconds())
        say("At rest, and then with one slice freed at a time")
        rest = await large.at_rest(rest_seconds)
        freed = {
            size: await site.free_slices(min(50, small.waiting)) for size, site in (("large", large), ("small", small))
        }
        say("Under steady churn, and then with urgent pods")
        churn = await large.churn(rest_seconds)
        preemptions = [await large.preempt() for _ in range(_PREEMPTIONS_A_ROUND * rounds)]
        return {
            "nodes": nodes,
            "finished_pods": load.finished_a_node * nodes,
            "pods": (fabric.GPUS + _WAITING_A_NODE) * nodes,
            "cpu_ms_per_pod": {"large": spread(large.cpu_a_pod), "small": spread(small.cpu_a_pod)},
            **compared("cpu_ratio_to_a_tenth", large.cpu_a_pod, small.cpu_a_pod),
            "seconds_until_synced": spread(starts),
            "seconds_until_a_new_leader_binds": spread(first_binds),
            "seconds_until_the_first_status": spread(screens),
            "longest_stall_ms": spread([*stalls[:-1], 1000 * large.lab.metric("gresgate_longest_stall_seconds")]),
            "peak_memory_mib": spread([*sizes[:-1], _peak_mebibytes(large.lab)]),
            "at_rest": rest,
            "for_each_freed_slice": freed,
            "under_churn": churn,
            "seconds_until_a_preemption_shows": spread([each.seconds for each in preemptions]),
            "cpu_ms_until_a_preemption_shows": spread([each.cpu_ms for each in preemptions]),
            "longest_cycle_ms": round(1000 * large.lab.metric("gresgate_longest_cycle_seconds"), 1),
            "machine": machine(large.lab),
        }


def _peak_mebibytes(lab: Lab) -> float:
    process = lab.processes.find("gresgate-0")
    status = Path(f"/proc/{process.pid}/status").read_text() if process else ""
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024

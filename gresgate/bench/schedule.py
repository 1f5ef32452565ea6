"""A mix of slice pods, from create to running with agents at work, and from create to bound beside the baselines.

gresgate, the stock scheduler, the peer and the limit share one control plane and one set of nodes, and take turns in
every round.
"""

import asyncio
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable

from gresgate.bench import baseline, fabric, handlers, peer
from gresgate.bench.burst import BOUND, PARTS, RUNNING, Costs, burst, clear, empty_ledgers, timed_until_each
from gresgate.bench.figures import Report, compared, machine, spread
from gresgate.kube.client import Json, Kube
from gresgate.lab import startup
from gresgate.lab.lab import Lab
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container

_SERVICES = {"limit": "limit", "gresgate": "gresgate-0"}
_CONTENDERS = ["stock", "peer", "limit", "gresgate"]
_NOT_OURS, _ALONE = "stock beside gresgate", "stock alone"
_PAIRS_A_ROUND = 4  # of those two, whose bursts are short and differ little
_PLAYED_NODES, _SINGLES, _CALLS_A_POD = 100, 10, 6


def measure(nodes: int, pods: int, rounds: int, longest: float, say: Callable[[str], object]) -> Report:
    say(f"Starting a control plane with {nodes} nodes")
    grace = fabric.NODE_GRACE_SECONDS
    shape = Shape(0, 0, slurm="none", feature_gates=peer.FEATURE_GATE, least_node_grace_seconds=grace)
    with startup.temporary(shape) as lab:
        race = _Race(lab, nodes, pods, longest, say)
        report = asyncio.run(race.run(rounds))
    say("Starting pods, with agents at work")
    # A larger cluster binds more slowly, so its rate would flatter the agents' cluster.
    without_agents = race.rates("gresgate") if nodes <= _PLAYED_NODES else []
    with startup.temporary(Shape(min(nodes, _PLAYED_NODES), 0, gpus=fabric.GPUS, slurm="none")) as lab:
        return {"create_to_running": asyncio.run(_to_running(lab, pods, rounds, without_agents, longest))} | report


def mix(count: int, pod: Callable[[str, str], Json] = fabric.slice_pod) -> list[Json]:
    return [pod(f"pod-{number}", fabric.MIX[number % len(fabric.MIX)]) for number in range(count)]


class _Race:
    def __init__(self, lab: Lab, nodes: int, pods: int, longest: float, say: Callable[[str], object]) -> None:
        self._lab = lab
        self._nodes = fabric.node_names(nodes)
        self._pods = pods
        self._longest = longest
        self._say = say
        self._samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    async def run(self, rounds: int) -> Report:
        lab = self._lab
        for process in ("player", "gresgate-0"):
            lab.processes.stop(process)
        baseline.tune_default_scheduler(lab)
        async with Kube(lab.plan.kubeconfig) as kube:
            await fabric.for_each(self._nodes, lambda name: fabric.add_node(kube, name))
            await peer.publish(kube, self._nodes)
            await burst(kube, peer.NAMESPACE, mix(1, peer.pod), self._longest)  # so that the scheduler has read them
            await clear(kube, peer.NAMESPACE)
            for number in range(rounds):
                for contender in _CONTENDERS[number % 4 :] + _CONTENDERS[: number % 4]:
                    await (self._serve if contender in _SERVICES else self._schedule)(kube, contender)
                    self._say(f"Round {number + 1}: {contender} binds {self.rates(contender)[-1]:.1f} pods/s")
            self._say("Pods that are not ours, with gresgate and without")
            await self._time_pods_that_are_not_ours(kube, _PAIRS_A_ROUND * rounds)
        return self._report()

    def rates(self, contender: str) -> list[float]:
        return self._samples["rate", contender]

    async def _schedule(self, kube: Kube, contender: str) -> None:
        with baseline.without_admission(self._lab):
            await self._time(
                kube, contender, peer.NAMESPACE, mix(self._pods, peer.pod if contender == "peer" else _plain_pod)
            )
            await clear(kube, peer.NAMESPACE)

    async def _serve(self, kube: Kube, contender: str) -> None:
        lab, process = self._lab, _SERVICES[contender]
        await self._start(kube, contender)
        await self._time(kube, contender, "mig", mix(self._pods))
        for name, cost in handlers.microseconds(lab, process, self._nodes, _CALLS_A_POD * self._pods).items():
            self._samples[name, contender].append(cost)
        await self._stop(kube, contender)

    async def _time_pods_that_are_not_ours(self, kube: Kube, pairs: int) -> None:
        """Times each pair of bursts back to back, and every other pair in reverse, so that a drift of speed cancels."""
        for contender in itertools.islice(itertools.cycle((_ALONE, _NOT_OURS, _NOT_OURS, _ALONE)), 2 * pairs):
            if contender == _ALONE:
                await self._schedule(kube, _ALONE)
            else:
                await self._start(kube, "gresgate")
                await self._time(kube, _NOT_OURS, peer.NAMESPACE, mix(self._pods, _plain_pod))
                await clear(kube, peer.NAMESPACE)
                await self._stop(kube, "gresgate")

    async def _start(self, kube: Kube, contender: str) -> None:
        lab, process = self._lab, _SERVICES[contender]
        if contender == "gresgate":
            lab.processes.start(process)
        else:
            command = [sys.executable, "-m", "gresgate.bench.limit", lab.plan.home / "gresgate.yaml"]
            lab.processes.launch(process, command, lab.processes.environment_of("gresgate-0"))
        lab.processes.wait_for(process, lambda: (ready := lab.ask_replica(0, "/readyz")) and ready.is_success)
        wait_for(lambda: startup.admits_slices(lab), "the API server to call the webhook")
        await burst(kube, "mig", [fabric.slice_pod("first", fabric.MIX[0])], self._longest)  # so that it leads

    async def _stop(self, kube: Kube, contender: str) -> None:
        self._lab.processes.stop(_SERVICES[contender])
        await clear(kube, "mig")
        await empty_ledgers(kube)

    async def _time(self, kube: Kube, contender: str, namespace: str, pods: list[Json]) -> None:
        costs = Costs(self._lab)
        result = await burst(kube, namespace, pods, self._longest)
        self._samples["rate", contender].append(result.rate)
        if result.bound == len(pods):  # or the costs include pods that are not through
            for name, cost in costs.of_each(len(pods)).items():
                self._samples[name, contender].append(cost)

    def _report(self) -> Report:
        def of(measure: str) -> Report:
            return {each: spread(values) for each in _CONTENDERS if (values := self._samples[measure, each])}

        def ours_to(rival: str, measure: str, name: str) -> Report:
            return compared(name, self._samples[measure, "gresgate"], self._samples[measure, rival])

        return {
            "nodes": len(self._nodes),
            "pods": self._pods,
            "pods_per_second": of("rate"),
            **ours_to("peer", "rate", "ratio_to_peer"),
            **ours_to("limit", "rate", "ratio_to_limit"),
            "api_writes_per_pod": of("writes"),
            "cpu_ms_per_pod": {part: of(part) for part in PARTS if part != "agents_and_kubelets"},
            **{f"{name}_cpu_us": of(name) | ours_to("limit", name, "ratio") for name in ("filter", "admission")},
            "pods_that_are_not_ours": {
                "pods_per_second": spread(self.rates(_NOT_OURS)),
                **compared("ratio_to_without_gresgate", self.rates(_NOT_OURS), self.rates(_ALONE)),
                "cpu_ms_per_pod": {
                    part: spread(self._samples[part, _NOT_OURS] or [0]) for part in ("service", "api_server")
                },
                "api_server_cpu_ms_without_gresgate": spread(self._samples["api_server", _ALONE] or [0]),
            },
            "machine": machine(self._lab),
        }


def _plain_pod(name: str, _profile: str) -> Json:
    return {"metadata": {"name": name}, "spec": {"containers": [container({})]}}


async def _to_running(lab: Lab, pods: int, rounds: int, without_agents: list[float], longest: float) -> Report:
    """Measures the time until pods run, and compares it with the rates of binding `without_agents`.

    The agents are the real ones, on emulated GPUs that carve at once, under stand-in kubelets. One process plays all.
    """
    nodes = lab.plan.shape.nodes
    samples: defaultdict[str, list[float]] = defaultdict(list)
    pods = min(pods, 16 * len(nodes))
    async with Kube(lab.plan.kubeconfig) as kube:
        for number in range(_SINGLES):
            single = [fabric.slice_pod(f"one-{number}", fabric.MIX[0])]
            samples["single"].append((await burst(kube, "mig", single, longest, RUNNING)).seconds)
        for _ in range(rounds):
            await clear(kube, "mig")
            wait_for(lambda: not any(lab.gpus(node.name) for node in nodes), "the slices to go", 300)
            costs = Costs(lab)
            bound, running = await timed_until_each(kube, "mig", mix(pods), longest, [BOUND, RUNNING])
            for name, value in (costs.of_each(pods) | {"bound": bound.rate, "running": running.rate}).items():
                samples[name].append(value)
    return {
        "nodes": len(nodes),
        "pods_per_second": spread(samples["running"]),
        "bound_per_second": spread(samples["bound"]),
        **compared("ratio_to_bound_without_agents", samples["running"], without_agents),
        "seconds_for_one_pod": spread(samples["single"]),
        "api_writes_per_pod": spread(samples["writes"]),
        "cpu_ms_per_pod": {part: spread(samples[part]) for part in PARTS},
    }

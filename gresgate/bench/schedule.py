"""Create-to-bound for a mix of slice pods: gresgate beside the stock scheduler, its peer and the limit.

All four share one control plane and one set of nodes, and take turns in every round.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable

from gresgate.bench import fabric, handlers, peer
from gresgate.bench.burst import api_writes, burst, clear, cpu_seconds, empty_ledgers
from gresgate.bench.figures import Report, machine, ratio, spread
from gresgate.kube.client import Json, Kube
from gresgate.lab import startup
from gresgate.lab.lab import Lab
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container

_SERVICES = {"limit": "limit", "gresgate": "gresgate-0"}
_PARTS = {
    "service": tuple(_SERVICES.values()),
    "api_server": ("apiserver",),
    "etcd": ("etcd",),
    "schedulers": ("default-scheduler", "scheduler-0"),
    "controllers": ("controller-manager",),
}
_ON_A_PODS_WAY = ("pods", "resourceclaims", "gpunodes", "events")
_PLAYED_NODES, _SINGLES, _CALLS_A_POD = 4, 10, 6


def measure(nodes: int, pods: int, rounds: int, longest: float, say: Callable[[str], object]) -> Report:
    say(f"Starting a control plane with {nodes} nodes")
    grace = fabric.NODE_GRACE_SECONDS
    shape = Shape(0, 0, slurm="none", feature_gates=peer.FEATURE_GATE, least_node_grace_seconds=grace)
    with startup.temporary(shape) as lab:
        report = asyncio.run(_Race(lab, nodes, pods, longest, say).run(rounds))
    say("Starting pods, with agents at work")
    with startup.temporary(Shape(min(nodes, _PLAYED_NODES), 0, gpus=fabric.GPUS, slurm="none")) as lab:
        return report | {"create_to_running": asyncio.run(_to_running(lab, rounds, longest))}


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
        lab, contenders = self._lab, ["stock", "peer", "limit", "gresgate"]
        for process in ("player", "gresgate-0"):
            lab.processes.stop(process)
        async with Kube(lab.plan.kubeconfig) as kube:
            await fabric.for_each(self._nodes, lambda name: fabric.add_node(kube, name))
            await peer.publish(kube, self._nodes)
            for number in range(rounds):
                for contender in contenders[number % 4 :] + contenders[: number % 4]:
                    await (self._serve if contender in _SERVICES else self._schedule)(kube, contender)
                    self._say(
                        f"Round {number + 1}: {contender} binds {self._samples['rate', contender][-1]:.1f} pods/s"
                    )
        return self._report()

    async def _schedule(self, kube: Kube, contender: str) -> None:
        pods = mix(self._pods, peer.pod if contender == "peer" else _plain_pod)
        await self._time(kube, contender, peer.NAMESPACE, pods)
        await clear(kube, peer.NAMESPACE)

    async def _serve(self, kube: Kube, contender: str) -> None:
        lab, process = self._lab, _SERVICES[contender]
        if contender == "gresgate":
            lab.processes.start(process)
        else:
            command = [sys.executable, "-m", "gresgate.bench.limit", lab.plan.home / "gresgate.yaml"]
            lab.processes.launch(process, command, lab.processes.environment_of("gresgate-0"))
        lab.processes.wait_for(process, lambda: (ready := lab.ask_replica(0, "/readyz")) and ready.is_success)
        wait_for(lambda: startup.admits_slices(lab), "the API server to call the webhook")
        await burst(kube, "mig", [fabric.slice_pod("first", fabric.MIX[0])], self._longest)  # so that it leads

        await self._time(kube, contender, "mig", mix(self._pods))
        for name, cost in handlers.microseconds(lab, process, self._nodes, _CALLS_A_POD * self._pods).items():
            self._samples[name, contender].append(cost)
        lab.processes.stop(process)
        await clear(kube, "mig")
        await empty_ledgers(kube)

    async def _time(self, kube: Kube, contender: str, namespace: str, pods: list[Json]) -> None:
        writes, cpu = api_writes(self._lab), self._cpu_by_part()
        result = await burst(kube, namespace, pods, self._longest)
        cpu_after, writes = self._cpu_by_part(), api_writes(self._lab) - writes
        self._samples["rate", contender].append(result.rate)
        if result.bound == len(pods):  # or the costs include pods that are not through
            self._samples["writes", contender].append(sum(writes[kind] for kind in _ON_A_PODS_WAY) / len(pods))
            for part, seconds in cpu_after.items():
                self._samples[part, contender].append(1000 * (seconds - cpu[part]) / len(pods))

    def _cpu_by_part(self) -> dict[str, float]:
        running = self._lab.processes.find
        return {part: sum(cpu_seconds(self._lab, p) for p in group if running(p)) for part, group in _PARTS.items()}

    def _report(self) -> Report:
        def of(measure: str) -> Report:
            return {contender: spread(values) for (name, contender), values in self._samples.items() if name == measure}

        def compared(measure: str, rival: str) -> float | None:
            return ratio(self._samples[measure, "gresgate"], self._samples[measure, rival])

        return {
            "nodes": len(self._nodes),
            "pods": self._pods,
            "pods_per_second": of("rate"),
            "ratio_to_peer": compared("rate", "peer"),
            "ratio_to_limit": compared("rate", "limit"),
            "api_writes_per_pod": of("writes"),
            "cpu_ms_per_pod": {part: of(part) for part in _PARTS},
            **{f"{name}_cpu_us": of(name) | {"ratio": compared(name, "limit")} for name in ("filter", "admission")},
            "machine": machine(self._lab),
        }


def _plain_pod(name: str, _profile: str) -> Json:
    return {"metadata": {"name": name}, "spec": {"containers": [container({})]}}


async def _to_running(lab: Lab, rounds: int, longest: float) -> Report:
    """Measures the time until pods run.

    The agents are the real ones, on emulated GPUs that carve at once, under stand-in kubelets.
    """
    singles, rates, running = [], [], "status.phase=Running"
    async with Kube(lab.plan.kubeconfig) as kube:
        for number in range(_SINGLES):
            singles.append(
                (await burst(kube, "mig", [fabric.slice_pod(f"one-{number}", fabric.MIX[0])], longest, running)).seconds
            )
        for _ in range(rounds):
            await clear(kube, "mig")
            wait_for(lambda: not any(lab.gpus(node.name) for node in lab.plan.shape.nodes), "the slices to go")
            rates.append((await burst(kube, "mig", mix(16 * lab.plan.shape.mig_nodes), longest, running)).rate)
    return {"seconds_for_one_pod": spread(singles), "pods_per_second": spread(rates)}

"""Steady churn on real components, while the service, the agents, the API server and slurmctld are killed in turn.

The first replica is killed only while it warms up. From then on it leads, and its memory, tasks and files are sampled.
"""

import itertools
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from gresgate.bench.figures import Report, machine
from gresgate.core.mig.gpu_node import Place
from gresgate.kube import paths
from gresgate.lab import startup
from gresgate.lab.api import ApiError, pod_path
from gresgate.lab.auditor import Auditor
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.user import User

_VALUES = {"slurm": {"loans": {"idleSeconds": 1}, "nodePollSeconds": 1}}
_SHAPE = Shape(mig_nodes=4, slurm_nodes=0, shared_nodes=2, gpus=4, slurm="real", replicas=2, values=_VALUES)
_PROFILES = ("1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb")
_AT_ONCE = {("mig", "slice"): 60, ("shared", "slice"): 4, ("shared", "whole"): 3}  # unfinished pods
_SBATCH_JOBS = 2
_RUN = {"lab.gresgate.io/run-seconds": "1"}
_WARM_UP, _MOST_GROWTH = 0.25, 1.1  # as a share of the run, and from its first third after that to its last
_FEWEST_FAULTS, _LONGEST_PAUSE = 10, 30
_SETTLE_SECONDS = 300
_OUTAGES = (ApiError, LabError, httpx.TransportError)


def measure(seconds: float, seed: int, say: Callable[[str], object]) -> Report:
    say("Starting a lab with real Slurm")
    with startup.temporary(_SHAPE) as lab:
        return _Soak(lab, seconds, random.Random(seed), say).run()


def has_passed(report: Report) -> bool:
    return not (report["doubled"] or report["leaked"] or report["grown"])


class _Soak:
    def __init__(self, lab: Lab, seconds: float, rng: random.Random, say: Callable[[str], object]) -> None:
        self._lab, self._seconds, self._rng, self._say = lab, seconds, rng, say
        self._slurm, self._auditor = Operator(lab.plan), Auditor(lab)
        self._began, self._over = time.monotonic(), threading.Event()
        self._numbers, self._victims = itertools.count(), self._next_victims()
        self._sbatch_jobs: set[int] = set()
        self._finished: Counter[str] = Counter()
        self._kills: Counter[str] = Counter()
        self._doubled: list[str] = []
        self._samples: list[dict[str, float]] = []

    def run(self) -> Report:
        pause = min(_LONGEST_PAUSE, self._seconds / _FEWEST_FAULTS / 2)
        steps = {self._keep_busy: 0.1, self._audit: 0.5, self._sample: 2, self._kill: pause}
        with ThreadPoolExecutor(len(steps)) as pool:
            threads = [pool.submit(self._repeat, step, pause) for step, pause in steps.items()]
            try:
                self._over.wait(self._seconds)
            finally:  # or an interrupt would wait for the threads for ever
                self._over.set()
        for thread in threads:
            thread.result()
        self._say("Waiting for all to be given back")
        with suppress(LabError):
            wait_for(lambda: not self._left(), "all to be given back", _SETTLE_SECONDS)
        leader = self._growth()
        return {
            "seconds": self._seconds,
            "pods": dict(self._finished),
            "kills": dict(self._kills),
            "audits": self._auditor.looks,
            "doubled": [*self._doubled, *self._auditor.violations],
            "leaked": self._left(),
            "leader": leader,
            "grown": [name for name, figures in leader.items() if figures["late"] > _MOST_GROWTH * figures["early"]],
            "machine": machine(self._lab),
        }

    @property
    def _is_warm(self) -> bool:
        return time.monotonic() > self._began + _WARM_UP * self._seconds

    def _repeat(self, step: Callable[[], None], pause: float) -> None:
        try:
            while not self._over.wait(pause):
                with suppress(*(() if step == self._kill else _OUTAGES)):
                    step()
        finally:
            self._over.set()

    def _keep_busy(self) -> None:
        unfinished = self._reap()
        for (namespace, kind), most in _AT_ONCE.items():
            for _ in range(most - unfinished[namespace, kind]):
                limits = {"gpu": 1} if kind == "whole" else {self._rng.choice(_PROFILES): 1}
                name = f"{kind}-{next(self._numbers)}"
                User(self._lab.api, namespace).create(name, limits, annotations=_RUN, restartPolicy="Never")
        self._sbatch_jobs &= set(self._slurm.live_jobs())
        if len(self._sbatch_jobs) < _SBATCH_JOBS:
            self._sbatch_jobs.add(self._slurm.sbatch_gpus(1, script="#!/bin/sh\nsleep 1\n"))

    def _reap(self) -> Counter[tuple[str, str]]:
        """Deletes the pods that have finished, and counts the others."""
        unfinished: Counter[tuple[str, str]] = Counter()
        for pod in self._lab.api.items(paths.PODS):
            namespace, name, phase = pod["metadata"]["namespace"], pod["metadata"]["name"], pod["status"]["phase"]
            if phase in ("Succeeded", "Failed"):
                self._lab.api.delete(pod_path(namespace, name))
                self._finished[phase.lower()] += 1
            else:
                unfinished[namespace, name.partition("-")[0]] += 1
        return unfinished

    def _audit(self) -> None:
        """Looks for a place that two pods have, in the ledgers and in the kubelets' containers, and then at Slurm."""
        for record in self._lab.api.items(paths.GPU_NODES):
            allotted = record["spec"].get("allocations", ())
            places = [Place(each["gpu"], each["profile"], each["start"], each["size"]) for each in allotted]
            if any(one.overlaps(other) for one, other in itertools.combinations(places, 2)):
                self._doubled.append(f"the ledger of {record['metadata']['name']} allots a place twice: {allotted}")
        for node in _SHAPE.nodes:
            pods = self._lab.order(node.name, "containers")
            devices = Counter(device for containers in pods.values() for device in set(containers.values()))
            self._doubled += (
                f"{count} pods have {name} of {node.name}" for name, count in devices.items() if count > 1
            )
        self._auditor.look()

    def _sample(self) -> None:
        if (
            self._is_warm
            and (process := self._lab.processes.find("gresgate-0"))
            and self._lab.metric("gresgate_leader")
        ):
            tasks, memory = self._lab.metric("gresgate_tasks"), process.memory_info().rss / 2**20
            self._samples.append({"memory_mib": round(memory, 1), "tasks": tasks, "open_files": process.num_fds()})

    def _growth(self) -> dict[str, dict[str, float]]:
        third = len(self._samples) // 3
        parts = {"early": self._samples[:third], "late": self._samples[-third:]}
        return {
            name: {when: statistics.median(sample[name] for sample in part) for when, part in parts.items()}
            for name in (self._samples[0] if third else ())
        }

    def _next_victims(self) -> Iterator[str]:
        for victim in itertools.cycle(("gresgate-0", "gresgate-1", "agent", "apiserver", "agent", "slurmctld")):
            if not (victim == "gresgate-0" and self._is_warm):
                yield victim

    def _kill(self) -> None:
        lab, victim = self._lab, next(self._victims)
        self._say(f"{self._finished.total()} pods have finished; killing {victim}")
        self._kills[victim.partition("-")[0]] += 1
        if victim in ("agent", "slurmctld"):
            node = self._rng.choice(_SHAPE.nodes).name if victim == "agent" else None
            lab.stop(victim, node)
            lab.start(victim, node=node)
        else:
            # The other replica stays down until the first leads.
            lab.processes.stop(victim)
            if victim == "gresgate-1":
                wait_for(lambda: lab.metric("gresgate_leader"), "the first replica to lead", 90)
            lab.processes.start(victim)
            lab.processes.wait_for("apiserver", lambda: lab.api.answers("/readyz"))
            lab.wait_for_replicas()
        for name in ("scheduler-0", "scheduler-1"):  # which exit when they lose their lease, to be started again
            lab.processes.restart_if_exited(name)

    def _left(self) -> list[str]:
        api = self._lab.api
        specs = [record["spec"] for record in api.items(paths.GPU_NODES)]
        counts = {
            "unfinished pods": self._reap().total(),
            "ResourceClaims": len(api.items(f"/apis/{paths.DRA}/resourceclaims")),
            "Slurm jobs": len(self._slurm.live_jobs()),
            "allocations": sum(len(spec.get("allocations", ())) for spec in specs),
            "loans": sum(len(spec.get("loans", ())) for spec in specs),
            "slices": sum(len(self._lab.gpus(node.name)) for node in _SHAPE.nodes),
        }
        return [f"{count} {what}" for what, count in counts.items() if count]

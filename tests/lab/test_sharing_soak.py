"""sbatch jobs, whole-GPU pods and slice pods take turns on real Slurm, while gresgate is killed and jobs are cancelled.

A hand-over is counted when a GPU is seen in use by a job that did not have it before: by an sbatch job's own record, by
a pod's containers, or by MIG being on under a loan. SOAK_HANDOVERS sets how many are needed.
"""

import itertools
import json
import os
import random
import shlex
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from gresgate.agent.plugin import socket_in
from gresgate.lab.api import ApiError, pod_path
from gresgate.lab.auditor import Auditor
from gresgate.lab.plan import KILL_WAIT_SECONDS, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.operator import Operator
from tests.support import gpu_job
from tests.support.labs import on
from tests.support.shared_nodes import is_whole_and_unused, run, running_sbatch, stopped

pytestmark = pytest.mark.long

SLURM = {"loans": {"idleSeconds": 0.1}, "pollSeconds": 0.25, "nodePollSeconds": 1}
SHAPE = Shape(mig_nodes=0, slurm_nodes=0, shared_nodes=4, gpus=2, slurm="real", values={"slurm": SLURM})
NODES = [node.name for node in SHAPE.nodes]
HANDOVERS = int(os.environ.get("SOAK_HANDOVERS", "500"))
AT_ONCE = {"sbatch": 3, "whole": 4, "slice": 3}
PROFILES = ("1g.10gb", "3g.40gb", "4g.40gb", "7g.80gb", "7g.80gb")


class Soak:
    def __init__(self, lab, user, records):
        self._lab, self._user, self._records = lab, user, records
        self._slurm, self._rng, self._numbers = Operator(lab.plan), random.Random(8), itertools.count()
        self._over = threading.Event()
        self._batch_jobs = set()
        self.auditor, self.faults = Auditor(lab), Counter()
        records.touch()

    def recorded(self):
        return [json.loads(line) for line in self._records.read_text().splitlines(keepends=True) if line.endswith("\n")]

    def violations(self):
        return self.auditor.violations + [record for record in self.recorded() if record["shared"]]

    def handovers(self):
        of_sbatch = sum(len(record["gpus"]) for record in self.recorded())
        return Counter(kind for kind, *_ in list(self.auditor.used)) + Counter(sbatch=of_sbatch)

    def sbatch(self, gpus, node="", seconds=0.3):
        show = f"{self._lab.real_slurm.programs}/scontrol -d show job $SLURM_JOB_ID"
        words = (sys.executable, "-IS", gpu_job.__file__, self._lab.plan.control_socket, self._records, seconds)
        script = f"#!/bin/sh\n{show} | {shlex.join(map(str, words))}\n"
        return self._slurm.sbatch_gpus(gpus, node, user="root", script=script)

    @contextmanager
    def running(self):
        """Yields a function that raises what any of the threads has raised."""
        with ThreadPoolExecutor() as pool:
            steps = {self.auditor.look: 0.1, self._keep_busy: 0.2, self._break_something: 3}
            threads = [pool.submit(self._repeat, step, pause) for step, pause in steps.items()]
            try:
                yield lambda: [thread.result() for thread in threads if thread.done()]
            finally:
                self._over.set()
        for thread in threads:
            thread.result()

    def _repeat(self, step, pause):
        while not self._over.wait(pause):
            step()

    def _keep_busy(self):
        self._batch_jobs &= set(self._slurm.live_jobs())
        if len(self._batch_jobs) < AT_ONCE["sbatch"]:
            self._batch_jobs.add(self.sbatch(self._rng.choice((1, 1, 2))))
        pods = self._user.pods()
        finished = {pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Succeeded"}
        for name in finished:
            self._user.delete(name)
        unfinished = Counter(
            name.partition("-")[0] for pod in pods if (name := pod["metadata"]["name"]) not in finished
        )
        for kind in ("whole", "slice"):
            if unfinished[kind] < AT_ONCE[kind]:
                self._create_pod(kind)

    def _create_pod(self, kind):
        limits = {"gpu": self._rng.choice((1, 1, 2))} if kind == "whole" else {self._rng.choice(PROFILES): 1}
        seconds = {"run-seconds": 12 if self._rng.random() < 0.03 else 0.7, "stop-seconds": 1}
        annotations = {f"lab.gresgate.io/{key}": str(value) for key, value in seconds.items()}
        with suppress(ApiError):  # the webhook is down
            self._user.create(f"{kind}-{next(self._numbers)}", limits, annotations=annotations, restartPolicy="Never")

    def _break_something(self):
        """Kills the service or an agent, and cancels jobs meanwhile. Some outages outlast all but the fence."""
        part, node = self._rng.choice([("gresgate", None), *(("agent", node) for node in self._rng.sample(NODES, 2))])
        self.faults[part] += 1
        with stopped(self._lab, part, node):
            is_long = self.faults[part] % 3 == 1
            jobs = self.auditor.running("pod", "loan")
            for job in jobs if is_long and not node else self._rng.sample(jobs, min(1, len(jobs))):
                self._slurm.scancel(job)
                self.faults["scancel"] += 1
            self._over.wait(KILL_WAIT_SECONDS + 2 if is_long else self._rng.random())
        if node:
            wait_for(socket_in(self._lab.plan.root_of(node)).exists, "the agent to listen")
        for pod in self._user.pods() if node else ():
            if pod["status"]["phase"] == "Pending" and pod["spec"].get("nodeName") == node:
                self._nudge(pod["metadata"]["name"])

    def _nudge(self, name):
        """Changes a pod, so that the kubelet tries to prepare it again now and not in a minute."""
        with suppress(ApiError):  # it has gone
            self._lab.api.patch(
                pod_path("shared", name), {"metadata": {"annotations": {"try": str(next(self._numbers))}}}
            )


def test_no_gpu_is_doubled_in_hundreds_of_handovers_and_all_are_whole_at_the_end(lab, shared, slurm, tmp_path):
    soak = Soak(lab, shared, tmp_path / "records")
    with soak.running() as raise_errors:

        def is_through():
            raise_errors()
            assert soak.violations() == []
            return soak.handovers().total() >= HANDOVERS

        wait_for(is_through, "the hand-overs", 60 + HANDOVERS)

    def has_settled():
        soak.auditor.look()
        return not slurm.live_jobs() and all(pod["status"]["phase"] == "Succeeded" for pod in shared.pods())

    wait_for(has_settled, "every pod and job to finish", 120)
    print(dict(soak.handovers()), dict(soak.faults), f"{soak.auditor.looks} looks")
    assert soak.violations() == []
    assert min(soak.handovers()[kind] for kind in ("sbatch", "pod", "loan")) >= HANDOVERS // 20
    assert min(soak.faults[fault] for fault in ("gresgate", "agent", "scancel")) > 0
    for node in NODES:
        running_sbatch(slurm, SHAPE.gpus, node)
        assert is_whole_and_unused(lab, node)


def test_without_the_epilog_the_auditor_and_the_sbatch_job_both_see_a_gpu_doubled(lab, shared, slurm, tmp_path):
    soak = Soak(lab, shared, tmp_path / "records")
    (without := lab.plan.root_of(NODES[0]) / "no-epilog").touch()
    run(shared, {"whole-pod": {"gpu": SHAPE.gpus}}, **on(NODES[0]))
    try:
        with stopped(lab, "gresgate"):
            slurm.scancel(shared.job_of("whole-pod"))
            soak.sbatch(1, NODES[0], seconds=2)
            wait_for(lambda: soak.auditor.look() or soak.recorded(), "the sbatch job to run")
    finally:
        without.unlink()
    assert [gpu["pods"] for gpu in soak.recorded()[0]["shared"]] == [["shared/whole-pod"]] * 2
    assert any("whole-pod" in violation for violation in soak.auditor.violations)

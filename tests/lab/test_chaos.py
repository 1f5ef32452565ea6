"""Three hundred mixed pods on two replicas, while gresgate, the API server and slurmctld are killed again and again."""

import asyncio
import itertools
import random
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from gresgate.cluster.cache import Cache
from gresgate.core.mig.gpu_node import GpuNode
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.lab.api import ApiError
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import slices_seen

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=3, slurm_nodes=2, slurm_mig_nodes=1, gpus=4, slurm="real", replicas=2)
PODS, BATCH = 300, 25
PROFILES = ("1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb")


@contextmanager
def watching_ledgers(lab):
    """Collects every version of every GpuNode that a watch shows."""
    seen, over = [], threading.Event()

    async def watch():
        async with Kube(lab.plan.kubeconfig) as kube:
            cache = Cache.of_all(kube, paths.GPU_NODES, GpuNode)
            async with cache.watching(lambda record, *_: seen.append(record)):
                running = asyncio.create_task(cache.run())
                await asyncio.to_thread(over.wait)
                running.cancel()

    watcher = threading.Thread(target=lambda: asyncio.run(watch()))
    watcher.start()
    try:
        yield seen
    finally:
        over.set()
        watcher.join()


def create(user, name, limits):
    with suppress(httpx.TransportError):
        try:
            return user.create(name, limits, annotations={"lab.gresgate.io/run-seconds": "1"}, restartPolicy="Never")
        except ApiError as error:
            return error.status == 409


def test_every_pod_finishes_no_slice_is_owned_twice_and_nothing_is_left(lab, mig, hpc, slurm):
    rng, processes = random.Random(6), lab.processes
    victims = itertools.cycle(["gresgate-0", "gresgate-1", "apiserver", "gresgate-1", "gresgate-0", "slurmctld"])
    with watching_ledgers(lab) as ledgers:
        for number in range(PODS):
            user = hpc if number % 5 == 0 else mig
            limits = rng.choice([{"gpu": 1}, {"1g.10gb": 1}]) if user is hpc else {rng.choice(PROFILES): 1}
            wait_for(lambda: create(user, f"pod-{number}", limits), "the pod to be admitted", 60)  # noqa: B023
            if number % BATCH == BATCH - 1:
                victim = next(victims)
                if victim == "slurmctld":
                    lab.stop(victim), lab.start(victim)
                else:
                    processes.stop(victim), processes.start(victim)
                    processes.wait_for("apiserver", lambda: lab.api.answers("/readyz"))

        def finished():
            return lab.api.items(paths.PODS, fieldSelector="status.phase!=Succeeded", limit="1") == []

        wait_for(finished, "every pod to finish", 240)

    pods = lab.api.items(paths.PODS)
    assert len(pods) == PODS
    assert all("no-slice" not in slices_seen(pod).values() for pod in pods if "resourceClaims" in pod["spec"])
    assert len(ledgers) > PODS
    for record in ledgers:
        assert not any(a.overlaps(b) for a, b in itertools.combinations(record.spec.allocations, 2))
    wait_for(lambda: not slurm.live_jobs(), "every placeholder to end")
    wait_for(lambda: not any(lab.gpus(node.name) for node in lab.plan.shape.nodes), "every slice to be destroyed")

"""What the running agent tells the service of fences and of the Epilog, and how soon."""

import asyncio
import os
from contextlib import asynccontextmanager

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.agent import loop
from gresgate.agent.carver import Carver
from gresgate.agent.switches import COOL_OFF_SECONDS
from gresgate.core.mig.gpu_node import GpuNode, LoanState, SlurmGpus
from gresgate.kube import paths
from gresgate.kube.client import Json, Patch
from gresgate.lab.played import host as played
from gresgate.nvml.driver import Nvml
from tests.simulation.api import Api, Client
from tests.simulation.clock import run_in_virtual_time
from tests.support.shared_node import ALONE, IN_SLURM, SECOND, SharedNode, ledger, loan, piece, whole
from tests.support.waiting import until

GRANTED, OPEN, RETURNING = map(loan, LoanState)
TRAIN = whole("train", SECOND, job=5)


class Service:
    """Writes the ledger of a running agent, and reads its report."""

    def __init__(self, kube, agent):
        self._kube, self._agent = kube, agent

    @property
    def status(self):
        return (self._agent.record() or GpuNode(None)).status

    async def write(self, spec):
        patch = [{"op": "add", "path": "/spec", "value": msgspec.to_builtins(spec)}]
        await self._kube.patch(f"{paths.GPU_NODES}/node", patch, Json, Patch.JSON)

    async def sees(self, condition, within=20):
        await until(lambda: condition(self.status), within)


@asynccontextmanager
async def running(node):
    kube = Client(Api())
    await kube.create(paths.NODES, {"metadata": {"name": "node"}}, Json)
    runtime = {"status": {"nodeInfo": {"containerRuntimeVersion": played.RUNTIME}}}
    await kube.patch(f"{paths.NODES}/node/status", runtime, Json)
    await kube.create(paths.GPU_NODES, {"metadata": {"name": "node"}, "spec": msgspec.to_builtins(node.spec)}, Json)
    agent = loop.Agent(kube, "node", node.carver)
    task, service = asyncio.create_task(agent.run()), Service(kube, agent)
    try:
        await service.sees(lambda status: status.surveyed)
        yield service
    finally:
        node.nvml.fail()
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
def node(tmp_path):
    return SharedNode(tmp_path, IN_SLURM)


def test_each_step_of_a_loan_is_answered_at_once_and_a_failed_return_is_soon_tried_again(node):
    async def main():
        async with running(node) as service:
            await service.write(ledger(IN_SLURM, GRANTED))
            await service.sees(lambda status: status.fenced == ("loan-7",), within=0.1)
            await service.write(ledger(IN_SLURM, OPEN))
            await service.sees(lambda status: not status.gpus[0].whole, within=0.1)
            node.nvml.fail("enable")
            await service.write(ledger(IN_SLURM, RETURNING))
            await service.sees(lambda status: status.gpus[0].fixed and status.fenced, within=0.1)
            node.nvml.fail()
            await service.sees(lambda status: status.gpus[0].whole and not status.fenced, within=1.1)

    run_in_virtual_time(main())


async def test_a_fence_goes_up_during_a_slow_pass_which_does_not_take_it_down(node, monkeypatch):
    async with running(node) as service:
        monkeypatch.setattr(loop, "_HUNG_SECONDS", 0.01)
        node.nvml.hang("open")
        await service.write(ledger(IN_SLURM, GRANTED))
        await service.sees(lambda status: status.problem)
        monkeypatch.undo()
        await service.write(ledger(IN_SLURM, GRANTED, TRAIN))
        await service.sees(lambda status: status.fenced == ("loan-7", "train-attempt"))
        with (node.host.fences / "5").open() as fence:
            node.nvml.fail()
            await service.sees(lambda status: status.slices)
            assert os.fstat(fence.fileno()).st_nlink == 1


@pytest.mark.parametrize(
    ("spec", "fenced", "ended"),
    [(ledger(IN_SLURM, OPEN), [7], []), (ledger(ALONE, piece("small")), [], ["small"])],
    ids=["a loan", "a pod"],
)
async def test_a_switch_that_hangs_keeps_fences_ends_pods_and_is_not_repeated(node, monkeypatch, spec, fenced, ended):
    async with running(node) as service:
        node.nvml.hang("enable")
        monkeypatch.setattr(loop, "_HUNG_SECONDS", 0.5)
        await service.write(spec)
        await service.sees(lambda status: "NVML has not answered" in status.problem)
        assert (node.fenced, len(service.status.fenced)) == (fenced, len(fenced))
        assert [fault.pod_uid for fault in service.status.faults if fault.fatal] == ended
        successor = Carver(Nvml(node.host.proc), node.host, clock=lambda: node.now)
    node.nvml.set_gpu(0, "OFF")
    for node.now, fixed, mode in ((0, "its last switch hung", "OFF"), (COOL_OFF_SECONDS, "", "ON")):
        assert (successor.reconcile(spec, node.node).status.gpus[0].fixed, node.modes[0]) == (fixed, mode)


def run_epilog(node, at):
    node.host.fences.mkdir(parents=True, exist_ok=True)
    node.host.epilog_ran.touch()
    os.utime(node.host.epilog_ran, (at, at))


def test_only_an_epilog_that_ran_under_this_slurmd_is_proof_and_awaited_proof_is_seen_soon_without_nvml(node):
    async def main():
        async with running(node) as service:
            run_epilog(node, 999)
            await service.write(replace(IN_SLURM, epilog_tried_since=1000))
            await asyncio.sleep(3)
            assert service.status.epilog_ran_since == 0
            node.nvml.fail("open")
            run_epilog(node, 1000)
            await service.sees(lambda status: status.epilog_ran_since == 1000, within=0.5)
            assert service.status.surveyed
            await service.write(replace(IN_SLURM, slurm=SlurmGpus(2, "DeviceFile", 1001)))
            await service.sees(lambda status: status.epilog_ran_since == 0, within=0.1)

    run_in_virtual_time(main())


def test_proof_is_polled_for_only_while_it_is_awaited_and_an_external_node_has_none(node):
    proof, awaited = node.carver.epilog, replace(IN_SLURM, epilog_tried_since=1000)
    assert proof.next_look(IN_SLURM, 0) is None
    assert [proof.next_look(awaited, now) for now in (5, 60, 3600)] == [0.25, 0.25, None]
    run_epilog(node, 1000)
    external = replace(IN_SLURM, slurm=SlurmGpus(2))
    assert (proof.ran_since(external), proof.next_look(external, 0)) == (0, None)

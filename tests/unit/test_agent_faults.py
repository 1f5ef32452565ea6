"""The agent on the stand-in NVML, when a GPU fails, something holds it, or NVML hangs."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import grpc
import httpx
import msgspec
import pytest

from gresgate.agent import absences, loop, protocol
from gresgate.agent.carver import Carver
from gresgate.agent.endpoints import listening
from gresgate.agent.holdings import claim_of
from gresgate.agent.whole_gpus import why_mig_must_wait
from gresgate.core.mig.gpu_node import GpuNodeSpec, Place
from gresgate.kube import paths
from gresgate.kube.client import Json
from gresgate.lab.played import host as played
from gresgate.lab.ports import allot_ports
from gresgate.nvml.driver import Nvml
from tests.simulation.api import Api, Client
from tests.support.fake_nvml import fake_nvml
from tests.support.records import allocations_for, ready_node, slice_pod
from tests.support.waiting import until


def allocation(uid, gpu, start=0):
    (only,) = allocations_for(slice_pod({"1g.10gb": 1}, uid), [Place(gpu, "1g.10gb", start, 1)])
    return only


HEALTHY, AILING, LATER = allocation("healthy", "GPU-1"), allocation("ailing", "GPU-2"), allocation("later", "GPU-1", 1)


@pytest.fixture
def host(tmp_path):
    return played.boot(tmp_path)


@pytest.fixture
def nvml(host):
    stand_in = fake_nvml(host.proc)
    yield stand_in
    stand_in.fail()


@pytest.fixture
def carver(host, nvml):
    return Carver(Nvml(host.proc), host)


def run(carver, *allocations):
    wanted = GpuNodeSpec("pool", True, False, allocations)
    return carver.reconcile(wanted, ready_node(), list(map(claim_of, allocations)))


def doomed(status):
    return {fault.pod_uid for fault in status.faults if fault.fatal}


@pytest.mark.parametrize("nameless", [False, True])
@pytest.mark.parametrize(("how", "state", "evicted"), [("unknown", "Unavailable", set()), ("lost", "Lost", {"ailing"})])
def test_a_failing_gpu_is_the_only_one_taken_out_and_ends_its_pods_only_if_it_is_lost(
    carver, nvml, nameless, how, state, evicted
):
    run(carver, HEALTHY, AILING)
    nvml.break_gpu(1, how, nameless)
    status, prepared = run(carver, HEALTHY, AILING, LATER)
    assert (status.problem, [gpu.state for gpu in status.gpus], doomed(status)) == ("", ["Ready", state], evicted)
    assert claim_of(LATER) in prepared


def test_a_pod_keeps_its_slice_through_a_survey_that_misses_its_gpu(carver, host, nvml):
    before = run(carver, HEALTHY, AILING)
    nvml.set_count(1)
    assert [(fault.pod_uid, fault.fatal) for fault in run(carver, HEALTHY, AILING).status.faults] == [("ailing", False)]
    nvml.set_count(2)
    assert run(carver, HEALTHY, AILING) == before
    assert played.device_paths(host, before.prepared[claim_of(AILING)]["main"])


@pytest.mark.parametrize(
    ("meanwhile", "evicted"),
    [("nothing", {"ailing"}), ("it runs", set()), ("another is unreadable", set()), ("the driver was down", set())],
)
def test_a_gpu_that_stays_away_ends_only_pods_that_wait_for_it(carver, nvml, monkeypatch, meanwhile, evicted):
    if meanwhile == "it runs":
        run(carver, AILING)
    nvml.set_count(1)
    monkeypatch.setattr(absences, "monotonic", lambda: 0)
    assert not doomed(run(carver, AILING).status)
    if meanwhile == "another is unreadable":
        nvml.break_gpu(0, "unknown", nameless=True)
    if meanwhile == "the driver was down":
        nvml.fail("open")
        run(carver, AILING)
        nvml.fail()
    monkeypatch.setattr(absences, "monotonic", lambda: 600)
    assert doomed(run(carver, AILING).status) == evicted


def test_a_switch_to_mig_that_dcgm_blocks_names_it_and_goes_through_once_it_lets_go(carver, host, nvml):
    for pid, name, device in ((41, "nv-hostengine", "/dev/nvidia1"), (42, "on-another-gpu", "/dev/nvidia10")):
        (host.proc / f"{pid}/fd").mkdir(parents=True)
        (host.proc / f"{pid}/fd/3").symlink_to(device)
        (host.proc / f"{pid}/comm").write_text(f"{name}\n")
    nvml.set_activation(0, "in use")
    for _ in ("first try", "while the switch is pending"):
        assert run(carver).status.gpus[0].problem.endswith("holds it open until MIG is on: nv-hostengine (pid 41)")
    nvml.set_activation(0, "works")
    assert run(carver).status.gpus[0].state == "Ready"


def test_a_gpu_that_only_a_reboot_can_reset_says_so(carver, nvml):
    nvml.set_activation(0, "needs reset")
    assert run(carver).status.gpus[0].problem == "GPU 0: MIG is on once the GPU has been reset; reboot the node"


@pytest.fixture
def kubelet():
    """Its folder, the containers of the one pod that it lists, and its server."""
    containers = []

    def list_pods(_request, _context):
        pod = {"namespace": "team", "name": "notebook", "containers": containers}
        return protocol.PodResourcesList(pod_resources=[pod])

    method = grpc.unary_unary_rpc_method_handler(list_pods, response_serializer=protocol.PodResourcesList.serialize)
    handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", {"List": method})
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as threads:  # tmp_path is too long for a socket
        Path(folder, "pod-resources").mkdir()
        server = grpc.server(threads, [handler])
        server.add_insecure_port(f"unix:{folder}/pod-resources/kubelet.sock")
        server.start()
        yield Path(folder), containers, server
        server.stop(None).wait()


def through_dra(driver):
    return {"dynamic_resources": [{"claim_resources": [{"driver_name": driver}]}]}


@pytest.mark.parametrize("idle", [{"devices": [{"resource_name": "nvidia.com/gpu"}]}, through_dra("gpu.nvidia.com")])
def test_mig_stays_off_until_an_idle_whole_gpu_pod_has_ended(host, nvml, kubelet, idle):
    folder, containers, _ = kubelet
    carver = Carver(Nvml(host.proc), host, partial(why_mig_must_wait, folder))
    containers += [{"devices": [{"resource_name": "rdma/hca"}]}, through_dra("compute-domain.nvidia.com"), idle]
    assert [gpu.problem.endswith("kubectl -n team delete pod notebook") for gpu in run(carver).status.gpus] == [
        True
    ] * 2
    containers.pop()
    assert [gpu.state for gpu in run(carver).status.gpus] == ["Ready"] * 2


def test_mig_stays_off_while_the_kubelet_does_not_answer(host, nvml, kubelet):
    folder, _, server = kubelet
    server.stop(None).wait()
    (folder / "pod-resources/kubelet.sock").touch()
    status, _ = run(Carver(Nvml(host.proc), host, partial(why_mig_must_wait, folder)))
    assert all("the kubelet does not say" in gpu.problem for gpu in status.gpus)


async def test_a_kubelet_that_is_shutting_down_is_not_asked_over_and_over(kubelet):
    async def go_away(reader, writer):
        with closing(writer), suppress(ConnectionError):
            writer.write(bytes.fromhex("000000 04 00 00000000"))  # HTTP/2's SETTINGS
            writer.write(bytes.fromhex("000008 07 00 00000000 00000000 00000000"))  # and its GOAWAY
            await reader.read()

    folder, _, server = kubelet
    server.stop(None).wait()
    async with await asyncio.start_unix_server(go_away, folder / "pod-resources/kubelet.sock"):
        for _ in range(20):  # as the GOAWAY races the request
            assert (await asyncio.to_thread(why_mig_must_wait, folder)).endswith("UNAVAILABLE")


@asynccontextmanager
async def running_agent(carver, nvml):
    kube = Client(Api())
    await kube.create(paths.NODES, {"metadata": {"name": "node"}}, Json)
    runtime = {"status": {"nodeInfo": {"containerRuntimeVersion": played.RUNTIME}}}
    await kube.patch(f"{paths.NODES}/node/status", runtime, Json)
    spec = msgspec.to_builtins(GpuNodeSpec("pool", True, False, (HEALTHY,)))
    await kube.create(paths.GPU_NODES, {"metadata": {"name": "node"}, "spec": spec}, Json)
    agent = loop.Agent(kube, "node", carver)
    task = asyncio.create_task(agent.run())
    try:
        await agent.prepare(claim_of(HEALTHY))
        await until(lambda: agent.record().status.slices)
        yield agent
    finally:
        nvml.fail()
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_while_nvml_hangs_a_pod_can_end_the_probe_fails_and_the_node_says_why(carver, nvml, monkeypatch, address):
    port = allot_ports(["agent"])["agent"]
    probe = httpx.URL(scheme="http", host=address, port=port, path="/healthz")
    async with (
        running_agent(carver, nvml) as agent,
        listening(agent, address, port),
        httpx.AsyncClient(trust_env=False) as kubelet,
    ):
        assert (await kubelet.get(probe)).status_code == 200
        monkeypatch.setattr(loop, "_HUNG_SECONDS", 0.05)
        nvml.hang("open")
        restart = asyncio.create_task(agent.prepare(claim_of(HEALTHY)))
        await until(lambda: "NVML has not answered" in agent.record().status.problem)
        assert (await kubelet.get(probe)).status_code == 503

        restart.cancel()
        await asyncio.wait_for(agent.unprepare(claim_of(HEALTHY)), 5)
        monkeypatch.undo()
        nvml.fail()
        await until(lambda: not agent.record().status.slices[0].prepared)
        assert (await kubelet.get(probe)).status_code == 200


def test_an_agent_that_is_restarted_still_knows_which_pods_ended_while_it_hung(carver, host):
    run(carver, HEALTHY)
    carver.unprepare(claim_of(HEALTHY))
    assert run(Carver(Nvml(host.proc), host)).status.slices == ()

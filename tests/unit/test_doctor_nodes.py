"""What doctor says of GPU nodes, and that it says ok only of what it has seen."""

import msgspec
import pytest
from msgspec.structs import replace

from gresgate.commands.doctor import nodes
from gresgate.core import names
from gresgate.core.mig.gpu_node import Gpu, GpuNode, GpuNodeSpec, GpuNodeStatus, GpuState
from gresgate.core.objects.manifest import PodManifest
from gresgate.core.objects.node import Node
from gresgate.core.objects.records import Metadata
from gresgate.kube import paths
from tests.simulation.api import Api, Client

NODE = Node("gpu-1", boot_id="second", runtime="containerd://1.7.24")
READY, LOST = Gpu("a", 0, "H100", GpuState.READY), Gpu("b", 1, "H100", GpuState.LOST, "GPU 1: GPU is lost")


def carved(**status):
    return {NODE.name: GpuNode(Metadata(NODE.name), GpuNodeSpec(carve=True), GpuNodeStatus(**status))}


def pod(labels=(), container="main", limits=(), node=NODE.name):
    spec = {"nodeName": node, "containers": [{"name": container, "resources": {"limits": dict(limits)}}]}
    metadata = {"namespace": "team", "name": "pod", "labels": dict(labels)}
    return msgspec.convert({"metadata": metadata, "spec": spec}, PodManifest)


async def test_nothing_is_ok_where_there_is_no_gpu_node_to_check():
    assert [finding.result async for finding in nodes.gpu_nodes(Client(Api()), [Node("cpu-1")])] == ["skipped"]


@pytest.mark.parametrize(
    ("records", "result"),
    [
        ({}, "warning"),
        (carved(), "warning"),
        (carved(boot_id="first"), "warning"),
        (carved(boot_id="second", problem="containerd has CDI off"), "warning"),
        (carved(boot_id="second"), "ok"),
    ],
)
def test_a_runtime_with_cdi_off_by_default_is_ok_only_once_an_agent_has_seen_it_on(records, result):
    assert nodes.runtimes([NODE], records).result == result


@pytest.mark.parametrize(
    ("status", "result", "fix"),
    [
        ({"boot_id": "first", "gpus": (READY,)}, "failure", "agent.nodeSelector"),
        ({"boot_id": "second", "problem": "run nvidia-ctk"}, "failure", "run nvidia-ctk"),
        ({"boot_id": "second"}, "failure", "lists no GPU"),
        ({"boot_id": "second", "gpus": (LOST,)}, "failure", "GPU 1: GPU is lost"),
        ({"boot_id": "second", "gpus": (READY, LOST)}, "warning", "GPU 1: GPU is lost"),
    ],
)
def test_a_stale_report_a_problem_and_a_bad_gpu_are_each_named(status, result, fix):
    (finding,) = nodes.agents([NODE], carved(**status))
    assert (finding.result, NODE.name in finding.message, fix in finding.fix) == (result, True, True)


@pytest.mark.parametrize(
    ("rival", "label"),
    [
        (pod({"app": "nvidia-device-plugin-daemonset"}), "nvidia.com/gpu.deploy.device-plugin=false"),
        (pod({"app.kubernetes.io/name": "nvidia-device-plugin"}), "nvidia.com/gpu.deploy.device-plugin=false"),
        (pod({"app": "nvidia-mig-manager"}), "nvidia.com/gpu.deploy.mig-manager=false"),
        (pod({"nvidia-dra-driver-gpu-component": "kubelet-plugin"}, "gpus"), "nvidia.com/gpu.deploy.dra-driver=false"),
        (pod({"k8s-app": "nvidia-gpu-device-plugin"}), "gke-no-default-nvidia-gpu-device-plugin=true"),
    ],
)
def test_each_rival_is_named_with_the_label_that_keeps_it_off(rival, label):
    (finding,) = nodes.rivals([NODE], [rival], "failure")
    assert (finding.result, f"kubectl label node gpu-1 {label}" in finding.fix) == ("failure", True)


def test_a_rival_elsewhere_and_a_dra_driver_that_serves_no_gpus_are_not_in_the_way():
    elsewhere = pod({"app": "nvidia-mig-manager"}, node="gpu-2")
    domains = pod({"nvidia-dra-driver-gpu-component": "kubelet-plugin"}, "compute-domains")
    assert [finding.result for finding in nodes.rivals([NODE], [elsewhere, domains], "failure")] == ["ok"]


def test_a_device_plugin_of_any_name_shows_by_what_it_advertises():
    (finding,) = nodes.rivals([Node("gpu-1", allocatable={"nvidia.com/gpu": 8})], [], "failure")
    assert (finding.result, finding.message) == ("failure", "A device plugin advertises GPUs on gpu-1")


def test_a_whole_gpu_pod_on_a_carved_node_is_named():
    pods = [
        pod(limits={"nvidia.com/gpu": n}, node=node) for n, node in (("1", "gpu-1"), ("0", "gpu-1"), ("1", "other"))
    ]
    assert [f.fix for f in nodes.whole_gpu_pods([NODE], pods)] == ["Let it end, or: kubectl -n team delete pod pod"]


def test_a_pod_whose_whole_gpu_is_from_the_agent_is_not_named():
    served = pod(limits={"nvidia.com/gpu": "1"})
    served = replace(served, spec=replace(served.spec, scheduler_name=names.WHOLE_GPU_SCHEDULER))
    assert list(nodes.whole_gpu_pods([NODE], [served])) == []


async def test_a_device_plugin_fails_a_node_whose_whole_gpus_are_the_agents():
    kube = Client(Api())
    await kube.send("POST", paths.GPU_NODES, {"metadata": {"name": "gpu-1"}, "spec": {"wholeGpus": True}})
    found = [f async for f in nodes.gpu_nodes(kube, [Node("gpu-1", allocatable={"nvidia.com/gpu": 8})])]
    assert [finding.result for finding in found if finding.check == "gpu-operator"] == ["failure"]


def test_a_validator_that_was_turned_off_is_to_be_turned_on():
    (finding,) = nodes.validators([NODE, Node("gpu-2", labels={"nvidia.com/gpu.deploy.operator-validator": "false"})])
    assert "label node gpu-2 nvidia.com/gpu.deploy.operator-validator=true" in finding.fix


@pytest.mark.parametrize(("profiles", "warns"), [(["7g.79gb"], True), (["7g.79gb", "7g.80gb"], False), ([], False)])
def test_a_quota_on_an_old_spelling_alone_gets_a_warning(profiles, warns):
    hard = {"pods": "3"} | {f"requests.nvidia.com/mig-{profile}": "1" for profile in profiles}
    quota = msgspec.convert({"metadata": {"namespace": "team", "name": "q"}, "spec": {"hard": hard}}, nodes.Quota)
    fixes = [finding.fix for finding in nodes.quota_spellings([quota])]
    assert fixes == ["Add requests.nvidia.com/mig-7g.80gb: kubectl -n team edit quota q"] * warns

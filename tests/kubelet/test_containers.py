"""Real containers, each of which writes down the devices that it finds whenever it starts."""

import pytest

from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.tools import tool
from gresgate.lab.user import User, container
from gresgate.nvml.driver import Nvml
from tests.kubelet.real_node import IMAGE, NAME, RealNode, private_network, programs, why_no_real_kubelet
from tests.support.labs import gpu_node, running_lab
from tests.support.tiers import require

RECORD = "echo $NVIDIA_VISIBLE_DEVICES /usr/lib/* $(find /dev -type c -name 'nvidia*') >>/starts/$0"
COMMON = {"void", "/usr/lib/libcuda.so.1", "/dev/nvidiactl"}


@pytest.fixture(scope="module")
def module_node(tmp_path_factory):
    require("a real kubelet", why_no_real_kubelet())
    programs(), tool("etcd")  # fetched while the network is still there
    with private_network(), running_lab(tmp_path_factory, Shape(mig_nodes=0, slurm_nodes=0)) as lab:
        node = RealNode(lab)
        try:
            node.boot()
            node.start_agent()
            yield node
        finally:
            node.crash()


@pytest.fixture
def node(module_node):
    yield module_node
    user = User(module_node.lab.api, "mig")
    for pod in user.pods():
        user.delete(pod["metadata"]["name"])
    wait_for(lambda: not user.pods() and not devices_by_owner(module_node), "every slice to be destroyed", 60)


@pytest.fixture
def user(node):
    return User(node.lab.api, "mig")


def create(node, user, name, **limits_by_container):
    containers = [
        container(limits, each)
        | {
            "image": IMAGE,
            "command": ["/busybox", "sh", "-c", f"{RECORD}; trap exit TERM; sleep 86400 & wait", f"{name}.{each}"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
            "volumeMounts": [{"name": "starts", "mountPath": "/starts"}],
        }
        for each, limits in limits_by_container.items()
    ]
    volumes = [{"name": "starts", "hostPath": {"path": str(node.root / "starts")}}]
    user.create(name, {}, containers=containers, volumes=volumes, hostNetwork=True, automountServiceAccountToken=False)


def starts(node, name):
    path = node.root / "starts" / name
    return [set(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def devices_by_owner(node):
    """What the hardware holds, named from the ledger."""
    allocations = gpu_node(node.lab, NAME)["spec"].get("allocations", ())
    owners = {(a["gpu"], a["start"]): f"{a['pod']['name']}.{a['containers'][0]}" for a in allocations}
    devices = {}
    with (nvml := Nvml(node.root / "proc")).opened():
        for instance in (instance for card in nvml.cards() for instance in card.instances):
            devices.setdefault(owners.get((instance.gpu, instance.start)), set()).update(
                d.path for d in instance.devices
            )
    return devices


def test_each_container_gets_its_own_slices_whatever_its_environment_says(node, user):
    create(node, user, "pair", left={"1g.10gb": 2}, right={"3g.40gb": 1})
    create(node, user, "whole", main={"7g.80gb": 1})
    for name in ("pair.left", "pair.right", "whole.main"):
        assert wait_for(lambda name=name: starts(node, name), f"{name} to start", 50) == [
            devices_by_owner(node)[name] | COMMON
        ]


def test_a_burst_starts_without_the_kubelets_minute_of_delay_and_none_is_rejected(node, user):
    pods = [f"burst-{n}" for n in range(14)]
    for name in pods:
        create(node, user, name, main={"1g.10gb": 1})
    wait_for(lambda: all(starts(node, f"{name}.main") for name in pods), "all to start before any retry is due", 55)
    assert {f"{name}.main": starts(node, f"{name}.main")[0] - COMMON for name in pods} == devices_by_owner(node)


def test_after_a_reboot_a_pod_waits_for_the_late_agent_and_resumes_on_a_new_slice(node, user):
    create(node, user, "survivor", main={"2g.20gb": 1})
    uid = user.until_ready("survivor")["metadata"]["uid"]
    node.crash()
    node.boot()
    user.until("survivor", "wait for its claim", lambda: "FailedPrepareDynamicResources" in user.events("survivor"))
    assert len(starts(node, "survivor.main")) == 1
    node.start_agent()
    wait_for(lambda: len(starts(node, "survivor.main")) > 1, "the container to start again", 55)
    before, after = starts(node, "survivor.main")
    assert before != after == devices_by_owner(node)["survivor.main"] | COMMON
    assert user.until_ready("survivor")["metadata"]["uid"] == uid

"""Real containers, each of which writes down the devices that it finds whenever it starts."""

import pytest

from gresgate.kube import paths
from gresgate.lab.plan import NAMESPACE, REAL_NODE, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.site.images import BUSYBOX
from gresgate.lab.user import User, container
from tests.support.labs import gpu_node

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=0, slurm_nodes=0, slurm_mig_nodes=1, gpus=2, slurm="real", site=True)
AGENTS = paths.named(paths.namespaced("apps/v1", NAMESPACE, "daemonsets"), "gresgate-agent")
RECORD = "echo $NVIDIA_VISIBLE_DEVICES /usr/lib/* $(find /dev -type c -name 'nvidia*') >>/starts/$0"
COMMON = {"void", "/usr/lib/libcuda.so.1", "/dev/nvidiactl"}


@pytest.fixture
def user(lab):
    may_use_host_paths = {"pod-security.kubernetes.io/enforce": "privileged"}
    lab.api.patch(paths.named(paths.NAMESPACES, "hpc"), {"metadata": {"labels": may_use_host_paths}})
    return User(lab.api, "hpc")


def create(lab, user, name, **limits_by_container):
    containers = [
        container(limits, each)
        | {
            "image": BUSYBOX,
            "command": ["sh", "-c", f"{RECORD}; trap exit TERM; sleep 86400 & wait", f"{name}.{each}"],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
            "volumeMounts": [{"name": "starts", "mountPath": "/starts"}],
        }
        for each, limits in limits_by_container.items()
    ]
    volumes = [{"name": "starts", "hostPath": {"path": str(lab.plan.home / "starts"), "type": "DirectoryOrCreate"}}]
    user.create(name, {}, containers=containers, volumes=volumes, automountServiceAccountToken=False)


def starts(lab, name):
    path = lab.plan.home / "starts" / name
    return [set(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def devices_by_owner(lab):
    """What the hardware holds, named from the ledger."""
    allocations = gpu_node(lab, REAL_NODE)["spec"].get("allocations", ())
    owners = {(a["gpu"], a["start"]): f"{a['pod']['name']}.{a['containers'][0]}" for a in allocations}
    devices = {}
    for instance in lab.order(REAL_NODE, "instances"):
        devices.setdefault(owners.get((instance["uuid"], instance["start"])), set()).update(instance["devices"])
    return devices


def hold_agent_back(lab, held):
    lab.api.patch(AGENTS, {"spec": {"template": {"spec": {"nodeSelector": {"held": "back" if held else None}}}}})


def test_each_container_gets_its_own_slices_whatever_its_environment_says(lab, user):
    create(lab, user, "pair", left={"1g.10gb": 2}, right={"3g.40gb": 1})
    create(lab, user, "whole", main={"7g.80gb": 1})
    for name in ("pair.left", "pair.right", "whole.main"):
        assert wait_for(lambda name=name: starts(lab, name), f"{name} to start", 50) == [
            devices_by_owner(lab)[name] | COMMON
        ]


def test_a_burst_starts_without_the_kubelets_minute_of_delay_and_none_is_rejected(lab, user):
    pods = [f"burst-{n}" for n in range(14)]
    for name in pods:
        create(lab, user, name, main={"1g.10gb": 1})
    wait_for(lambda: all(starts(lab, f"{name}.main") for name in pods), "all to start before any retry is due", 55)
    assert {f"{name}.main": starts(lab, f"{name}.main")[0] - COMMON for name in pods} == devices_by_owner(lab)


def test_after_a_reboot_a_pod_waits_for_the_late_agent_and_resumes_on_a_new_slice(lab, user):
    create(lab, user, "survivor", main={"2g.20gb": 1})
    uid = user.until_ready("survivor")["metadata"]["uid"]
    lab.fail_node(REAL_NODE)
    hold_agent_back(lab, True)
    wait_for(lambda: not lab.api.get(AGENTS)["status"]["desiredNumberScheduled"], "the agent to be called off")
    lab.repair(REAL_NODE)
    user.until("survivor", "wait for its claim", lambda: "FailedPrepareDynamicResources" in user.events("survivor"))
    assert len(starts(lab, "survivor.main")) == 1
    hold_agent_back(lab, False)
    wait_for(lambda: len(starts(lab, "survivor.main")) > 1, "the container to start again", 55)
    before, after = starts(lab, "survivor.main")
    assert before != after == devices_by_owner(lab)["survivor.main"] | COMMON
    assert user.until_ready("survivor")["metadata"]["uid"] == uid

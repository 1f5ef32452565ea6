"""Slurm's newest release, with nodes that run no slurmd."""

import pytest

from gresgate.core import names
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import NEVER_READY, is_untouched, let_slurm_be_polled, on, patch_node

pytestmark = pytest.mark.long

SHAPE = Shape(
    mig_nodes=2, slurm="real", slurm_suite="forky", slurm_external=True, values={"slurm": {"registerNodes": True}}
)


def register(lab, node, wanted):
    patch_node(lab, node, {"metadata": {"labels": {names.EXTERNAL_NODE: "true" if wanted else None}}})


def until_registered(lab, *nodes):
    wait_for(lambda: set(lab.real_slurm.command("sinfo", "-hN", "-o%N").split()) == {"hpc-0", *nodes}, "Slurm's nodes")


def test_an_external_job_gates_its_pod_and_takes_it_away(lab, hpc, slurm):
    hpc.create("first", {"gpu": 1}, annotations=NEVER_READY)
    hpc.until("first", "be bound", lambda: hpc.node_of("first"))
    hpc.create("second", {"gpu": 1})
    hpc.until_waiting("second", "SlurmPending")
    lab.real_slurm.command("scancel", hpc.job_of("first"))
    hpc.until_gone("first")
    hpc.until_ready("second")


def test_a_labelled_node_is_registered_used_and_removed_only_once_it_is_idle(lab, hpc, slurm):
    register(lab, "mig-0", True)
    hpc.create("pod", {"2g.20gb": 1})
    assert hpc.until_ready("pod")["spec"]["nodeName"] == "mig-0"
    register(lab, "mig-0", False)
    wait_for(lambda: "DRAIN" in slurm.node("mig-0")["state"], "the drain")
    assert is_untouched(hpc, "pod")
    hpc.delete("pod")
    until_registered(lab)


def test_no_pod_dies_when_an_unused_node_is_deleted_and_slurmctld_restarts(lab, hpc, slurm):
    for registered in (["mig-0"], ["mig-0", "mig-1"]):  # in turn, since Slurm prefers the node that it got first
        register(lab, registered[-1], True)
        until_registered(lab, *registered)
    pods = {
        "excludes-it": ({"gpu": 1}, {}),
        "could-have-used-it": ({"1g.10gb": 1}, {}),
        "pinned": ({"1g.10gb": 1}, on("mig-0")),
    }
    for name, (limits, spec) in pods.items():
        hpc.create(name, limits, **spec)
        assert hpc.until_ready(name)["spec"]["nodeName"] != "mig-1"
    register(lab, "mig-1", False)
    until_registered(lab, "mig-0")
    lab.stop("slurmctld")
    lab.start("slurmctld")
    let_slurm_be_polled(lab)
    assert [slurm.state(hpc.job_of(name)) for name in pods] == ["RUNNING"] * 3
    assert all(is_untouched(hpc, name) for name in pods)


def test_a_waiting_pod_goes_on_when_a_node_that_its_job_excludes_is_deleted(lab, hpc, slurm):
    for node in ("mig-0", "mig-1"):
        register(lab, node, True)
    until_registered(lab, "mig-0", "mig-1")
    slurm.set_drain("mig-0", "bad fan")
    patch_node(lab, "mig-1", {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    hpc.create("pod", {"1g.10gb": 1})
    hpc.until_waiting("pod", "SlurmPending")
    first = hpc.job_of("pod")
    lab.real_slurm.command("scontrol", "delete", "nodename=hpc-0")
    lists = lab.metric("gresgate_slurm_calls_total", call="nodes")
    wait_for(lambda: lab.metric("gresgate_slurm_calls_total", call="nodes") > lists, "Slurm's nodes to be listed")
    let_slurm_be_polled(lab, 2)
    patch_node(lab, "mig-1", {"spec": {"taints": None}})
    assert hpc.until_ready("pod")["spec"]["nodeName"] == "mig-1"
    assert f"{first} excludes node hpc-0" in hpc.events("pod")["JobGivenBack"]

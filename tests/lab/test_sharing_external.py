"""Nodes that run no slurmd, on Slurm's newest release. gresgate registers two, and slurm.conf lists one."""

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.lab.plan import POOL_LABEL, Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import gpu_node, on, patch_node
from tests.support.shared_nodes import GPU, HURRIED, NODE, SMALL, gpus_of, granted, loans, run, run_gang

pytestmark = pytest.mark.long

SLURM = {"slurm": "real", "slurm_suite": "forky", "slurm_external": True}
SHAPE = Shape(
    mig_nodes=2, slurm_nodes=0, shared_nodes=1, gpus=3, **SLURM, values={"slurm": HURRIED | {"registerNodes": True}}
)
REGISTERED = ("mig-0", "mig-1")


@pytest.fixture(scope="module", autouse=True)
def registered(module_lab):
    for node in REGISTERED:
        patch_node(module_lab, node, {"metadata": {"labels": {POOL_LABEL: "shared"}}})
        wait_for(lambda node=node: (gpu_node(module_lab, node) or {}).get("spec", {}).get("onDemand"), "the new pool")
        patch_node(module_lab, node, {"metadata": {"labels": {names.EXTERNAL_NODE: "true"}}})
    wait_for(lambda: all(gpu_node(module_lab, node)["spec"].get("slurm") for node in REGISTERED), "Slurm's answer")


def test_a_pod_and_a_gang_have_the_gpus_of_their_jobs(lab, shared, slurm):
    run(shared, {"single": GPU}, **on("mig-0"))
    job, held = run_gang(lab, shared, {"gpu": 2}, size=2)
    assert held == {node: granted(slurm, job, node) for node in REGISTERED}
    assert gpus_of(lab, shared, "single") == granted(slurm, shared.job_of("single"), "mig-0")
    assert sorted([*held["mig-0"], *gpus_of(lab, shared, "single")]) == [0, 1, 2]


def test_a_node_for_which_slurm_names_no_gpu_takes_no_pod_and_says_why(shared):
    shared.create("pod", GPU, **on(NODE))
    shared.until("pod", "say why", lambda: "which of its GPUs" in " ".join(shared.events("pod").values()))
    assert not shared.node_of("pod")


def test_with_no_epilog_to_run_the_nodes_lend_nothing(shared, slurm):
    shared.create("pod", SMALL)
    shared.until_waiting("pod", Reason.NO_SLURM_NODE, "no slurmd")
    assert loans(slurm) == []

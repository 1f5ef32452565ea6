"""The chart is removed first, while a GPU is borrowed. No agent is left to make that GPU whole."""

import pytest

from gresgate.core.objects import switches
from gresgate.kube import paths
from gresgate.lab.plan import NAMESPACE, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.user import User
from tests.support.labs import gpu_node, gresgate
from tests.support.shared_nodes import NODE, SMALL, carved, loans, run

pytestmark = pytest.mark.long

VALUES = {"slurm": {"loans": {"idleSeconds": 600}}}
SHAPE = Shape(mig_nodes=0, slurm_nodes=0, shared_nodes=1, fence_seconds=1, values=VALUES)


def test_the_loan_is_cancelled_and_its_fence_keeps_the_carved_gpu_from_the_next_job(module_lab):
    lab, shared, slurm = module_lab, User(module_lab.api, "shared"), Operator(module_lab.plan)
    run(shared, {"notebook": SMALL})
    shared.delete("notebook")
    wait_for(lambda: not gpu_node(lab, NODE)["status"].get("slices"), "the loan to be idle")
    assert loans(slurm)
    lab.stop("gresgate")
    lab.stop("agent", NODE)
    lab.api.delete(paths.named(paths.namespaced("v1", NAMESPACE, "configmaps"), switches.NAME))

    done = gresgate(lab, "uninstall", "--timeout=60", f"--slurm-token-file={lab.plan.slurm_token}")
    assert (done.returncode, f"Slurm will drain {NODE}" in done.stderr) == (0, True), done.stderr
    wait_for(lambda: "Epilog error" in slurm.node(NODE)["reason"], "the drain")
    assert (carved(lab), loans(slurm)) == ([0], [])

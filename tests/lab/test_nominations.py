"""Beside a kube-scheduler that writes nominatedNodeName itself, as it does by default from 1.35."""

import signal

import pytest

from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.plan import Shape
from tests.support.labs import slices_seen

pytestmark = pytest.mark.long

SHAPE = Shape(slurm_nodes=0, slurm_mig_nodes=1)
SMALL = {"1g.10gb": 1}


@pytest.fixture(scope="module", autouse=True)
def nominating_scheduler(module_lab):
    command = module_lab.processes.find("scheduler-0").cmdline()
    module_lab.processes.stop("scheduler-0", signal.SIGTERM)
    module_lab.processes.launch("scheduler-0", [*command, "--feature-gates=NominatedNodeNameForExpectation=true"])


def test_pods_that_the_scheduler_nominates_just_before_it_binds_them_get_one_slice_each(lab, mig, hpc):
    pods = [(user, f"pod-{number}") for user in (mig, hpc) for number in range(7)]
    for user, name in pods:
        user.create(name, SMALL)
    running = [user.until_ready(name) for user, name in pods]
    assert [pod["status"]["nominatedNodeName"] for pod in running] == ["mig-0"] * 7 + ["hpc-mig-0"] * 7
    assert len({(pod["spec"]["nodeName"], slices_seen(pod)["main"]) for pod in running}) == 14


def test_a_pod_is_nominated_to_the_one_node_that_fits_when_the_schedulers_sample_lacks_it(lab, mig):
    status = {"allocatable": {"pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]}
    for number in range(400):
        lab.api.create(paths.NODES, {"metadata": {"name": f"plain-{number}"}, "status": status})
    nominated = []
    for name in (f"pod-{number}" for number in range(7)):
        mig.create(name, SMALL)
        nominated.append(names.TOUCHED in mig.until_ready(name)["metadata"].get("annotations", {}))
    assert any(nominated)

    for number in range(7):
        mig.create(name := f"later-{number}", SMALL)
        mig.until_waiting(name, Reason.NO_SLICE_FREE)
        mig.delete(f"pod-{number}")
        assert names.TOUCHED not in mig.until_ready(name)["metadata"].get("annotations", {}), "it was refused first"

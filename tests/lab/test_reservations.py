"""Several reservations on one node, with the real API server and scheduler."""

import pytest

from gresgate.core.reasons import Reason
from gresgate.kube import paths
from gresgate.lab.plan import Shape
from gresgate.lab.processes import wait_for
from tests.support.labs import gpu_node, priority_class

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=1, slurm_nodes=0, gpus=2)
SMALL, WHOLE = {"1g.10gb": 1}, {"7g.80gb": 1}


def test_each_of_two_preemptors_starts_on_the_gpu_that_is_cleared_for_it(lab, mig):
    lab.api.patch(paths.named(paths.GPU_POOLS, "mig"), {"spec": {"preemption": "LowerPriority"}})
    urgent = priority_class(lab, "urgent", 1000)
    mig.create("slow", WHOLE, annotations={"lab.gresgate.io/stop-seconds": "300"}, terminationGracePeriodSeconds=300)
    mig.create("quick", WHOLE, **priority_class(lab, "middling", 10))
    for name in ("slow", "quick"):
        mig.until_ready(name)

    mig.create("first", SMALL, **urgent)
    mig.until_waiting("first", Reason.MAKING_ROOM, "by preempting mig/slow")
    mig.create("second", WHOLE, **urgent)
    mig.until_ready("second")
    assert not mig.node_of("first")

    mig.delete("slow", gracePeriodSeconds="0")
    mig.until_ready("first")

    def is_reserved():
        spec = gpu_node(lab, "mig-0")["spec"]
        return spec.get("reservation") or spec.get("laterReservations")

    wait_for(lambda: not is_reserved(), "the reservations to end")

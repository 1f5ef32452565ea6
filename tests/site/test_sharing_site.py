"""A real container gets the device file of the GPU that Slurm granted, from the agent of the image and the chart."""

import pytest

from gresgate.lab.plan import Shape
from gresgate.lab.site.guide import as_administrator
from gresgate.lab.site.images import BUSYBOX
from gresgate.lab.slurm.operator import Operator
from gresgate.lab.user import User, container
from tests.support.shared_nodes import (
    GPU,
    HURRIED,
    NODE,
    SMALL,
    granted,
    is_whole_and_unused,
    loans,
    running_sbatch,
    until_state,
)

pytestmark = pytest.mark.long

SHAPE = Shape(mig_nodes=0, slurm_nodes=0, shared_nodes=1, gpus=3, slurm="real", site=True, values={"slurm": HURRIED})


def device_files(lab, pod):
    return set(as_administrator(lab.plan, f"kubectl -n shared exec {pod} -- find /dev -type c -name 'nvidia*'").split())


def test_real_containers_have_their_jobs_gpu_or_their_slice_beside_an_sbatch_job(lab):
    shared, slurm = User(lab.api, "shared"), Operator(lab.plan)
    batch = running_sbatch(slurm, 1)
    for name, limits in {"train": GPU, "notebook": SMALL}.items():
        shared.create(name, {}, containers=[container(limits) | {"image": BUSYBOX}], terminationGracePeriodSeconds=1)
        shared.until_ready(name)
    (of_batch,), (of_train,), (of_loan,) = (
        granted(slurm, job) for job in (batch, shared.job_of("train"), *loans(slurm))
    )
    (piece,) = lab.order(NODE, "instances")
    assert device_files(lab, "train") == {"/dev/nvidiactl", f"/dev/nvidia{of_train}"}
    assert device_files(lab, "notebook") == {"/dev/nvidiactl", f"/dev/nvidia{of_loan}", *piece["devices"]}
    assert {gpu["index"]: (gpu["mig"], gpu["pods"]) for gpu in lab.devices(NODE)} == {
        of_batch: (False, []),
        of_train: (False, ["shared/train"]),
        of_loan: (True, ["shared/notebook"]),
    }

    everything = slurm.sbatch_gpus(3, NODE)
    for job in (batch, shared.job_of("train"), *loans(slurm)):
        slurm.scancel(job)
    until_state(slurm, everything, "RUNNING", seconds=60)
    assert is_whole_and_unused(lab)

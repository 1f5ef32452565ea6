"""One node of real Slurm serves sbatch jobs, whole-GPU pods and slices at once."""

from gresgate.lab.plan import LOAN_USER, SHARED_USER, Shape
from tests.support.shared_nodes import (
    GPU,
    HURRIED,
    NODE,
    SMALL,
    granted,
    is_whole_and_unused,
    loans,
    run,
    running_sbatch,
    until_state,
)

SHAPE = Shape(mig_nodes=0, slurm_nodes=0, shared_nodes=1, gpus=3, slurm="real", values={"slurm": HURRIED})
SEVEN = {f"slice-{number}": SMALL for number in range(7)}


def test_an_sbatch_job_a_whole_gpu_pod_and_seven_slices_share_a_node_and_sbatch_gets_it_back_whole(lab, shared, slurm):
    batch = running_sbatch(slurm, 1)
    run(shared, {"train": GPU, **SEVEN})
    (loan,) = loans(slurm)
    (of_batch,), (of_train,), (of_loan,) = (granted(slurm, job) for job in (batch, shared.job_of("train"), loan))
    assert {gpu["index"]: (gpu["mig"], gpu["pods"]) for gpu in lab.devices(NODE)} == {
        of_batch: (False, []),
        of_train: (False, ["shared/train"]),
        of_loan: (True, [f"shared/{name}" for name in SEVEN]),
    }
    seen = lab.order(NODE, "containers")
    assert {seen[f"shared/{name}"]["main"] for name in SEVEN} == {f"gpu{of_loan}/1g.10gb/{slot}" for slot in range(7)}
    assert slurm.job(loan)["user_name"] == LOAN_USER
    assert {slurm.job(shared.job_of(name))["user_name"] for name in ("train", *SEVEN)} == {SHARED_USER}

    everything = slurm.sbatch_gpus(3, NODE)
    slurm.scancel(batch)
    for name in ("train", *SEVEN):
        shared.delete(name)
    until_state(slurm, everything, "RUNNING")
    assert is_whole_and_unused(lab)

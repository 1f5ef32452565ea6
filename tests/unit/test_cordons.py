"""Which GPUs are out of service, and the jobs that keep Slurm off them."""

import pytest
from msgspec.structs import replace

from gresgate.core.mig.cordons import cordon_for, with_faults
from gresgate.core.mig.gpu_node import GpuState
from gresgate.core.slurm.cordon_jobs import next_steps, while_drained
from gresgate.core.slurm.jobs import Job
from tests.support.sharing import shared


def running(job_id, gpu):
    return Job(job_id, ("RUNNING",), gpus={"node": (gpu,)})


def pending(job_id, **fields):
    return Job(job_id, ("PENDING",), **fields)


@pytest.mark.parametrize(
    ("jobs", "in_use", "holder", "cancelled", "submitted"),
    [
        pytest.param([], [0], None, [], 3, id="one job for each free GPU"),
        pytest.param([running(1, 1), pending(2)], [0, 1], None, [], 1, id="one that went astray blocks that GPU"),
        pytest.param([running(1, 1), running(2, 2), pending(3)], [1, 2], 2, [1, 3], 0, id="the others go"),
        pytest.param([], [2], None, [], 0, id="none takes a free GPU while another job has the cordoned one"),
        pytest.param([], [0, 1, 2, 3], None, [], 1, id="on a full node one waits"),
        pytest.param([running(1, 0), pending(2, reason="QOSMaxJobsPerUserLimit")], [0], None, [1], 0, id="held up"),
        pytest.param([pending(1, restarts=1, reason="BeginTime")], [], None, [1], 4, id="requeued by a reboot"),
    ],
)
def test_jobs_are_submitted_until_one_has_the_cordoned_gpu(jobs, in_use, holder, cancelled, submitted):
    steps = next_steps({2}, jobs, in_use, "node", 4)
    assert (steps.holding.get(2), [job.id for job in steps.cancel], steps.submit) == (holder, cancelled, submitted)


def test_a_drained_node_is_let_go_of():
    jobs = [running(1, 2)]
    assert while_drained(next_steps({2}, jobs, [2], "node", 4), jobs) == ({}, jobs, 0)


def changed(record, cordons=(), **fields):
    gpus = tuple(replace(gpu, **fields) if gpu.index == 1 else gpu for gpu in record.status.gpus)
    return replace(record, spec=replace(record.spec, cordons=cordons), status=replace(record.status, gpus=gpus))


SOUND = shared("node")


@pytest.mark.parametrize("fault", [{"fatal": "reset it"}, {"state": GpuState.LOST, "uuid": "", "bus_id": ""}])
@pytest.mark.parametrize("repair", [{}, {"uuid": "a new one"}])
def test_a_faulty_gpu_is_cordoned_until_it_is_mended_or_replaced(fault, repair):
    (cordon,) = cordons = with_faults(changed(SOUND, **fault), SOUND)
    assert (cordon.gpu, cordon.slurm_index, cordon.by_fault) == ("node/1", 1, True)
    assert with_faults(changed(SOUND, cordons, state=GpuState.UNAVAILABLE), SOUND) == cordons
    assert with_faults(changed(SOUND, cordons, **repair), SOUND) == ()


def test_an_admins_cordon_is_never_lifted():
    cordons = (cordon_for(SOUND, SOUND.status.gpus[1], "slow"),)
    assert (
        with_faults(changed(SOUND, cordons), SOUND) == with_faults(changed(SOUND, cordons, fatal="x"), SOUND) == cordons
    )

"""Stories of whole GPUs that the agent hands out, in Slurm and outside it."""

import pytest
from msgspec.structs import replace

from gresgate.core import names
from gresgate.core.mig.gpu_node import LoanState, Place, SlurmGpus
from gresgate.core.objects.pod import Grant
from gresgate.core.reasons import Reason
from gresgate.core.slurm.job_settings import JobSettings
from gresgate.core.slurm.job_spec import resources_for
from gresgate.core.slurm.tenants import Tenant
from gresgate.lab.user import container
from tests.support.records import allocations_for, carved
from tests.support.sharing import SharedStory, gpu_pod, in_tenant, shared
from tests.support.stories import SMALL, machine, pod

REVERSED = [3, 2, 1, 0]


def granted(name, *indices):
    return in_tenant(gpu_pod(name, len(indices)), "a", Grant(indices))


@pytest.mark.parametrize(
    ("minors", "order", "gpus"),
    [(None, None, ["a/0", "a/2"]), (REVERSED, "PCI", ["a/0", "a/2"]), (REVERSED, "DeviceFile", ["a/3", "a/1"])],
)
def test_a_pod_gets_the_gpus_that_slurm_means(minors, order, gpus):
    story = SharedStory(shared("a", minors=minors, order=order))
    story.create(granted("train", 0, 2))
    story.settle()
    assert story.gpus_of("train") == gpus


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda story: story.set_node(machine("a"), shared("a", minors=REVERSED)), "set gpuOrder in GpuPool pool"),
        (lambda story: story.change_ledger("a", slurm=SlurmGpus(3)), "Slurm counts 3 GPUs on it, and it has 4"),
        (lambda story: story.change_ledger("a", slurm=SlurmGpus(4, is_mixed=True)), "type by type"),
        (lambda story: story.change_gpu("a", 3, uuid="", minor=None), "GPU 3 does not say where it is"),
        (lambda story: story.change_report("a", boot_id="earlier"), "has not reported since it booted"),
        (lambda story: story.change("train", grant=Grant()), "Slurm does not say which of its GPUs"),
        (lambda story: story.change("train", grant=Grant((4,))), "Slurm does not say which of its GPUs"),
        (lambda story: story.change_gpu("a", 0, whole=False, fixed="it needs a reset"), "cannot serve whole: it needs"),
        (lambda story: story.lend("a", 0, state=LoanState.RETURNING), "a GPU of the job is still in use"),
        (lambda story: story.start(granted("earlier", 0)), "a GPU of the job is still in use"),
        (
            lambda story: story.set_node(machine("a", allocatable={names.NVIDIA_GPU: 4}), shared("a")),
            "a device plugin advertises GPUs",
        ),
    ],
)
def test_a_pod_waits_with_the_cause_unless_its_gpu_is_certain_and_free(change, cause):
    story = SharedStory(shared("a"))
    story.create(replace(granted("train", 0), created=1))
    change(story)
    assert story.cycle()["train"] == Reason.GRANTED_NODE_UNFIT
    assert cause in story.verdict("train").message


@pytest.mark.parametrize(
    ("earlier", "reason"),
    [
        ({}, Reason.ADMITTED),
        ({"gpu": "a/1"}, Reason.GRANTED_NODE_UNFIT),
        ({"job": 6}, Reason.GRANTED_NODE_UNFIT),
        ({"boot_id": "earlier"}, Reason.GRANTED_NODE_UNFIT),
    ],
)
def test_what_an_earlier_bind_allotted_serves_only_the_same_gpus_job_and_boot(earlier, reason):
    story, train = SharedStory(shared("a")), granted("train", 0)
    (allocation,) = allocations_for(train, [Place.whole("a/0")])
    story.change_ledger("a", allocations=(replace(allocation, **{"job": 7, "boot_id": "boot"} | earlier),))
    story.create(train)
    assert story.cycle() == {"train": reason}


@pytest.mark.parametrize(("job", "reason"), [(101, Reason.ADMITTED), (100, Reason.GRANTED_NODE_UNFIT)])
def test_a_slice_that_an_earlier_bind_allotted_serves_only_on_the_same_loan(job, reason):
    story, one = SharedStory(shared("a")), in_tenant(pod("one", SMALL), "a", Grant())
    story.lend("a", 0)
    (allocation,) = allocations_for(one, [Place("a/0", "1g.10gb", 0, 1)])
    story.change_ledger("a", allocations=(replace(allocation, job=job, boot_id="boot"),))
    story.create(one)
    assert story.cycle() == {"one": reason}


def test_a_pod_with_a_job_gets_no_slice_without_a_loan_even_before_the_node_is_known_as_slurms():
    story = SharedStory(shared("a", in_slurm=False))
    story.create(in_tenant(pod("one", SMALL), "a", Grant()))
    assert story.cycle() == {"one": Reason.GRANTED_NODE_UNFIT}


def test_outside_slurm_each_gpu_serves_whole_or_as_slices():
    story = SharedStory(shared("a", gpus=3, in_slurm=False))
    story.start(gpu_pod("whole"), pod("slice", SMALL))
    story.create(gpu_pod("two", 2), pod("beside", SMALL))
    assert story.settle() == {"two": Reason.NO_GPU_FREE, "beside": Reason.ADMITTED}
    assert (story.gpus_of("beside"), story.plan.borrow) == (["a/0"], [])
    story.delete("whole")
    assert story.settle()["two"] == Reason.ADMITTED
    assert story.gpus_of("two") == ["a/1", "a/2"]


def test_outside_slurm_whole_gpus_come_from_the_fullest_node():
    story = SharedStory(shared("a", in_slurm=False), shared("b", gpus=2, in_slurm=False))
    story.create(gpu_pod("one"), gpu_pod("four", 4))
    assert set(story.settle().values()) == {Reason.ADMITTED}
    assert story.gpus_of("one") == ["b/0"]


@pytest.mark.parametrize(
    ("record", "waiting", "reason", "words"),
    [
        (carved("a"), gpu_pod("p"), Reason.NO_NODE_FITS, "No GpuPool with `wholeGpus: Agent`"),
        (shared("a"), gpu_pod("p"), Reason.NO_NODE_FITS, "it is Slurm's, and the pod has no job"),
        (shared("a", in_slurm=False), gpu_pod("p", 5), Reason.NEVER_FITS, "it has only 4 usable GPUs"),
        (shared("a", in_slurm=False, on_demand=False), pod("p", SMALL), Reason.NO_CARVING_NODE, "No GpuPool with `mig"),
    ],
)
def test_a_pod_that_no_pool_serves_is_told_why(record, waiting, reason, words):
    story = SharedStory(record)
    story.create(waiting)
    assert story.settle() == {"p": reason}
    assert words in story.verdict("p").message


def test_init_containers_share_the_gpus_of_later_containers():
    def asking(name, gpus):
        return container({names.NVIDIA_GPU: gpus}) | {"name": name}

    waiting = gpu_pod("p", containers=[asking("a", 1), asking("b", 2)], initContainers=[asking("first", 2)])
    assert [device.containers for device in waiting.devices] == [("a", "first"), ("b", "first"), ("b",)]


@pytest.mark.parametrize(
    ("waiting", "isolation"), [(gpu_pod("p", 2), "None"), (pod("p", {names.NVIDIA_GPU: 2}), "User")]
)
def test_only_a_device_plugins_gpus_need_the_node_to_themselves(waiting, isolation):
    asked = resources_for([waiting], JobSettings(), Tenant(user="alice"), "mig", [])
    assert (list(map(str, asked.gres)), asked.isolation) == (["gpu:2"], isolation)

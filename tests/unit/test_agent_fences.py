"""The node's side of promise 8: a job's fence is up whenever a pod may have its GPU, or that GPU has MIG on."""

import shutil
from itertools import count
from pathlib import Path

import pytest
from msgspec.structs import replace

from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, LoanState, Place, SlurmGpus
from gresgate.core.objects.records import Metadata
from gresgate.nvml.driver import Nvml
from tests.support.records import ready_node
from tests.support.shared_node import FIRST, IN_SLURM, SECOND, SharedNode, loan, piece, whole

GRANTED, OPEN, RETURNING = map(loan, LoanState)
TRAIN, SMALL = whole("train", SECOND, job=5), piece("small", job=7)


@pytest.fixture
def node(tmp_path):
    return SharedNode(tmp_path, IN_SLURM)


def test_a_whole_gpus_fence_stays_until_the_ledger_and_the_kubelet_have_both_let_go(node):
    assert (node.run(TRAIN), node.fenced, node.carver.fences.attempts) == ({"train"}, [5], ("train-attempt",))
    node.restart()
    node.run()
    assert (node.fenced, node.carver.fences.attempts) == ([5], ("train-attempt",))
    node.unprepare(TRAIN)
    node.run(TRAIN, prepare=False)
    assert node.fenced == [5]
    node.run()
    assert (node.fenced, node.carver.fences.attempts, node.devices("train")) == ([], (), None)


def test_a_whole_gpus_fence_comes_down_without_the_driver(node):
    node.run(TRAIN)
    node.nvml.fail("open")
    node.unprepare(TRAIN)
    node.run()
    assert (node.fenced, node.devices("train")) == ([], None)


def test_a_job_with_two_pods_is_fenced_until_the_last_has_ended(node):
    node.run(TRAIN, other := whole("other", FIRST, job=5))
    for pod, fenced in ((TRAIN, [5]), (other, [])):
        node.unprepare(pod)
        node.run()
        assert node.fenced == fenced


def test_a_job_that_has_started_again_on_another_gpu_lets_go_of_the_first(node):
    node.run(whole("requeued", FIRST, job=5), prepare=False)
    again, successor = whole("again", SECOND, job=5), whole("successor", FIRST, job=6)
    node.run(again)
    assert node.run(again, successor) == {"again", "successor"}
    assert node.fenced == [5, 6]


def test_a_loan_turns_mig_on_only_while_it_is_open_or_has_slices(node):
    for entries, modes, fenced in (
        ([GRANTED], ["OFF", "OFF"], [7]),
        ([OPEN], ["ON", "OFF"], [7]),
        ([OPEN, SMALL], ["ON", "OFF"], [7]),
        ([RETURNING, SMALL], ["ON", "OFF"], [7]),
        ([RETURNING], ["ON", "OFF"], [7]),
    ):
        node.run(*entries)
        assert (node.modes, node.fenced, node.faults) == (modes, fenced, {})
    node.unprepare(SMALL)
    node.run(RETURNING)
    assert (node.modes, node.fenced, node.carver.fences.attempts) == (["OFF", "OFF"], [], ())


def test_a_slice_that_is_allotted_keeps_the_fence_even_with_mig_off(node):
    node.run(OPEN)
    node.nvml.set_gpu(0, "OFF", busy=True)
    node.run(RETURNING, SMALL)
    assert (node.modes[0], node.fenced) == ("OFF", [7])


def carve_by_hand(node):
    with node.hardware.opened():
        node.hardware.create(Place(FIRST, "1g.10gb", 3, 1))


DOUBTS = {
    "the switch fails": lambda node: node.nvml.set_activation(0, "in use"),
    "the driver is down": lambda node: node.nvml.fail("open"),
    "the GPU is lost": lambda node: node.nvml.break_gpu(0),
    "the GPU has no name": lambda node: node.nvml.break_gpu(0, "unknown", nameless=True),
    "the GPU is not listed": lambda node: node.nvml.set_count(0),
    "it has a foreign slice": carve_by_hand,
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_lent_gpu_stays_fenced_until_mig_is_seen_off_whatever_the_ledger_says(node, doubt):
    node.run(OPEN)
    DOUBTS[doubt](node)
    node.spec = GpuNodeSpec()
    for _ in ("as it runs", "after a restart"):
        node.run()
        assert (node.fenced, node.carver.fences.attempts) == ([7], ("loan-7",))
        node.restart()
    node.run()
    node.nvml.fail()
    node.nvml.set_count(2)
    node.nvml.set_gpu(0, "ON")
    node.run()
    assert (node.modes, node.fenced) == (["OFF", "OFF"], [])


def test_a_switch_that_is_still_pending_keeps_the_fence(node):
    node.run(GRANTED)
    node.nvml.set_gpu(0, "NEEDS_RESET")
    node.nvml.fail("enable")
    node.run(RETURNING)
    assert node.fenced == [7]


@pytest.mark.parametrize("spec", [IN_SLURM, replace(IN_SLURM, on_demand=False), GpuNodeSpec("pool", True)])
def test_a_lent_gpu_is_made_whole_even_if_its_pool_has_changed_or_nothing_may_be_carved(node, spec):
    node.run(OPEN)
    node.spec, node.node = spec, ready_node(runtime="docker://20")
    node.run(RETURNING)
    assert (node.modes[0], node.fenced, bool(node.status.problem)) == ("OFF", [], True)


def test_a_gpu_that_needs_a_reset_is_given_back_as_it_came_once_its_slices_are_gone(tmp_path):
    node = SharedNode(tmp_path, IN_SLURM, "a100-80gb")
    node.nvml.set_gpu(0, "ON")
    assert node.run(OPEN, SMALL, loan(LoanState.OPEN, SECOND, job=8)) == {"small"}
    node.run(RETURNING)
    assert node.fenced == [7]
    node.unprepare(SMALL)
    node.run(RETURNING)
    assert (node.modes, node.fenced) == (["ON", "OFF"], [])


@pytest.mark.parametrize("entries", [[SMALL], [SMALL, RETURNING], [SMALL, loan(LoanState.GRANTED, job=8)]])
def test_no_slice_is_made_but_behind_the_fence_of_its_own_loan(node, entries):
    assert (node.run(*entries), node.faults, node.modes) == (set(), {"small": "delay"}, ["OFF", "OFF"])


def test_a_whole_gpus_fence_does_not_pass_for_a_loans(node):
    node.run(whole("train", job=7), SMALL, prepare=False)
    assert node.modes == ["OFF", "OFF"]


@pytest.mark.parametrize("state", LoanState)
def test_a_gpu_that_is_lent_to_another_job_is_neither_prepared_whole_nor_carved(node, state):
    node.run(TRAIN, prepare=False)
    assert (node.run(TRAIN, loan(state, SECOND)), node.faults) == (set(), {"train": "delay"})
    assert node.modes == ["OFF", "OFF"]
    node.run(TRAIN)
    assert (node.run(TRAIN), node.fenced) == ({"train"}, [5])


def test_a_loan_waits_for_the_fence_of_the_gpus_last_job(node):
    node.run(stale := whole("stale", FIRST, job=5), prepare=False)
    node.run(OPEN)
    assert (node.modes[0], node.fenced, node.devices(stale.pod.uid)) == ("OFF", [7], None)
    node.run(OPEN)
    assert node.modes[0] == "ON"


def test_nothing_of_another_boot_is_fenced_or_served(node):
    old = whole("train", SECOND, job=5, boot="old"), piece("small", job=7, boot="old"), loan(LoanState.OPEN, boot="old")
    assert (node.run(*old), node.faults) == (set(), {"train": "fatal", "small": "fatal"})
    assert (node.fenced, node.modes, node.devices("train")) == ([], ["OFF", "OFF"], None)
    assert node.run(old[2], whole("new", FIRST, job=9)) == {"new"}


def test_the_fault_of_an_allocation_from_another_boot_does_not_end_a_pod_that_was_allotted_again(node):
    node.run(old := replace(TRAIN, boot_id="earlier"))
    for allocation, is_lost in ((old, True), (replace(TRAIN, attempt="second"), False)):
        record = GpuNode(Metadata("node"), GpuNodeSpec(allocations=(allocation,)), node.status)
        assert bool(record.fatal_fault_of("train")) == is_lost


def test_a_fence_that_was_removed_is_put_back_and_a_file_that_is_not_ours_is_left(node):
    node.run(GRANTED)
    (node.host.fences / "7").unlink()
    (node.host.fences / "99").touch()
    node.run(GRANTED)
    node.restart()
    assert node.fenced == [7, 99]
    node.run()
    assert node.fenced == [99]


def test_a_gpu_that_a_switch_renumbers_stops_the_node_and_is_made_whole_for_good(node):
    node.nvml.move_on_switch(0, 0)
    for entries in ([OPEN], [OPEN, SMALL], [OPEN, SMALL]):
        assert not node.run(*entries)
        assert "GPU-1 left /dev/nvidia1 while Slurm job 7 had it" in node.status.problem
        node.nvml.move_on_switch(0, 1)
        node.restart()
    assert (node.modes, node.faults, node.nvml.minor(0)) == (["OFF", "OFF"], {"small": "fatal"}, 1)
    node.run(RETURNING)
    node.run()
    assert (node.fenced, node.status.problem) == ([], "")


def test_a_gpu_that_was_renumbered_since_the_report_that_the_service_went_by_is_not_prepared(node):
    node.nvml.set_minors([0, 1])
    assert (node.run(TRAIN), node.faults) == (set(), {"train": "fatal"})


def test_gpus_that_are_renumbered_under_a_slurmd_that_counts_by_bus_stop_the_node_until_it_is_restarted(node):
    node.spec = replace(IN_SLURM, slurm=SlurmGpus(2, "PCI", 1000))
    node.run()
    node.nvml.set_minors([0, 1])
    node.restart()
    node.run()
    assert "GPU-1 has left /dev/nvidia1 since slurmd started" in node.status.problem
    node.spec = replace(IN_SLURM, slurm=SlurmGpus(2, "PCI", 2000))
    assert node.run(TRAIN) == {"train"}


class Crash(BaseException):
    pass


@pytest.mark.long
def test_a_crash_between_any_two_steps_leaves_no_gpu_unfenced_and_all_whole_in_the_end(tmp_path, monkeypatch):
    def check():
        in_use = {7: node.modes[0] != "OFF" or node.devices("small"), 5: node.devices("train")}
        assert {job for job, used in in_use.items() if used} <= set(node.fenced)

    def crashing(step):
        def checked(*arguments, **more):
            check()
            if next(steps) == crash_at:
                raise Crash
            return step(*arguments, **more)

        return checked

    def run(*entries):
        try:
            return node.run(*entries)
        except Crash:
            node.restart()
            return node.run(*entries)

    for crash_at in count():
        node, steps = SharedNode(tmp_path / "node", IN_SLURM), count()
        with monkeypatch.context() as patched:
            for name in ("enable_mig", "disable_mig", "create", "destroy", "cards"):
                patched.setattr(Nvml, name, crashing(getattr(Nvml, name)))
            for name in ("replace", "unlink"):
                patched.setattr(Path, name, crashing(getattr(Path, name)))
            run(GRANTED)
            assert run(OPEN, SMALL, TRAIN) == {"small", "train"}
            for pod in (SMALL, TRAIN):
                node.unprepare(pod)
            run(RETURNING)
        assert (node.modes, node.fenced, node.status.slices) == (["OFF", "OFF"], [], ())
        shutil.rmtree(node.host.root)
        if next(steps) <= crash_at:
            break
    assert crash_at > 20

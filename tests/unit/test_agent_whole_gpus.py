"""Whole GPUs from the agent, and MIG mode on demand, outside Slurm."""

import json

import pytest
from msgspec.structs import replace

from gresgate.agent.switches import COOL_OFF_SECONDS, PATIENCE_SECONDS
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, Place, SlurmGpus
from gresgate.core.mig.gpu_order import gpu_map
from gresgate.core.objects.records import Metadata
from gresgate.lab.played.models import MODELS
from gresgate.nvml.api import Hardware
from gresgate.reconcilers.mig.node_records import _is_empty
from tests.support.shared_node import ALONE, FIRST, IN_SLURM, SECOND, SharedNode, piece, whole

TRAIN, SMALL = whole("train"), piece("small")
WHOLE_ONLY = replace(ALONE, on_demand=False)


@pytest.fixture
def node(tmp_path):
    return SharedNode(tmp_path, ALONE)


def test_gpus_are_ready_whole_and_located_and_their_profiles_known_while_mig_is_off(node):
    assert [(gpu.state, gpu.whole, gpu.fixed, gpu.bus_id, gpu.minor) for gpu in node.status.gpus] == [
        ("Ready", True, "", "00000000:1a:00.0", 1),
        ("Ready", True, "", "00000000:34:00.0", 0),
    ]
    assert (node.status.models, node.modes) == ((MODELS["h100-80gb"].model,), ["OFF", "OFF"])


def test_a_carved_node_reports_as_it_always_has(tmp_path):
    node = SharedNode(tmp_path, GpuNodeSpec("pool", True))
    assert {(gpu.state, gpu.whole, gpu.fixed, gpu.bus_id, gpu.minor) for gpu in node.status.gpus} == {
        ("Ready", False, "", "", None)
    }


def test_a_gpu_without_mig_serves_whole(node):
    for index in (0, 1):
        node.nvml.set_gpu(index, "UNSUPPORTED")
    assert node.run(TRAIN) == {"train"}
    assert (node.status.gpus[0].fixed, node.status.models[0].profiles) == ("the GPU does not support MIG", ())


def test_a_driver_that_lists_no_profiles_while_mig_is_off_is_named(node):
    node.nvml.hide_profiles()
    node.run()
    assert node.status.gpus[0].fixed == "the driver lists no profiles while MIG is off"


@pytest.mark.parametrize("breakage", ["lost", "unknown"])
@pytest.mark.parametrize("nameless", [False, True])
def test_a_gpu_that_fails_leaves_slurms_indices_in_doubt(node, breakage, nameless):
    assert gpu_map(GpuNode(Metadata(), IN_SLURM, node.status)).uuids == (SECOND, FIRST)
    node.nvml.break_gpu(1, breakage, nameless)
    node.run()
    assert gpu_map(GpuNode(Metadata(), IN_SLURM, node.status)).uuids == ()


def test_each_container_gets_its_own_gpus_by_their_device_minors(node):
    both = whole("train", FIRST, containers=("init", "a")), whole("train", SECOND, containers=("init", "b"))
    assert node.run(*both) == {"train"}
    assert [node.devices("train", name) for name in ("a", "b", "init")] == [
        {"/dev/nvidia1"},
        {"/dev/nvidia0"},
        {"/dev/nvidia0", "/dev/nvidia1"},
    ]
    assert [(s.place, s.pod_uid, s.prepared) for s in node.status.slices] == [(a.place, "train", True) for a in both]


@pytest.mark.parametrize(
    ("folder", "listed_as", "extras"),
    [("run/cdi", 1, {"/dev/dri/card2"}), ("run/cdi", 0, set()), ("etc/cdi", 1, set())],
    ids=["current", "renumbered since", "of any boot"],
)
def test_a_whole_gpu_gets_its_display_devices_only_from_a_spec_that_is_current(node, folder, listed_as, extras):
    def entry(name, *paths):
        return {
            "name": name,
            "containerEdits": {"deviceNodes": [{"path": p} for p in paths], "hooks": [{"path": name}]},
        }

    spec = json.loads((original := node.host.root / "etc/cdi/nvidia.json").read_text())
    spec["containerEdits"]["deviceNodes"].append({"path": "/dev/nvidia-modeset"})
    spec["devices"] = [
        entry(FIRST, f"/dev/nvidia{listed_as}", "/dev/dri/card2"),
        entry(SECOND, f"/dev/nvidia{1 - listed_as}", "/dev/dri/card1"),
    ]
    original.unlink()
    (node.host.root / folder).mkdir(parents=True, exist_ok=True)
    (node.host.root / folder / "nvidia.yaml").write_text(json.dumps(spec))
    node.run(TRAIN)
    assert node.devices("train") == {"/dev/nvidia1", "/dev/nvidia-modeset"} | extras
    (ours,) = json.loads((node.host.cdi / "mig.gresgate.io-train.json").read_text())["devices"]
    assert ours["containerEdits"].get("hooks") == ([{"path": FIRST}] if extras else None)


@pytest.mark.parametrize(
    ("before", "after", "mode_before", "mode_after"),
    [(TRAIN, whole("next"), "OFF", "OFF"), (TRAIN, piece("next"), "OFF", "ON"), (SMALL, whole("next"), "ON", "OFF")],
)
def test_a_gpu_goes_to_its_next_use_only_once_the_kubelet_has_let_go(node, before, after, mode_before, mode_after):
    assert node.run(before) == {before.pod.uid}
    for node.now in (0, 10 * PATIENCE_SECONDS):
        assert (node.run(after), node.faults, node.modes) == (set(), {"next": "delay"}, [mode_before, "OFF"])
        assert node.devices(before.pod.uid) and not node.devices("next")
        node.restart()
    node.unprepare(before)
    assert (node.run(after), node.faults, node.modes) == ({"next"}, {}, [mode_after, "OFF"])
    assert not node.devices(before.pod.uid)


def test_mig_is_on_for_the_gpu_with_slices_alone_and_only_while_it_has_them(node):
    assert node.run(SMALL, whole("train", SECOND)) == {"small", "train"}
    assert [gpu.whole for gpu in node.status.gpus] == [False, True]
    node.unprepare(SMALL)
    node.run()
    assert node.modes == ["OFF", "OFF"]


def test_a_foreign_slice_keeps_mig_on_and_a_whole_gpu_pod_off(node):
    node.nvml.set_gpu(0, "ON")
    with node.hardware.opened():
        node.hardware.create(Place(FIRST, "1g.10gb", 3, 1))
    assert (node.run(TRAIN), node.modes) == (set(), ["ON", "OFF"])
    assert node.status.gpus[0].fixed == "it has a slice that gresgate did not make"


@pytest.mark.parametrize(("spec", "model"), [(WHOLE_ONLY, "h100-80gb"), (ALONE, "a100-80gb")])
def test_a_gpu_keeps_its_mode_if_it_needs_a_reset_or_its_pool_is_not_on_demand(tmp_path, spec, model):
    node = SharedNode(tmp_path, spec, model)
    node.nvml.set_gpu(0, "ON")
    misplaced = TRAIN, piece("small", SECOND)
    for node.now, verdict in ((0, "delay"), (PATIENCE_SECONDS, "fatal")):
        assert (node.run(*misplaced), node.faults) == (set(), {"train": verdict, "small": verdict})
    assert (node.modes, bool(node.status.gpus[0].fixed)) == (["ON", "OFF"], True)
    assert node.run(SMALL, whole("train", SECOND)) == {"small", "train"}


@pytest.mark.parametrize("trouble", ["in use", "needs reset", "a process"])
@pytest.mark.parametrize(("pod", "mode"), [(SMALL, "OFF"), (TRAIN, "ON")], ids=["on", "off"])
def test_a_failed_switch_leaves_nothing_pending_and_delays_the_pod_and_then_ends_it(node, pod, mode, trouble):
    node.nvml.set_gpu(0, mode, busy=trouble == "a process")
    if trouble != "a process":
        node.nvml.set_activation(0, trouble)
    for node.now, verdict in ((0, "delay"), (PATIENCE_SECONDS - 1, "delay"), (PATIENCE_SECONDS, "fatal")):
        assert (node.run(pod), node.faults, node.modes[0]) == (set(), {pod.pod.uid: verdict}, mode)
        assert (gpu := node.status.gpus[0]).state == "Ready"
        assert gpu.fixed and node.status.faults[0].message.endswith(gpu.fixed)


def test_a_gpu_whose_switch_failed_is_fixed_until_it_has_cooled_off_or_a_retry_works(node):
    node.nvml.fail("enable")
    node.run(SMALL, piece("other", SECOND))
    node.nvml.fail()
    assert not node.run(SMALL)
    node.now = COOL_OFF_SECONDS - 1
    assert node.run(SMALL) == {"small"}
    assert [bool(gpu.fixed) for gpu in node.status.gpus] == [False, True]
    node.now = COOL_OFF_SECONDS
    node.run(SMALL)
    assert [gpu.fixed for gpu in node.status.gpus] == ["", ""]


def test_a_switch_that_a_crash_left_pending_is_taken_back(node):
    node.nvml.set_gpu(0, "NEEDS_RESET")
    assert (node.run(TRAIN), node.modes) == ({"train"}, ["OFF", "OFF"])


def test_a_switch_that_an_admin_left_pending_bars_a_new_pod_but_spares_one_that_runs(tmp_path):
    node = SharedNode(tmp_path, WHOLE_ONLY)
    node.run(TRAIN)
    for index in (0, 1):
        node.nvml.set_gpu(index, "NEEDS_RESET")
    for node.now in (0, PATIENCE_SECONDS):
        assert node.run(TRAIN, whole("new", SECOND)) == {"train"}
    assert node.faults == {"new": "fatal"}


def test_a_pod_whose_gpu_is_lost_or_renumbered_is_ended(node):
    node.run(TRAIN, other := whole("other", SECOND))
    node.nvml.set_minors([5, 0])
    node.nvml.break_gpu(1)
    node.run(TRAIN, other)
    assert node.faults == {"train": "fatal", "other": "fatal"}
    assert "/dev/nvidia1" not in (node.devices("train") or ()) and not node.devices("other")


def test_a_pod_that_has_not_started_loses_its_gpu_when_the_node_joins_slurm(node):
    node.run(TRAIN)
    node.spec = replace(ALONE, slurm=SlurmGpus(2))
    assert node.run(TRAIN, piece("late", SECOND)) == {"train"}
    assert (node.faults, node.modes) == ({"late": "fatal"}, ["OFF", "OFF"])


def may_leave(node):
    return _is_empty(GpuNode(Metadata(), node.spec, node.status), node.node, ())


def test_a_node_that_leaves_its_pool_serves_what_is_allotted_and_leaves_only_once_it_is_whole(node):
    node.run(SMALL)
    node.spec = GpuNodeSpec("pool", leaving=True)
    train = whole("train", SECOND)
    assert node.run(SMALL, train) == {"small", "train"}
    for pod in (SMALL, train):
        node.unprepare(pod)
    node.nvml.fail("enable")
    node.run()
    assert (node.status.slices, may_leave(node)) == ((), False)
    node.nvml.fail()
    node.restart()
    node.run()
    assert (node.modes, may_leave(node)) == (["OFF", "OFF"], True)


def test_a_node_leaves_with_the_modes_that_are_not_the_agents_doing(node):
    node.run(SMALL)
    with node.hardware.opened():
        node.hardware.create(Place(FIRST, "1g.10gb", 3, 1))
    node.spec = GpuNodeSpec("pool", leaving=True)
    node.nvml.set_gpu(1, "ON")
    node.unprepare(SMALL)
    node.run()
    node.run()
    assert (node.modes, may_leave(node)) == (["ON", "ON"], True)


def test_a_carved_pool_takes_over_a_gpu_whose_mig_went_on_on_demand_and_hands_it_back_whole(node):
    node.run(SMALL)
    node.unprepare(SMALL)
    for node.spec, mode in ((GpuNodeSpec("pool", True), "ON"), (GpuNodeSpec("pool", leaving=True), "OFF")):
        node.run()
        assert node.modes == [mode, mode]


def test_a_node_that_leaves_its_pool_keeps_the_mig_mode_that_it_came_with(node):
    node.nvml.set_gpu(0, "ON")
    for node.spec in (GpuNodeSpec("pool", True), GpuNodeSpec("pool", leaving=True)):
        node.run()
    assert node.modes == ["ON", "OFF"]


def test_mig_stays_on_while_a_container_has_the_devices_of_a_slice_that_is_gone(node):
    node.run(SMALL)
    node.nvml.set_gpu(0, "ON")
    node.run()
    assert node.modes == ["ON", "OFF"]


def test_a_pod_loses_its_spec_in_the_pass_whose_switch_gives_its_device_file_to_another_gpu(node):
    node.run(train := whole("train", SECOND))
    node.nvml.move_on_switch(0, 0)
    node.run(train, SMALL)
    assert (node.faults, node.devices("train")) == ({"train": "fatal"}, None)


def test_a_pool_that_becomes_carved_spares_the_gpu_that_a_pod_has_whole(node):
    node.run(TRAIN)
    node.spec = GpuNodeSpec("pool", True)
    node.run()
    assert node.modes == ["OFF", "ON"]
    node.unprepare(TRAIN)
    node.run()
    assert node.modes == ["ON", "ON"]


def test_no_gpu_is_handed_out_while_a_pod_has_one_from_a_device_plugin(node):
    holders = ["pod team/notebook has a whole GPU"]
    node.restart(why_mig_must_wait=lambda: "".join(holders))
    assert (node.run(TRAIN), node.status.problem) == (set(), f"no GPU is handed out while {holders.pop()}")
    assert node.run(TRAIN) == {"train"}


def test_hardware_that_cannot_turn_mig_off_says_that_it_cannot_serve_the_pool(node):
    calls = {name: staticmethod(getattr(node.hardware, name)) for name in vars(Hardware) if name[0] != "_"}
    node.hardware = type("Released", (), calls)()
    node.restart()
    assert (node.run(TRAIN, piece("small", SECOND)), node.modes) == (set(), ["OFF", "OFF"])
    assert "can neither hand out whole GPUs nor turn MIG off" in node.status.problem

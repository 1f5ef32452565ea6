"""What the agent relies on of GPUs: from the lab's emulator, from nvidia-ml-py on the stand-in, and from real ones."""

import os
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import pytest

from gresgate.core.mig.geometry import layout_of
from gresgate.core.mig.gpu_node import Place
from gresgate.lab.nvml.stand_in import CAPS_MAJOR
from gresgate.lab.played.gpus import EmulatedGpus
from gresgate.lab.played.models import MODELS
from gresgate.nvml.api import Device, DriverReplaced, HardwareError, Mode, SwitchingHardware
from gresgate.nvml.driver import Nvml
from tests.support.fake_nvml import fake_nvml


class Emulator:
    def __init__(self, gpus):
        self.gpus = gpus

    def set_gpu(self, index, mode, busy=False):
        self.gpus.gpus[index].mode, self.gpus.gpus[index].busy = Mode[mode], busy

    def break_gpu(self, index):
        self.gpus.gpus[index].mode = Mode.LOST

    def ask_for_reset(self, index):
        self.gpus.gpus[index].wants_reset = True

    def fail(self, *calls):
        self.gpus.failing = set(calls)

    def set_activation(self, index, how):
        self.gpus.gpus[index].switch = how

    def move_on_switch(self, index, minor):
        self.gpus.gpus[index].moves_to = minor

    def set_minors(self, minors):
        self.gpus.set_minors(minors)

    def set_switch_seconds(self, seconds):
        self.gpus.switch_seconds = seconds

    def reboot(self, minors):
        self.gpus.reload_driver(True, minors)


@pytest.fixture(params=["emulator", "nvml"])
def build(request, tmp_path):
    def build(model="h100-80gb"):
        if request.param == "nvml":
            return Nvml(tmp_path), fake_nvml(tmp_path, model)
        gpus = EmulatedGpus("node", MODELS[model], 2)
        return gpus, Emulator(gpus)

    return build


@pytest.fixture
def rig(build):
    hardware, controls = build()
    with hardware.opened():
        gpu = hardware.cards()[0].uuid
        hardware.enable_mig(gpu)
        yield hardware, controls, gpu


def held(hardware):
    return sorted((i.profile, i.start, bool(i.devices)) for i in hardware.cards()[0].instances)


@pytest.mark.parametrize("model", MODELS)
def test_profiles_are_discovered_once_mig_is_on_and_each_can_be_carved_at_each_placement(build, model):
    hardware, _ = build(model)
    with hardware.opened():
        assert [(card.mode, card.model.profiles) for card in hardware.cards()] == [(Mode.OFF, ())] * 2
        hardware.enable_mig(gpu := hardware.cards()[0].uuid)
        assert [card.mode for card in hardware.cards()] == [Mode.ON, Mode.OFF]
        assert hardware.cards()[0].model == MODELS[model].model
        carve_everywhere(hardware, gpu)


def carve_everywhere(hardware, gpu):
    def card():
        return next(card for card in hardware.cards() if card.uuid == gpu)

    for profile in card().model.profiles:
        for start in profile.starts:
            hardware.create(place := Place(gpu, profile.name, start, profile.size))
            try:
                assert [(instance.place, len(instance.devices)) for instance in card().instances] == [(place, 3)]
            finally:
                hardware.destroy(place)
    assert card().instances == ()


@pytest.mark.parametrize(
    ("profile", "start", "size"),
    [("1g.10gb", 1, 1), ("3g.40gb", 2, 4), ("1g.10gb", 7, 1), ("1g.10gb.me", 5, 1), ("1g.5gb", 5, 1)],
    ids=["overlap", "bad-start", "eighth-slot", "second-media", "unknown-profile"],
)
def test_an_illegal_slice_is_refused(rig, profile, start, size):
    hardware, _, gpu = rig
    hardware.create(Place(gpu, "2g.20gb", 0, 2))
    hardware.create(Place(gpu, "1g.10gb.me", 6, 1))
    with pytest.raises(HardwareError):
        hardware.create(Place(gpu, profile, start, size))
    assert held(hardware) == [("1g.10gb.me", 6, True), ("2g.20gb", 0, True)]


def test_placement_offers_exactly_the_pairs_of_media_and_graphics_variants_that_the_gpu_takes(build):
    hardware, _ = build("rtx-pro-6000")
    model = MODELS["rtx-pro-6000"].model
    with hardware.opened():
        hardware.enable_mig(gpu := hardware.cards()[0].uuid)
        for one, other in product([profile for profile in model.profiles if 6 in profile.starts], repeat=2):
            hardware.create(first := Place(gpu, one.name, 0, one.size))
            try:
                hardware.create(second := Place(gpu, other.name, 6, other.size))
                hardware.destroy(second)
                taken = True
            except HardwareError:
                taken = False
            hardware.destroy(first)
            assert bool(layout_of(model, [first]).options(other.name)) == taken, (one.name, other.name)


def test_a_slice_has_the_id_of_its_gpu_instance(rig):
    hardware, _, gpu = rig
    for start in (0, 1):
        hardware.create(Place(gpu, "1g.10gb", start, 1))
    assert len({instance.id for instance in hardware.cards()[0].instances} - {None}) == 2


def test_slices_share_the_gpus_device_and_no_capability_and_are_destroyed_one_by_one(rig):
    hardware, _, gpu = rig
    for start in (0, 1):
        hardware.create(Place(gpu, "1g.10gb", start, 1))
    one, other = (set(instance.devices) for instance in hardware.cards()[0].instances)
    assert [device.major for device in one & other] == [195]
    assert {device.major for device in one ^ other} == {CAPS_MAJOR}
    hardware.destroy(Place(gpu, "1g.10gb", 0, 1))
    assert held(hardware) == [("1g.10gb", 1, True)]


@pytest.mark.parametrize(("faults", "left"), [(["compute"], []), (["compute", "destroy"], [("1g.10gb", 0, False)])])
def test_a_failed_compute_instance_leaves_nothing_or_an_instance_that_can_be_seen(rig, faults, left):
    hardware, controls, gpu = rig
    controls.fail(*faults)
    with pytest.raises(HardwareError):
        hardware.create(Place(gpu, "1g.10gb", 0, 1))
    assert held(hardware) == left


def test_a_slice_that_is_in_use_stays_listed(rig):
    hardware, controls, gpu = rig
    hardware.create(place := Place(gpu, "1g.10gb", 0, 1))
    controls.fail("destroy")
    with pytest.raises(HardwareError, match="In use"):
        hardware.destroy(place)
    assert [instance.place for instance in hardware.cards()[0].instances] == [place]


def test_a_busy_gpu_is_not_put_into_mig_mode_and_a_lost_one_spoils_no_other(rig):
    hardware, controls, _ = rig
    controls.set_gpu(1, "OFF", busy=True)
    with pytest.raises(HardwareError, match="runs a process"):
        hardware.enable_mig(hardware.cards()[1].uuid)
    for mode in ("OFF", "UNSUPPORTED"):
        controls.set_gpu(1, mode)
        assert [card.mode for card in hardware.cards()] == [Mode.ON, Mode[mode]]
    controls.break_gpu(1)
    assert [card.mode for card in hardware.cards()] == [Mode.ON, Mode.LOST]


def modes(hardware):
    return [card.mode for card in hardware.cards()]


@pytest.mark.parametrize(("model", "is_hopper"), [("h100-80gb", True), ("a100-80gb", False)])
def test_hopper_switches_freely_lists_profiles_with_mig_off_and_loses_its_mode_at_a_reboot(build, model, is_hopper):
    hardware, controls = build(model)
    assert isinstance(hardware, SwitchingHardware)
    with hardware.opened():
        card = hardware.cards()[0]
        assert (card.switches_freely, card.dormant_profiles) == (is_hopper, MODELS[model].model.profiles * is_hopper)
        hardware.enable_mig(card.uuid)
        controls.reboot([0, 1])
        assert modes(hardware) == [Mode.OFF if is_hopper else Mode.ON, Mode.OFF]


def test_a_gpu_keeps_its_place_on_the_bus_while_a_reboot_or_a_switch_changes_its_device_file(build):
    def places():
        by_bus = sorted(hardware.cards(), key=lambda card: card.bus_id)
        assert len({card.bus_id for card in by_bus} - {""}) == 2
        assert all(card.devices == (Device(f"/dev/nvidia{card.minor}", 195, card.minor),) for card in by_bus)
        return [(card.uuid, card.minor) for card in by_bus]

    hardware, controls = build()
    controls.set_minors([1, 0])
    with hardware.opened():
        first, second = (card.uuid for card in hardware.cards())
        assert places() == [(first, 1), (second, 0)]
        controls.reboot([0, 1])
        assert places() == [(first, 0), (second, 1)]
        controls.move_on_switch(0, 1)
        hardware.enable_mig(first)
        assert places() == [(first, 1), (second, 0)]
        hardware.create(Place(first, "1g.10gb", 0, 1))
        assert hardware.cards()[0].instances[0].devices[0].path == "/dev/nvidia1"


def test_a_fatal_error_shows_on_its_gpu_alone_until_a_reboot(build):
    hardware, controls = build()
    controls.ask_for_reset(1)
    with hardware.opened():
        assert [card.fatal for card in hardware.cards()] == ["", "after a fatal error, the driver asks for a reset"]
    controls.reboot([])
    with hardware.opened():
        assert [card.fatal for card in hardware.cards()] == ["", ""]


def test_a_lost_gpu_claims_no_place(rig):
    hardware, controls, _ = rig
    controls.break_gpu(1)
    assert [(card.bus_id, card.minor, card.devices) for card in hardware.cards()][1] == ("", None, ())


def test_mig_goes_off_only_for_a_gpu_with_no_slice_and_no_process(rig):
    hardware, controls, gpu = rig
    hardware.create(place := Place(gpu, "1g.10gb", 0, 1))
    with pytest.raises(HardwareError, match="has a slice"):
        hardware.disable_mig(gpu)
    hardware.destroy(place)
    controls.set_gpu(0, "ON", busy=True)
    with pytest.raises(HardwareError, match="runs a process"):
        hardware.disable_mig(gpu)
    controls.set_gpu(0, "ON")
    for _ in ("when it is on", "when it is off already"):
        hardware.disable_mig(gpu)
        assert modes(hardware) == [Mode.OFF, Mode.OFF]


@pytest.mark.parametrize(("how", "cause"), [("in use", "In use"), ("needs reset", "reset")])
def test_a_switch_that_fails_keeps_the_mode_and_a_pending_one_can_be_taken_back(rig, how, cause):
    hardware, controls, on = rig
    off = hardware.cards()[1].uuid
    for index in (0, 1):
        controls.set_activation(index, how)
    for switch, gpu in ((hardware.disable_mig, on), (hardware.enable_mig, off)):
        with pytest.raises(HardwareError, match=cause):
            switch(gpu)
    assert modes(hardware) == [Mode.ON, Mode.NEEDS_RESET]
    hardware.disable_mig(off)
    assert modes(hardware) == [Mode.ON, Mode.OFF]


def test_a_slow_switch_returns_only_once_it_is_done(rig):
    hardware, controls, gpu = rig
    controls.set_switch_seconds(0.05)
    began = time.monotonic()
    hardware.disable_mig(gpu)
    assert (time.monotonic() - began >= 0.05, modes(hardware)[0]) == (True, Mode.OFF)


def test_nvml_takes_back_a_failed_switch_off_and_carves_a_gpu_that_cannot_say_where_it_is(tmp_path):
    hardware, fake = Nvml(tmp_path), fake_nvml(tmp_path)
    fake.set_gpu(0, "ON")
    fake.set_activation(0, "in use")
    fake.fail("locate")
    with hardware.opened():
        with pytest.raises(HardwareError, match="cannot turn MIG off: In use"):
            hardware.disable_mig("GPU-1")
        assert not fake.library.fakeOffIsPending(0)
        assert [(card.mode, card.bus_id) for card in hardware.cards()] == [(Mode.ON, ""), (Mode.OFF, "")]


def test_a_driver_that_is_not_loaded_is_an_error(build):
    hardware, controls = build()
    controls.fail("open")
    with pytest.raises(HardwareError, match="Driver Not Loaded"), hardware.opened():
        pass


def test_nvml_reports_a_pending_mode_an_unreadable_gpu_and_a_replaced_driver_and_lets_go(tmp_path):
    hardware, fake = Nvml(tmp_path), fake_nvml(tmp_path)
    fake.set_activation(0, "in use")
    fake.set_gpu(1, "ON")
    fake.fail("list")
    with hardware.opened():
        with pytest.raises(HardwareError, match="In use"):
            hardware.enable_mig(hardware.cards()[0].uuid)
        assert [card.mode for card in hardware.cards()] == [Mode.NEEDS_RESET, Mode.UNREADABLE]
    assert fake.library.fakeOpened() == 0
    fake.fail("mismatch")
    with pytest.raises(DriverReplaced), hardware.opened():
        pass


def test_nvml_names_devices_by_minor_number_and_slices_outlive_the_process(tmp_path):
    hardware, fake = Nvml(tmp_path), fake_nvml(tmp_path)
    fake.set_gpu(0, "ON")
    script = (
        "import sys; from gresgate.nvml.driver import *\n"
        "with (gpus := Nvml(Path(sys.argv[1]))).opened(): gpus.create(Place('GPU-1', '1g.10gb', 3, 1))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | fake.environment, check=True)
    with hardware.opened():
        paths = [device.path for device in hardware.cards()[0].instances[0].devices]
    assert paths == ["/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap35", "/dev/nvidia-caps/nvidia-cap36"]


@pytest.mark.skipif(
    "GRESGATE_TEST_GPU" not in os.environ, reason="opt in with GRESGATE_TEST_GPU=<UUID of an empty MIG GPU>"
)
def test_real_hardware():
    hardware, gpu = Nvml(Path("/proc")), os.environ["GRESGATE_TEST_GPU"]
    with hardware.opened():
        assert [(card.mode, card.instances) for card in hardware.cards() if card.uuid == gpu] == [(Mode.ON, ())]
        carve_everywhere(hardware, gpu)

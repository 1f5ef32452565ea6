"""Builds the stand-in libnvidia-ml.so.1 in a folder, and steers it from any process."""

import ctypes
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from gresgate.core.objects.profiles import parse_profile
from gresgate.lab.errors import LabError
from gresgate.lab.played.models import MODELS

LIBRARY = "libnvidia-ml.so.1"
CAPS_MAJOR = 508

_MODES = {"OFF": 0, "ON": 1, "NEEDS_RESET": 2, "UNSUPPORTED": 3}
_BREAKAGES = {"lost": 15, "unknown": 999}
_FAULTS = {
    "open": ("nvmlInitWithFlags", 9),
    "mismatch": ("nvmlInitWithFlags", 18),
    "enable": ("nvmlDeviceSetMigMode", 4),
    "list": ("nvmlDeviceGetGpuInstances", 999),
    "create": ("nvmlDeviceCreateGpuInstanceWithPlacement", 999),
    "compute": ("nvmlGpuInstanceCreateComputeInstance", 999),
    "destroy": ("nvmlGpuInstanceDestroy", 19),
    "locate": ("nvmlDeviceGetPciInfo_v3", 999),
}
_ACTIVATIONS = {"works": 0, "needs reset": 16, "in use": 19}
_HANGS = -1
_INDICES = (0, 1, 2, 3, 4, 7, 9, 13, 14, 15, 16)  # with holes, as a driver's are


class NvmlStandIn:
    """The GPUs of one machine. Their state is a file beside the library, which every process that loads it shares.

    So a container needs only the folder, mounted writable at any path and named in LD_LIBRARY_PATH.
    """

    def __init__(self, folder: Path) -> None:
        """Attaches to what `install` put in the folder. nvidia-ml-py gets the first one that its process loaded."""
        if not (folder / LIBRARY).exists():
            raise LabError(f"{folder} holds no stand-in for NVML")
        self.library = ctypes.CDLL(str(folder / LIBRARY))
        self.environment = {"LD_LIBRARY_PATH": str(folder)}

    @classmethod
    def install(cls, folder: Path, proc: Path, model: str = "h100-80gb", count: int = 2) -> Self:
        """Makes fresh GPUs with MIG off, and writes what their driver would show in /proc under `proc`."""
        if not (folder / LIBRARY).exists():
            _build(folder)
        stand_in, kind = cls(folder), MODELS[model]
        stand_in.library.fakeReset(kind.model.name.encode(), count, kind.all_decoders, kind.keeps_mig_mode)
        for index, p in zip(_INDICES, kind.model.profiles, strict=False):
            name, starts = f"MIG {p.name.replace('gb.', 'gb+')}".encode(), sum(1 << start for start in p.starts)
            shape = parse_profile(p.name).compute, p.size, starts, p.limit
            stand_in.library.fakeProfile(index, name, 20 - index, *shape, p.media, kind.decoders.get(p.name, 0))
        _write_driver_tables(proc, count)
        return stand_in

    def set_gpu(self, index: int, mode: str, busy: bool = False) -> None:
        """Empties a GPU and sets its MIG mode: OFF, ON, NEEDS_RESET or UNSUPPORTED."""
        self.library.fakeGpu(index, _MODES[mode], busy)

    def set_activation(self, index: int, how: Literal["works", "needs reset", "in use"]) -> None:
        """Sets how a switch goes, to MIG or from it. One that does not work is left pending."""
        self.library.fakeActivation(index, _ACTIVATIONS[how])

    def set_switch_seconds(self, seconds: float) -> None:
        self.library.fakeSwitchTime(round(seconds * 1e6))

    def set_minors(self, minors: Sequence[int]) -> None:
        """Sets the device minors, in PCI order. At first they run against it."""
        for index, minor in enumerate(minors):
            self.library.fakeMinor(index, minor)

    def move_on_switch(self, index: int, minor: int) -> None:
        """Makes a switch give the GPU this device minor, in exchange for its own."""
        self.library.fakeMove(index, minor)

    def hide_profiles(self) -> None:
        """Makes the driver list no profiles while MIG is off."""
        self.library.fakeHideProfiles()

    def mode(self, index: int) -> str:
        return next(name for name, number in _MODES.items() if number == self.library.fakeMode(index))

    def minor(self, index: int) -> int:
        return int(self.library.fakeMinorOf(index))

    def set_count(self, count: int) -> None:
        """Leaves the last GPUs out of every list, or brings them back."""
        self.library.fakeCount(count)

    def break_gpu(self, index: int, how: Literal["lost", "unknown"] = "lost", nameless: bool = False) -> None:
        """Makes one GPU answer that it fell off the bus, or answer NVML's UNKNOWN error. Its slices stay.

        A nameless one fails already when it is asked for a handle, so that not even its UUID can be read.
        """
        self.library.fakeBreak(index, _BREAKAGES[how], nameless)

    def ask_for_reset(self, index: int) -> None:
        """Makes the driver say, until the next reboot, that the GPU has had a fatal error."""
        self.library.fakeRecoveryAction(index, 1)

    def mend_gpu(self, index: int) -> None:
        self.library.fakeBreak(index, 0, False)

    def hang(self, call: str) -> None:
        """Makes a call block until the next `fail`. `enable` stands for a switch either way."""
        self.library.fakeFault(list(_FAULTS).index(call), _FAULTS[call][0].encode(), _HANGS)

    def fail(self, *calls: str) -> None:
        """Makes these calls fail on every GPU, and all others work."""
        for slot, (call, (function, error)) in enumerate(_FAULTS.items()):
            self.library.fakeFault(slot, function.encode(), error if call in calls else 0)

    def reboot(self, minors: Sequence[int] = ()) -> None:
        """Loses every slice, and MIG mode unless the GPUs are Ampere's. New instances get other ids."""
        self.library.fakeReboot()
        self.set_minors(minors)


def _build(folder: Path) -> None:
    if not shutil.which("cc"):
        raise LabError("The stand-in for NVML needs a C compiler: install gcc")
    folder.mkdir(parents=True, exist_ok=True)
    options = ("-Wall", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}")
    subprocess.run(["cc", *options, "-o", folder / LIBRARY, Path(__file__).with_name("nvml.c")], check=True)


def _write_driver_tables(proc: Path, count: int) -> None:
    instances = [f"gpu{gpu}/gi{gi}" for gpu in range(count) for gi in range(15)]
    capabilities = ["config", "monitor", *(f"{gi}/{part}access" for gi in instances for part in ("", "ci0/"))]
    (proc / "driver/nvidia-caps").mkdir(parents=True, exist_ok=True)
    (proc / "driver/nvidia-caps/mig-minors").write_text("".join(f"{c} {n}\n" for n, c in enumerate(capabilities, 1)))
    (proc / "devices").write_text(
        f"Character devices:\n195 nvidia\n{CAPS_MAJOR} nvidia-caps\n509 nvidia-caps-imex-channels\n"
    )

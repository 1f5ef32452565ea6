"""Builds and steers the stand-in libnvidia-ml.so.1."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from gresgate.core.profiles import parse_profile
from gresgate.lab.played.models import MODELS
from tests.support.tiers import require

MODES = {"OFF": 0, "ON": 1, "UNSUPPORTED": 3, "LOST": 4}
ERRORS = {
    "open": ("nvmlInitWithFlags", 9),
    "mismatch": ("nvmlInitWithFlags", 18),
    "enable": ("nvmlDeviceSetMigMode", 4),
    "list": ("nvmlDeviceGetGpuInstances", 999),
    "create": ("nvmlDeviceCreateGpuInstanceWithPlacement", 999),
    "compute": ("nvmlGpuInstanceCreateComputeInstance", 999),
    "destroy": ("nvmlGpuInstanceDestroy", 19),
}
CAPS_MAJOR = 508
_INDICES = (0, 1, 2, 3, 4, 7, 9)  # with holes, as a driver's are


@cache
def _built():
    """One a process. Loaded by path first, it is what nvidia-ml-py then gets by its name."""
    require("the NVML stand-in", "" if shutil.which("cc") else "it needs a C compiler")
    folder = tempfile.TemporaryDirectory()
    library = Path(folder.name, "libnvidia-ml.so.1")
    options = ("-Wall", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{library.name}")
    subprocess.run(["cc", *options, "-o", library, Path(__file__).with_suffix(".c").with_stem("nvml")], check=True)
    os.environ["FAKE_NVML_STATE"] = f"{folder.name}/state"
    return folder, ctypes.CDLL(library)


class FakeNvml:
    def __init__(self, proc, model="h100-80gb", count=2):
        folder, self.library = _built()
        self.environment = {"LD_LIBRARY_PATH": folder.name, "FAKE_NVML_STATE": os.environ["FAKE_NVML_STATE"]}
        self._count = count
        self.library.fakeReset(MODELS[model].model.name.encode(), count)
        for index, p in zip(_INDICES, MODELS[model].model.profiles, strict=False):
            name, starts = f"MIG {p.name.replace('.me', '+me')}".encode(), sum(1 << start for start in p.starts)
            self.library.fakeProfile(
                index, name, 20 - index, parse_profile(p.name).compute, p.size, starts, p.limit, p.media
            )
        _write_driver_tables(proc, count)

    def set_gpu(self, index, mode, busy=False, needs_reset=False):
        self.library.fakeGpu(index, MODES[mode], busy, needs_reset)

    def fail(self, *calls):
        for slot, (call, (function, error)) in enumerate(ERRORS.items()):
            self.library.fakeFault(slot, function.encode() if call in calls else b"", error)

    def reboot(self):
        self.library.fakeRenumber()
        for index in range(self._count):
            self.set_gpu(index, "OFF")


def _write_driver_tables(proc, count):
    instances = [f"gpu{gpu}/gi{gi}" for gpu in range(count) for gi in range(15)]
    capabilities = ["config", "monitor", *(f"{gi}/{part}access" for gi in instances for part in ("", "ci0/"))]
    (proc / "driver/nvidia-caps").mkdir(parents=True, exist_ok=True)
    (proc / "driver/nvidia-caps/mig-minors").write_text("".join(f"{c} {n}\n" for n, c in enumerate(capabilities, 1)))
    (proc / "devices").write_text(
        f"Character devices:\n195 nvidia\n{CAPS_MAJOR} nvidia-caps\n509 nvidia-caps-imex-channels\n"
    )

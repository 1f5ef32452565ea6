import shutil
import tempfile
from functools import cache
from pathlib import Path

from gresgate.lab.nvml.stand_in import NvmlStandIn
from tests.support.tiers import require


@cache
def _folder():
    """One a process, for nvidia-ml-py keeps the library that it loaded first."""
    require("the NVML stand-in", "" if shutil.which("cc") else "it needs a C compiler")
    return tempfile.TemporaryDirectory()


def fake_nvml(proc, model="h100-80gb", count=2):
    return NvmlStandIn.install(Path(_folder().name), proc, model, count)

"""The device nodes of a GPU and of a slice, from the tables that the driver keeps under /proc."""

from pathlib import Path

from gresgate.nvml.api import Device, HardwareError

_GPU_MAJOR = 195  # fixed in the kernel's registry of devices


def gpu_device(minor: int) -> Device:
    return Device(f"/dev/nvidia{minor}", _GPU_MAJOR, minor)


class DeviceTable:
    """Looks up device numbers. They are given in full, for the driver makes capability nodes only on demand."""

    def __init__(self, proc: Path) -> None:
        try:
            majors = [line.split() for line in (proc / "devices").read_text().splitlines()]
            self._major = next(int(fields[0]) for fields in majors if fields[1:] == ["nvidia-caps"])
            minors = (proc / "driver/nvidia-caps/mig-minors").read_text().splitlines()
            self._minors = {name: int(minor) for name, minor in map(str.split, minors)}
        except (OSError, ValueError, StopIteration) as error:
            raise HardwareError(f"cannot read the driver's nvidia-caps devices from {proc}: {error!r}") from None

    def of_slice(self, gpu_minor: int, gpu_instance: int, compute_instance: int) -> tuple[Device, ...]:
        instance = f"gpu{gpu_minor}/gi{gpu_instance}"
        capabilities = map(self._capability, (f"{instance}/access", f"{instance}/ci{compute_instance}/access"))
        return gpu_device(gpu_minor), *capabilities

    def _capability(self, name: str) -> Device:
        if name not in self._minors:
            raise HardwareError(f"the driver lists no capability {name}")
        return Device(f"/dev/nvidia-caps/nvidia-cap{self._minors[name]}", self._major, self._minors[name])

"""What the agent needs of a node's GPUs. Every call blocks. One contract suite covers NVML and the emulator."""

from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Protocol

from gresgate.core.mig.gpu_node import Model, Place
from gresgate.core.objects.records import Record


class HardwareError(Exception):
    """A call failed. What it was to change may have changed in part."""


class DriverReplaced(Exception):
    """The library in this process no longer matches the kernel's driver, and only a new process can load another."""


class Device(Record, frozen=True):
    """A character device."""

    path: str
    major: int
    minor: int


class Instance(Place, frozen=True):
    devices: tuple[Device, ...] = ()  # what a container needs to use it; empty while it has no compute instance
    id: int | None = None  # the driver's, which it gives to another instance later


class Mode(Enum):
    ON = auto()
    OFF = auto()
    NEEDS_RESET = auto()
    UNSUPPORTED = auto()
    UNREADABLE = auto()
    LOST = auto()


class Card(Record, frozen=True):
    uuid: str  # empty if it is LOST or UNREADABLE and could not even be asked
    index: int
    model: Model  # its profiles are known only while MIG is on
    mode: Mode
    instances: tuple[Instance, ...] = ()
    error: str = ""


class Hardware(Protocol):
    def opened(self) -> AbstractContextManager[None]:
        """Opens the driver for the other calls, which work only inside. An open NVML keeps it from being unloaded."""

    def cards(self) -> list[Card]: ...

    def enable_mig(self, gpu: str) -> None:
        """Turns MIG on, unless the GPU runs a process. It is called again for a GPU that NEEDS_RESET."""

    def create(self, place: Place) -> None:
        """Makes a GPU instance and a compute instance that fills it, or neither."""

    def destroy(self, place: Place) -> None: ...

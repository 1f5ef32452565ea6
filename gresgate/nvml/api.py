"""What the agent needs of a node's GPUs. Every call blocks. One contract suite covers NVML and the emulator."""

from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Protocol, runtime_checkable

from gresgate.core.mig.gpu_node import Model, Place, Profile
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


WHOLE_MODES = (Mode.OFF, Mode.UNSUPPORTED)  # MIG is off, and will stay so


class Card(Record, frozen=True):
    uuid: str  # empty if it is LOST or UNREADABLE and could not even be asked
    index: int
    model: Model  # its profiles are known only while MIG is on
    mode: Mode
    instances: tuple[Instance, ...] = ()
    error: str = ""
    bus_id: str = ""  # on the PCI bus, in a form that sorts; empty if unknown
    minor: int | None = None  # of its device file. A reboot, a new driver or a switch may change it.
    devices: tuple[Device, ...] = ()  # what a container needs to use it whole
    switches_freely: bool = False  # MIG goes on and off with no reset, as from Hopper on
    dormant_profiles: tuple[Profile, ...] = ()  # while MIG is off, those that the driver lists all the same
    fatal: str = ""  # what the driver says must be done after an error


class Hardware(Protocol):
    def opened(self) -> AbstractContextManager[None]:
        """Opens the driver for the other calls, which work only inside. An open NVML keeps it from being unloaded."""

    def cards(self) -> list[Card]: ...

    def enable_mig(self, gpu: str) -> None:
        """Turns MIG on, unless the GPU runs a process. It is called again for a GPU that NEEDS_RESET."""

    def create(self, place: Place) -> None:
        """Makes a GPU instance and a compute instance that fills it, or neither."""

    def destroy(self, place: Place) -> None: ...


@runtime_checkable
class SwitchingHardware(Hardware, Protocol):
    """GPUs that can also be handed out whole. Their cards say where they are and which devices they have."""

    def disable_mig(self, gpu: str) -> None:
        """Turns MIG off, unless the GPU has a slice or runs a process. If that fails, it leaves no switch pending.

        For a GPU that NEEDS_RESET, it takes back the pending switch.
        """

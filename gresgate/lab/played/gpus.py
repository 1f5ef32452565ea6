"""Emulated GPUs. They check placements for themselves, and share no code with the rules that they are to test."""

import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from gresgate.core.mig.gpu_node import Model, Place
from gresgate.lab.played.models import Emulated
from gresgate.nvml.api import Card, Device, HardwareError, Instance, Mode


@dataclass
class EmulatedGpu:
    uuid: str
    mode: Mode = Mode.OFF
    busy: bool = False
    instances: list[Instance] = field(default_factory=list)
    minor: int = 0
    switch: Literal["works", "in use", "needs reset", "hangs"] = "works"  # it hangs until this is changed
    moves_to: int | None = None  # the device minor that a switch gives it, in exchange for its own
    wants_reset: bool = False  # after a fatal error

    @property
    def device(self) -> Device:
        return Device(f"/dev/nvidia{self.minor}", 195, self.minor)


class EmulatedGpus:
    def __init__(self, node: str, kind: Emulated, count: int) -> None:
        self._kind = kind
        self._lock = threading.RLock()
        self._boots = 0
        self.gpus = [EmulatedGpu(f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}.{n}')}") for n in range(count)]
        self.failing: set[str] = set()  # of: open, enable, disable, create, compute, destroy
        self.switch_seconds = 0.0
        self.set_minors(range(count))
        self.created = 0

    def set_minors(self, minors: Sequence[int]) -> None:
        """Sets the device minors. `gpus` is in PCI order."""
        for gpu, minor in zip(self.gpus, minors, strict=False):
            gpu.minor = minor

    def reload_driver(self, renumber: bool, minors: Sequence[int] = ()) -> None:
        """Loses every slice. With `renumber`, their successors get other device numbers."""
        with self._lock:
            self._boots += renumber
            self.set_minors(minors)
            for gpu in self.gpus:
                gpu.instances, gpu.busy, gpu.wants_reset = [], False, False
                if gpu.mode in (Mode.ON, Mode.NEEDS_RESET):
                    gpu.mode = Mode.ON if self._kind.keeps_mig_mode else Mode.OFF

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._fail_if("open", "cannot open NVML: Driver Not Loaded")
        with self._lock:
            yield

    def cards(self) -> list[Card]:
        return [self._card(index, gpu) for index, gpu in enumerate(self.gpus)]

    def enable_mig(self, gpu: str) -> None:
        if (found := self._gpu(gpu)).mode is not Mode.ON:
            self._switch(found, Mode.ON)

    def disable_mig(self, gpu: str) -> None:
        if (found := self._gpu(gpu)).mode is Mode.ON:
            self._switch(found, Mode.OFF)
        elif found.mode is Mode.NEEDS_RESET:
            found.mode = Mode.OFF

    def create(self, place: Place) -> None:
        gpu = self._gpu(place.gpu)
        self._fail_if("create", f"cannot create {place.profile}: Unknown Error")
        if gpu.mode is not Mode.ON or not self._is_legal(place, gpu.instances):
            raise HardwareError(f"cannot create {place.profile}: Insufficient Resources")
        if self.failing >= {"compute", "destroy"}:
            gpu.instances.append(Instance(place.gpu, place.profile, place.start, place.size))
        self._fail_if("compute", f"cannot create {place.profile}: Unknown Error")
        number = (place.start + self._boots) % 15
        devices = self._devices(gpu, number)
        gpu.instances.append(Instance(place.gpu, place.profile, place.start, place.size, devices, number))
        self.created += 1

    def destroy(self, place: Place) -> None:
        gpu = self._gpu(place.gpu)
        self._fail_if("destroy", f"cannot destroy {place.profile}: In use by another client")
        gpu.instances = [instance for instance in gpu.instances if instance.place != place]

    def _card(self, index: int, gpu: EmulatedGpu) -> Card:
        model, is_on = self._kind.model, gpu.mode is Mode.ON
        if gpu.mode in (Mode.LOST, Mode.UNREADABLE):
            return Card(gpu.uuid, index, Model(model.name), gpu.mode, error="GPU is lost" * (gpu.mode is Mode.LOST))
        is_hopper = not self._kind.keeps_mig_mode
        return Card(
            gpu.uuid,
            index,
            model if is_on else Model(model.name),
            gpu.mode,
            tuple(gpu.instances) if is_on else (),
            bus_id=f"00000000:{index + 1:02x}:00.0",
            minor=gpu.minor,
            devices=(gpu.device,),
            switches_freely=is_hopper,
            dormant_profiles=model.profiles if is_hopper and gpu.mode in (Mode.OFF, Mode.NEEDS_RESET) else (),
            fatal="after a fatal error, the driver asks for a reset" * gpu.wants_reset,
        )

    def _switch(self, gpu: EmulatedGpu, to: Mode) -> None:
        failure = f"cannot turn MIG {to.name.lower()}"
        self._fail_if("enable" if to is Mode.ON else "disable", f"{failure}: Insufficient Permissions")
        if gpu.busy or gpu.instances:
            raise HardwareError(f"{failure}: the GPU {'runs a process' if gpu.busy else 'has a slice'}")
        if self.switch_seconds:
            time.sleep(self.switch_seconds)
        while gpu.switch == "hangs":
            time.sleep(0.01)
        if gpu.switch != "works":
            gpu.mode = Mode.NEEDS_RESET if to is Mode.ON else gpu.mode
            raise HardwareError(
                f"{failure}: {'In use by another client' if gpu.switch == 'in use' else 'it needs a reset'}"
            )
        gpu.mode = to
        if gpu.moves_to is not None:
            exchange = {gpu.minor: gpu.moves_to, gpu.moves_to: gpu.minor}
            self.set_minors([exchange.get(each.minor, each.minor) for each in self.gpus])

    def _is_legal(self, place: Place, present: list[Instance]) -> bool:
        profiles = {profile.name: profile for profile in self._kind.model.profiles}
        profile = profiles.get(place.profile)
        taken = {slot for other in present for slot in range(other.start, other.start + other.size)}
        decoders = sum(self._kind.decoders.get(piece.profile, 0) for piece in (place, *present))
        return (
            profile is not None
            and decoders <= self._kind.all_decoders
            and (place.start in profile.starts and place.size == profile.size)
            and taken.isdisjoint(range(place.start, place.start + place.size))
            and sum(other.profile == place.profile for other in present) < profile.limit
            and not (profile.media and any(profiles[other.profile].media for other in present))
        )

    def _devices(self, gpu: EmulatedGpu, instance_id: int) -> tuple[Device, ...]:
        first = 3 + gpu.minor * 135 + instance_id * 9
        capabilities = (Device(f"/dev/nvidia-caps/nvidia-cap{minor}", 508, minor) for minor in (first, first + 1))
        return gpu.device, *capabilities

    def _gpu(self, name: str) -> EmulatedGpu:
        for gpu in self.gpus:
            if gpu.uuid == name and gpu.mode is not Mode.LOST:
                return gpu
        raise HardwareError(f"{name}: GPU is lost")

    def _fail_if(self, call: str, message: str) -> None:
        if call in self.failing:
            raise HardwareError(message)

"""Emulated GPUs. They check placements for themselves, and share no code with the rules that they are to test."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gresgate.core.mig.gpu_node import Model, Place
from gresgate.lab.played.models import Emulated
from gresgate.nvml.api import Card, Device, HardwareError, Instance, Mode


@dataclass
class EmulatedGpu:
    uuid: str
    mode: Mode = Mode.OFF
    busy: bool = False
    instances: list[Instance] = field(default_factory=list)


class EmulatedGpus:
    def __init__(self, node: str, kind: Emulated, count: int) -> None:
        self._kind = kind
        self._lock = threading.RLock()
        self._boots = 0
        self.gpus = [EmulatedGpu(f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}.{n}')}") for n in range(count)]
        self.failing: set[str] = set()  # of: open, enable, create, compute, destroy
        self.created = 0

    def reload_driver(self, renumber: bool) -> None:
        """Loses every slice. With `renumber`, their successors get other device numbers."""
        with self._lock:
            self._boots += renumber
            for gpu in self.gpus:
                gpu.instances, gpu.busy = [], False
                if gpu.mode is Mode.ON and not self._kind.keeps_mig_mode:
                    gpu.mode = Mode.OFF

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._fail_if("open", "cannot open NVML: Driver Not Loaded")
        with self._lock:
            yield

    def cards(self) -> list[Card]:
        model, bare = self._kind.model, Model(self._kind.model.name)
        return [
            Card(gpu.uuid, index, model, gpu.mode, tuple(gpu.instances))
            if gpu.mode is Mode.ON
            else Card(gpu.uuid, index, bare, gpu.mode, error="GPU is lost" if gpu.mode is Mode.LOST else "")
            for index, gpu in enumerate(self.gpus)
        ]

    def enable_mig(self, gpu: str) -> None:
        self._fail_if("enable", "cannot turn MIG on: Insufficient Permissions")
        if self._gpu(gpu).busy:
            raise HardwareError("cannot turn MIG on: the GPU runs a process")
        self._gpu(gpu).mode = Mode.ON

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
        index = self.gpus.index(gpu)
        first = 3 + index * 135 + instance_id * 9
        capabilities = (Device(f"/dev/nvidia-caps/nvidia-cap{minor}", 508, minor) for minor in (first, first + 1))
        return Device(f"/dev/nvidia{index}", 195, index), *capabilities

    def _gpu(self, name: str) -> EmulatedGpu:
        for gpu in self.gpus:
            if gpu.uuid == name and gpu.mode is not Mode.LOST:
                return gpu
        raise HardwareError(f"{name}: GPU is lost")

    def _fail_if(self, call: str, message: str) -> None:
        if call in self.failing:
            raise HardwareError(message)

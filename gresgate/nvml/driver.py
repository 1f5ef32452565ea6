"""Real GPUs, through nvidia-ml-py. Models, profiles and placements all come from NVML's answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_uint
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pynvml as nvml
from msgspec.structs import replace

from gresgate.core.mig.gpu_node import Model, Place, Profile
from gresgate.core.objects.profiles import from_nvidia
from gresgate.nvml.api import Card, DriverReplaced, HardwareError, Instance, Mode
from gresgate.nvml.devices import DeviceTable, gpu_device
from gresgate.nvml.holders import holders_of

_MAX_PROFILE_INDEX = 64  # a driver may know more than this nvidia-ml-py does

# By nvmlDeviceGpuRecoveryAction_t. The GPU itself is sound in the other cases.
_RECOVERY_ACTIONS = {1: "a reset", 2: "a reboot", 4: "a reset once it is idle", 6: "a reset of its bus", 7: "a reboot"}

_Switch = Literal["on", "off"]


class Nvml:
    def __init__(self, proc: Path) -> None:
        self._proc = proc

    @contextmanager
    def opened(self) -> Iterator[None]:
        with _failing_as("cannot open NVML"):
            nvml.nvmlInit()
        try:
            yield
        finally:
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()

    def cards(self) -> list[Card]:
        with _failing_as("cannot list the GPUs"):
            return [self._card(index) for index in range(nvml.nvmlDeviceGetCount())]

    def enable_mig(self, gpu: str) -> None:
        with _failing_as("cannot turn MIG on"):
            self._switch(_handle_of(gpu), "on")

    def disable_mig(self, gpu: str) -> None:
        with _failing_as("cannot turn MIG off"):
            handle = _handle_of(gpu)
            if (mode := _mode(handle)) is Mode.NEEDS_RESET:
                _set_mode(handle, "off")
            elif mode is Mode.ON:
                if any(_gpu_instances(handle, profile) for profile in _profiles(handle)):
                    raise HardwareError("cannot turn MIG off: the GPU has a slice")
                try:
                    self._switch(handle, "off")
                except (nvml.NVMLError, HardwareError):
                    with suppress(nvml.NVMLError):
                        _take_back_pending_switch(_handle_of(gpu))
                    raise

    def create(self, place: Place) -> None:
        with _failing_as(f"cannot create {place.profile}"):
            handle = _handle_of(place.gpu)
            profile = _profile_named(handle, place.profile)
            placement = nvml.c_nvmlGpuInstancePlacement_t(place.start, place.size)
            instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, profile.id, byref(placement))
            try:
                widest = max(
                    _compute_profiles(instance), key=lambda p: (p.sliceCount, p.multiprocessorCount), default=None
                )
                if widest is None:
                    raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
                nvml.nvmlGpuInstanceCreateComputeInstance(instance, widest.id)
            except nvml.NVMLError:
                nvml.nvmlGpuInstanceDestroy(instance)
                raise

    def destroy(self, place: Place) -> None:
        with _failing_as(f"cannot destroy {place.profile}"):
            handle = _handle_of(place.gpu)
            for instance in _gpu_instances(handle, _profile_named(handle, place.profile)):
                if nvml.nvmlGpuInstanceGetInfo(instance).placement.start == place.start:
                    for compute in _compute_instances(instance):
                        nvml.nvmlComputeInstanceDestroy(compute)
                    nvml.nvmlGpuInstanceDestroy(instance)

    def _switch(self, handle: Any, to: _Switch) -> None:
        minor = nvml.nvmlDeviceGetMinorNumber(handle)
        if _runs_a_process(handle):
            raise self._held(minor, to, "the GPU runs a process")
        try:
            _set_mode(handle, to)
        except nvml.NVMLError_InUse as error:
            raise self._held(minor, to, str(error)) from None
        except nvml.NVMLError_ResetRequired:
            if to == "on":
                raise HardwareError("MIG is on once the GPU has been reset; reboot the node") from None
            raise HardwareError("cannot turn MIG off without a reset; reboot the node") from None

    def _held(self, gpu_minor: int, to: _Switch, cause: str) -> HardwareError:
        holders = ", ".join(holders_of(gpu_minor, self._proc)[:5])
        fix = f"stop what holds it open until MIG is {to}: {holders}" if holders else "if that lasts, reboot the node"
        return HardwareError(f"cannot turn MIG {to}: {cause}; {fix}")

    def _card(self, index: int) -> Card:
        card = Card("", index, Model(""), Mode.UNREADABLE)
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            card = replace(card, uuid=nvml.nvmlDeviceGetUUID(handle))
            card = _located(replace(card, model=Model(nvml.nvmlDeviceGetName(handle))), handle)
            card = replace(card, fatal=_recovery_needed(handle))
            if (mode := _mode(handle)) is not Mode.ON:
                return replace(card, mode=mode, dormant_profiles=_dormant_profiles(handle))
            profiles = _profiles(handle)
            model = Model(card.model.name, tuple(_describe(handle, p) for p in profiles))
            return replace(card, model=model, mode=mode, instances=tuple(self._instances(handle, card.uuid, profiles)))
        except (nvml.NVMLError, HardwareError) as error:
            lost = isinstance(error, nvml.NVMLError_GpuIsLost)
            return replace(card, mode=Mode.LOST if lost else Mode.UNREADABLE, error=str(error))

    def _instances(self, handle: Any, uuid: str, profiles: list[Any]) -> Iterator[Instance]:
        """Walks GPU instances, since one that has no compute instance has no MIG handle."""
        minor, table = nvml.nvmlDeviceGetMinorNumber(handle), DeviceTable(self._proc)
        for profile in profiles:
            for instance in _gpu_instances(handle, profile):
                info, computes = nvml.nvmlGpuInstanceGetInfo(instance), _compute_instances(instance)
                compute_id = nvml.nvmlComputeInstanceGetInfo(computes[0]).id if computes else None
                devices = () if compute_id is None else table.of_slice(minor, info.id, compute_id)
                yield Instance(uuid, _name(profile), info.placement.start, info.placement.size, devices, info.id)


@contextmanager
def _failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError_LibRmVersionMismatch as error:
        raise DriverReplaced(str(error)) from None
    except nvml.NVMLError as error:
        raise HardwareError(f"{action}: {error}") from None


def _handle_of(gpu: str) -> Any:
    """Finds a GPU by walking the list. NVML's own look-up by UUID fails while any GPU of the node is lost."""
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            if nvml.nvmlDeviceGetUUID(handle) == gpu:
                return handle
    raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)


def _located(card: Card, handle: Any) -> Card:
    """Adds what only whole use needs. A GPU that cannot tell where it is can still be carved."""
    with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        resetless = (
            nvml.NVML_DEVICE_ARCH_HOPPER <= nvml.nvmlDeviceGetArchitecture(handle) < nvml.NVML_DEVICE_ARCH_UNKNOWN
        )
        card = replace(card, switches_freely=resetless)
    with suppress(nvml.NVMLError):
        minor = nvml.nvmlDeviceGetMinorNumber(handle)
        card = replace(card, minor=minor, devices=(gpu_device(minor),))
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        card = replace(card, bus_id=pci.busId.lower())
    return card


def _recovery_needed(handle: Any) -> str:
    """Says what the driver asks for after a fatal error. It is a state, so NVML need not stay open for an Xid event."""
    with suppress(nvml.NVMLError):
        (field,) = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if field.nvmlReturn == nvml.NVML_SUCCESS and (action := _RECOVERY_ACTIONS.get(field.value.uiVal)):
            return f"after a fatal error, the driver asks for {action}"
    return ""


def _runs_a_process(handle: Any) -> bool:
    if nvml.nvmlDeviceGetComputeRunningProcesses(handle):
        return True
    with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return bool(nvml.nvmlDeviceGetGraphicsRunningProcesses(handle))
    return False


def _set_mode(handle: Any, to: _Switch) -> None:
    mode = nvml.NVML_DEVICE_MIG_ENABLE if to == "on" else nvml.NVML_DEVICE_MIG_DISABLE
    if (activation := nvml.nvmlDeviceSetMigMode(handle, mode)) != nvml.NVML_SUCCESS:  # returned, not raised
        raise nvml.NVMLError(activation)


def _take_back_pending_switch(handle: Any) -> None:
    current, pending = nvml.nvmlDeviceGetMigMode(handle)
    if current != pending:
        nvml.nvmlDeviceSetMigMode(handle, current)


def _mode(handle: Any) -> Mode:
    try:
        current, pending = nvml.nvmlDeviceGetMigMode(handle)
    except nvml.NVMLError_NotSupported:
        return Mode.UNSUPPORTED
    if current == nvml.NVML_DEVICE_MIG_ENABLE:
        return Mode.ON
    return Mode.NEEDS_RESET if pending == nvml.NVML_DEVICE_MIG_ENABLE else Mode.OFF


def _by_index(info_at: Callable[[int], Any]) -> list[Any]:
    found = []
    with suppress(nvml.NVMLError_InvalidArgument):  # past the driver's last index
        for index in range(_MAX_PROFILE_INDEX):
            with suppress(nvml.NVMLError_NotSupported):
                found.append(info_at(index))
    return found


def _profiles(handle: Any) -> list[Any]:
    return _by_index(partial(nvml.nvmlDeviceGetGpuInstanceProfileInfo, handle))


def _dormant_profiles(handle: Any) -> tuple[Profile, ...]:
    """Lists the profiles while MIG is off. NVIDIA's DRA driver relies on that for Hopper, though nvml.h does not."""
    with suppress(nvml.NVMLError):
        return tuple(_describe(handle, profile) for profile in _profiles(handle))
    return ()


def _compute_profiles(instance: Any) -> list[Any]:
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    return _by_index(lambda index: nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, shared))


def _name(profile: Any) -> str:
    return from_nvidia(profile.name)


def _profile_named(handle: Any, name: str) -> Any:
    for profile in _profiles(handle):
        if _name(profile) == name:
            return profile
    raise HardwareError(f"the GPU offers no profile {name}")


def _describe(handle: Any, profile: Any) -> Profile:
    count = c_uint()
    nvml.nvmlDeviceGetGpuInstancePossiblePlacements(handle, profile.id, None, byref(count))
    placements = _listed(
        nvml.nvmlDeviceGetGpuInstancePossiblePlacements,
        handle,
        profile.id,
        nvml.c_nvmlGpuInstancePlacement_t,
        count.value,
    )
    size = placements[0].size if placements else 0
    return Profile(_name(profile), size, tuple(p.start for p in placements), profile.instanceCount, profile.ofaCount)


def _gpu_instances(handle: Any, profile: Any) -> list[Any]:
    return _listed(nvml.nvmlDeviceGetGpuInstances, handle, profile.id, nvml.c_nvmlGpuInstance_t, profile.instanceCount)


def _compute_instances(instance: Any) -> list[Any]:
    lister, kind = nvml.nvmlGpuInstanceGetComputeInstances, nvml.c_nvmlComputeInstance_t
    return [c for p in _compute_profiles(instance) for c in _listed(lister, instance, p.id, kind, p.instanceCount)]


def _listed(fill: Callable[..., object], parent: Any, profile_id: int, kind: Any, most: int) -> list[Any]:
    items, count = (kind * most)(), c_uint(most)
    fill(parent, profile_id, items, byref(count))
    return list(items[: count.value])

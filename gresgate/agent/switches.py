"""Switches MIG mode on demand, and remembers which switches are to be undone, which failed, and who waits."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from gresgate.agent.files import write_atomically
from gresgate.agent.host import Host
from gresgate.nvml.api import HardwareError, Mode, SwitchingHardware

COOL_OFF_SECONDS = 60  # for which a GPU is not offered in the other mode
PATIENCE_SECONDS = 30  # for which a bound pod waits
_RETRY_SECONDS = 5  # to turn MIG on. Turning it off is tried in every pass, for an Epilog may be waiting.


class _Failure(NamedTuple):
    cause: str
    at: float
    retry_seconds: float = _RETRY_SECONDS


class Switches:
    def __init__(self, host: Host, clock: Callable[[], float]) -> None:
        self._host = host
        self._clock = clock
        self._failures: dict[str, _Failure] = {}  # by GPU
        self._waiting_since: dict[str, float] = {}  # by pod
        self._under_way = ""
        self.turned_on = frozenset(path.name for path in host.turned_on.glob("*"))
        with suppress(FileNotFoundError):
            self._failures[host.hung_switch.read_text()] = _Failure("its last switch hung", clock(), COOL_OFF_SECONDS)
            host.hung_switch.unlink()

    def switch(self, hardware: SwitchingHardware, gpu: str, to: Mode, why_not: Callable[[], str]) -> None:
        """Switches the GPU, or notes why not. If MIG fails to go on, it will not go on later by itself."""
        failure = self._failures.get(gpu)
        resting = failure is not None and self._clock() < failure.at + failure.retry_seconds
        if to is Mode.ON and resting:
            return
        if to is Mode.ON:
            self.remember(gpu)
        self._under_way = gpu
        try:
            if to is Mode.ON:
                _turn_on(hardware, gpu, why_not())
            else:
                hardware.disable_mig(gpu)
        except HardwareError as error:
            self._failures[gpu] = _Failure(str(error), self._clock())
        else:
            self._failures.pop(gpu, None)
        finally:
            self._under_way = ""
            self._host.hung_switch.unlink(missing_ok=True)

    def remember(self, gpu: str) -> None:
        """Notes that MIG is about to go on. That comes first, so that a crash leaves no switch unaccounted for."""
        self._host.turned_on.mkdir(parents=True, exist_ok=True)
        (self._host.turned_on / gpu).touch()
        self.turned_on |= {gpu}

    def forget(self, gpu: str) -> None:
        """Notes that the GPU's mode is no longer the agent's to undo."""
        if gpu in self.turned_on:
            (self._host.turned_on / gpu).unlink(missing_ok=True)
            self.turned_on -= {gpu}

    def note_hung(self) -> None:
        """Keeps the next agent from hanging in the same switch at once. It is called beside the pass that hangs."""
        if gpu := self._under_way:
            write_atomically(self._host.hung_switch, gpu.encode())

    def failure_of(self, gpu: str) -> str:
        """Returns why the GPU's last switch failed, while it cools off."""
        failure = self._failures.get(gpu)
        return failure.cause if failure and self._clock() < failure.at + COOL_OFF_SECONDS else ""

    def out_of_patience(self, waiting: Collection[str]) -> list[str]:
        """Takes in the pods whose GPU is in the wrong mode, and gives those that have waited too long."""
        now = self._clock()
        self._waiting_since = {pod: self._waiting_since.get(pod, now) for pod in waiting}
        return [pod for pod, since in self._waiting_since.items() if now - since >= PATIENCE_SECONDS]


def _turn_on(hardware: SwitchingHardware, gpu: str, why_not: str) -> None:
    if why_not:
        raise HardwareError(f"MIG stays off while {why_not}")
    try:
        hardware.enable_mig(gpu)
    except HardwareError:
        with suppress(HardwareError):
            hardware.disable_mig(gpu)
        raise

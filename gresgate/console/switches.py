"""Sets the switches that a running service watches."""

from datetime import UTC, datetime, timedelta

from gresgate.core import durations, switches
from gresgate.core.errors import Invalid
from gresgate.core.switches import SwitchBoard, Switches
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import NotFound


class Panel:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._path = paths.named(paths.namespaced("v1", namespace, "configmaps"), switches.NAME)

    async def read(self) -> Switches:
        try:
            return (await self._kube.get(self._path, SwitchBoard)).data
        except NotFound:
            raise Invalid(f"gresgate is not installed in namespace {self._namespace}; name its own with -n") from None

    async def set(self, **values: str | None) -> None:
        await self.read()
        await self._kube.patch(self._path, {"data": values}, SwitchBoard)

    async def pause(self, duration: str | None) -> str:
        minutes = durations.minutes(duration) if duration else durations.UNLIMITED
        end = switches.FOREVER
        if minutes < 100 * 365 * 24 * 60:
            end = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat(timespec="seconds")
        await self.set(pausedUntil=end)
        return end

    async def resume(self) -> None:
        await self.set(pausedUntil=None, uninstall=None, answered=None, remaining=None)

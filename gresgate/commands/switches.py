"""Sets the switches that a running service watches."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from gresgate.core import durations
from gresgate.core.errors import Invalid
from gresgate.core.objects import switches
from gresgate.core.objects.switches import Switches, SwitchesConfigMap
from gresgate.kube import paths
from gresgate.kube.client import Kube
from gresgate.kube.errors import Conflict, Denied, NotFound

_STAND_IN = "gresgate.io/stand-in"


async def installed_in(kube: Kube) -> str | None:
    """Returns the namespace that gresgate is installed in, if the user may find that out."""
    with suppress(Denied):
        for found in await kube.all(
            "/api/v1/configmaps", SwitchesConfigMap, fieldSelector=f"metadata.name={switches.NAME}"
        ):
            return found.metadata.namespace
    return None


async def not_installed(kube: Kube, namespace: str) -> Invalid:
    fix = f"did you mean -n {elsewhere}?" if (elsewhere := await installed_in(kube)) else "name its own with -n"
    return Invalid(f"gresgate is not installed in namespace {namespace}; {fix}")


class SwitchClient:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._collection = paths.namespaced("v1", namespace, "configmaps")
        self._path = paths.named(self._collection, switches.NAME)

    async def is_installed(self) -> bool:
        config_map = await self._kube.find(self._path, SwitchesConfigMap)
        return config_map is not None and _STAND_IN not in config_map.metadata.labels

    @asynccontextmanager
    async def standing_in(self) -> AsyncIterator[None]:
        """Provides the ConfigMap for a while, after the chart's own has been removed."""
        with suppress(Conflict):  # an earlier run was killed
            metadata = {"name": switches.NAME, "labels": {_STAND_IN: "true"}}
            await self._kube.send("POST", self._collection, {"metadata": metadata})
        try:
            yield
        finally:
            await self._kube.send("DELETE", self._path)

    async def read(self) -> Switches:
        try:
            return (await self._kube.get(self._path, SwitchesConfigMap)).data
        except NotFound:
            raise await not_installed(self._kube, self._namespace) from None

    async def set(self, **values: str | None) -> None:
        await self.read()
        await self._kube.patch(self._path, {"data": values}, SwitchesConfigMap)

    async def pause(self, duration: str | None) -> str:
        minutes = durations.minutes(duration) if duration is not None else durations.UNLIMITED
        if duration and minutes == durations.UNLIMITED and any(map(str.isdecimal, duration)):
            raise Invalid(f"--for {duration} is no time at all; leave --for out to pause until `gresgate resume`")
        end = switches.FOREVER
        if minutes < 100 * 365 * 24 * 60:
            end = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat(timespec="seconds")
        await self.set(pausedUntil=end)
        return end

    async def resume(self) -> None:
        await self.set(pausedUntil=None, uninstall=None, answered=None, remaining=None)

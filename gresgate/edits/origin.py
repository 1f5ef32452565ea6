"""Says where the service's settings came from, and follows edits there."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from gresgate.config import Settings
from gresgate.edits.follower import Follower
from gresgate.edits.sources import File, Key
from gresgate.edits.tenants import Tenants
from gresgate.kube.client import Kube
from gresgate.runtime.work import run_all
from gresgate.slurm.api import Slurm

_CONFIGURATION = "gresgate.yaml"
_LAST_GOOD = "gresgate-last-good"


class Origin(NamedTuple):
    file: Path | None = None
    environment: Mapping[str, str] = {}
    config_map: str = ""  # of which the file is a mount
    slurm_secret: str = ""  # of which slurm.tokenFile or slurm.keyFile is a mount


class Edits:
    def __init__(
        self,
        origin: Origin,
        settings: Settings,
        kube: Kube,
        slurm: Slurm | None,
        on_tenant: Callable[[str], None],
        leads: Callable[[], bool],
    ) -> None:
        self._followers: list[Follower] = []
        self._config_map: Key | None = None
        if settings.slurm is None:
            return
        # Imported here, so that a site without Slurm starts sooner.
        from gresgate.edits.token import Token
        from gresgate.slurm.rest import RestSlurm

        def secret(name: str, key: str) -> Key:
            return Key(kube, "Secret", settings.namespace, name, key)

        tenants = Tenants(settings, origin.environment, on_tenant)
        if origin.config_map:
            self._config_map = Key(kube, "ConfigMap", settings.namespace, origin.config_map, _CONFIGURATION)
            self._followers.append(Follower(tenants, self._config_map, secret(_LAST_GOOD, _CONFIGURATION), leads))
        elif origin.file:
            self._followers.append(Follower(tenants, File(origin.file)))

        mount = settings.slurm.key_file or settings.slurm.token_file
        if origin.slurm_secret and mount and isinstance(slurm, RestSlurm):
            source = secret(origin.slurm_secret, mount.name)
            last_good = secret(_LAST_GOOD, "key" if settings.slurm.key_file else "token")
            self._followers.append(Follower(Token(settings.slurm, slurm.transport), source, last_good, leads))

    async def run(self) -> None:
        await run_all(*self._followers)

    async def caught_up(self) -> None:
        for follower in self._followers:
            await follower.caught_up.wait()

    def are_followed(self) -> bool:
        is_silent = self._config_map is not None and self._config_map.is_silent
        return all(follower.caught_up.is_set() for follower in self._followers) and not is_silent

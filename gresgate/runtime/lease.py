"""Elects the replica that runs the loops.

This only saves work. A Lease cannot fence a leader that froze, so safety rests on conditional writes.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime

from gresgate import metrics
from gresgate.kube import paths
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Conflict, KubeError

log = logging.getLogger(__name__)

_NAME = "gresgate"
_DURATION, _RENEW_DEADLINE, _RETRY = 15, 10, 2  # seconds, as in client-go


class Lease:
    """Runs `lead` while this replica holds the Lease.

    `identity` should outlast the process, like a pod's name, so that a restarted leader goes on at once.
    """

    def __init__(
        self, kube: Kube, namespace: str, identity: str, lead: Callable[[], Coroutine[None, None, None]]
    ) -> None:
        self._kube = kube
        self._leases = paths.namespaced("coordination.k8s.io/v1", namespace, "leases")
        self._identity = identity
        self._lead = lead
        self._seen: Json = {}
        self._seen_at = 0.0
        self.held = False

    async def run(self) -> None:
        try:
            while True:
                while not await self._try_acquire():
                    await asyncio.sleep(_RETRY)
                async with asyncio.TaskGroup() as term:
                    self._note(held=True)
                    loops = term.create_task(self._lead())
                    await self._renew_until_lost()
                    loops.cancel()
                self._note(held=False)
        finally:
            if self.held:
                self._note(held=False)
                with suppress(KubeError, TimeoutError):
                    await asyncio.wait_for(self._hand_over(), _RETRY)

    async def _renew_until_lost(self) -> None:
        with suppress(TimeoutError):
            while self._holder == self._identity:
                async with asyncio.timeout(_RENEW_DEADLINE):
                    await asyncio.sleep(_RETRY)
                    while not await self._try_acquire() and self._holder == self._identity:
                        await asyncio.sleep(_RETRY / 4)

    async def _try_acquire(self) -> bool:
        try:
            lease = await self._kube.find(paths.named(self._leases, _NAME), Json)
            if lease is None:
                self._observe(
                    await self._kube.create(self._leases, self._held_by(self._identity, {"name": _NAME}), Json)
                )
                return True
            self._observe(lease)
            # Timed on our own clock from when we saw it change, since the holder's clock may differ.
            expired = asyncio.get_running_loop().time() - self._seen_at > _DURATION
            if self._holder not in ("", self._identity) and not expired:
                return False
            await self._write(self._identity)
        except KubeError as error:
            log.log(logging.DEBUG if isinstance(error, Conflict) else logging.WARNING, "lease: %s", error)
            return False
        return True

    async def _hand_over(self) -> None:
        self._observe(await self._kube.get(paths.named(self._leases, _NAME), Json))
        if self._holder == self._identity:
            await self._write("")

    async def _write(self, holder: str) -> None:
        lease = self._held_by(holder, self._seen["metadata"])
        self._observe(await self._kube.replace(paths.named(self._leases, _NAME), lease, Json))

    @staticmethod
    def _held_by(holder: str, metadata: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _DURATION, "renewTime": now}
        return {"metadata": metadata, "spec": spec}

    @property
    def _holder(self) -> str:
        return str(self._seen.get("spec", {}).get("holderIdentity", ""))

    def _observe(self, lease: Json) -> None:
        if lease != self._seen:
            self._seen, self._seen_at = lease, asyncio.get_running_loop().time()

    def _note(self, held: bool) -> None:
        self.held = held
        metrics.LEADER.set(held)
        log.info("%s %s", self._identity, "leads" if held else "no longer leads")

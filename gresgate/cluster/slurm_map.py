"""Slurm's nodes as last listed, matched with the cluster's."""

import asyncio
import logging
from contextlib import suppress

from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.node import Node
from gresgate.core.slurm.nodes import NodeMap, SlurmNode
from gresgate.runtime.listeners import Listeners
from gresgate.slurm.api import Slurm, SlurmError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class SlurmMap:
    def __init__(self, slurm: Slurm, snapshot: Snapshot, poll_seconds: float) -> None:
        self._slurm = slurm
        self._snapshot = snapshot
        self._poll_seconds = poll_seconds
        self._listed: dict[str, SlurmNode] | None = None
        self._map: NodeMap | None = None
        self._wanted = asyncio.Event()
        self.trouble = "Slurm has not listed its nodes yet"
        self.listeners: Listeners[[]] = Listeners()

    @property
    def current(self) -> NodeMap | None:
        """The map of Slurm's nodes, or None until Slurm has answered once."""
        if self._map is None and self._listed is not None:
            self._map = NodeMap(self._listed, self._snapshot.nodes)
        return self._map

    def refresh_soon(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        async with self._snapshot.nodes.watching(self._on_node):
            while True:
                self._wanted.clear()
                await self._poll()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), _RETRY_SECONDS if self.trouble else self._poll_seconds)

    def _on_node(self, _latest: Node, _old: Node | None, _new: Node | None) -> None:
        self._map = None

    async def _poll(self) -> None:
        listed: dict[str, SlurmNode] | None
        try:
            listed, trouble = await self._slurm.nodes(), ""
            if not listed and self._listed:
                # Taken at its word, this would open Slurm's nodes to pods that have no job.
                listed = {name: node for name, node in self._listed.items() if not node.external}
        except SlurmError as error:
            listed, trouble = self._listed, str(error)
        if (listed, trouble) != (self._listed, self.trouble):
            self._listed, self._map, self.trouble = listed, None, trouble
            self.listeners.notify()

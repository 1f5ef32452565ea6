"""Plays the nodes of the stand-in cloud's pools."""

from collections.abc import Callable
from itertools import count

from gresgate.kube.client import Json
from gresgate.lab.api import Api
from gresgate.lab.cloud.nodes import nodes_of
from gresgate.lab.plan import PlannedNode
from gresgate.lab.played.machine import Machine


class PlayedFleet:
    def __init__(self, api: Api, machine_for: Callable[[PlannedNode], Machine]) -> None:
        self._api = api
        self._machine_for = machine_for
        self._machines: dict[str, list[Machine]] = {}
        self._batches = count()

    async def join(self, pool: Json, with_devices: bool) -> None:
        nodes = nodes_of(pool, next(self._batches), with_devices)
        self._machines[pool["name"]] = machines = [self._machine_for(node) for node in nodes]
        for machine in machines:
            await machine.join(self._api)

    async def leave(self, pool: str) -> None:
        for machine in self._machines.pop(pool, ()):
            await machine.leave()

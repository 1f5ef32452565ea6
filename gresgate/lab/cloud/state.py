"""The node pools and operations of one GKE cluster, in GKE's own JSON, and the ways in which they fail."""

import asyncio
import math
import re
from itertools import count
from typing import Protocol

from gresgate.kube.client import Json

CLUSTER = "projects/lab/locations/lab-central1/clusters/lab"
ZONE = "lab-central1-a"

_NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")
_LABEL_CHARACTERS = 1024
_STOCKOUT = "[GCE_STOCKOUT]: The zone does not have enough resources available to fulfill the request"


class GkeError(Exception):
    def __init__(self, code: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason


class Fleet(Protocol):
    async def join(self, pool: Json, with_devices: bool) -> None: ...

    async def leave(self, pool: str) -> None: ...


class GkeState:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.pools: dict[str, Json] = {}
        self.operations: dict[str, Json] = {}
        self.creations: list[str] = []
        self._numbers = count(1)
        self._running: set[asyncio.Task[None]] = set()
        self._let_go = asyncio.Event()
        self.behave()

    def behave(
        self,
        seconds: float = 0.3,
        held: bool = False,
        sold_out: tuple[str, ...] = (),
        leaves_debris: bool = True,
        without_devices: int = 0,
        quota: float = math.inf,
        operations_at_once: int = 4,
    ) -> None:
        """Sets how operations go.

        `held` keeps operations from ending. `without_devices` is how many of the next pools get such nodes.
        """
        self._seconds, self._sold_out, self._leaves_debris = seconds, sold_out, leaves_debris
        self._without_devices, self._quota, self._at_once = without_devices, quota, operations_at_once
        (self._let_go.clear if held else self._let_go.set)()

    def pool(self, name: str) -> Json:
        if name not in self.pools:
            raise GkeError(404, f'Not found: node pool "{name}" not found.')
        return self.pools[name]

    def create(self, pool: Json) -> Json:
        _validate(pool)
        if pool["name"] in self.pools:
            raise GkeError(409, f"Already exists: {CLUSTER}/nodePools/{pool['name']}.")
        if sum(p["initialNodeCount"] for p in (pool, *self.pools.values())) > self._quota:
            raise GkeError(403, "Insufficient quota to satisfy the request.")
        operation = self._begin("CREATE_NODE_POOL", pool["name"])
        self.pools[pool["name"]] = pool | {"status": "PROVISIONING"}
        self.creations.append(pool["name"])
        return operation

    def delete(self, name: str) -> Json:
        if self.pool(name)["status"] in ("PROVISIONING", "STOPPING"):
            raise GkeError(400, "Cluster is running incompatible operation.", "CLUSTER_ALREADY_HAS_OPERATION")
        operation = self._begin("DELETE_NODE_POOL", name)
        self.pools[name]["status"] = "STOPPING"
        return operation

    def _begin(self, kind: str, pool: str) -> Json:
        if len(self._running) >= self._at_once:
            raise GkeError(429, "Too many operations are running on the cluster.")
        name = f"operation-{next(self._numbers)}"
        self.operations[name] = {"name": name, "operationType": kind, "status": "RUNNING"}
        self._running.add(task := asyncio.create_task(self._carry_out(self.operations[name], pool)))
        task.add_done_callback(self._running.remove)
        return dict(self.operations[name])

    async def _carry_out(self, operation: Json, name: str) -> None:
        await asyncio.sleep(self._seconds)
        await self._let_go.wait()
        pool = self.pools[name]
        if operation["operationType"] == "DELETE_NODE_POOL":
            await self._fleet.leave(name)
            del self.pools[name]
        elif pool["config"]["machineType"] in self._sold_out:
            operation["error"] = {"code": 8, "message": _STOCKOUT}
            pool |= {"status": "ERROR", "conditions": [{"code": "GCE_STOCKOUT", "message": _STOCKOUT}]}
            if not self._leaves_debris:
                del self.pools[name]
        else:
            self._without_devices -= 1
            await self._fleet.join(pool, with_devices=self._without_devices < 0)
            pool["status"] = "RUNNING"
        operation["status"] = "DONE"


def topology_of(pool: Json) -> str:
    """Returns the topology of a multi-host slice. This cloud has a workload policy for each, like `slice-2x2x2`."""
    placement = pool.get("placementPolicy", {})
    by_policy = re.fullmatch(r"slice-([0-9x]+)", placement.get("policyName", ""))
    return by_policy[1] if by_policy else str(placement.get("tpuTopology", ""))


def _validate(pool: Json) -> None:
    config, topology = pool["config"], topology_of(pool)
    if config["machineType"].startswith("tpu7x") and "tpuTopology" in pool.get("placementPolicy", {}):
        raise GkeError(400, "tpu7x takes its topology from a workload policy.")
    if not _NAME.fullmatch(pool["name"]):
        raise GkeError(400, f"Node_pool.name must be a match of regex '{_NAME.pattern}'.")
    if sum(len(key + value) for key, value in config.get("labels", {}).items()) > _LABEL_CHARACTERS:
        raise GkeError(400, "The node labels are too long.")
    if len(pool.get("locations", ())) != 1:
        raise GkeError(400, "This stand-in takes exactly one location.")
    chips = re.fullmatch(r".*-(\d+)t", config["machineType"])
    if topology and (not chips or math.prod(map(int, topology.split("x"))) != pool["initialNodeCount"] * int(chips[1])):
        raise GkeError(400, f"The node count does not match topology {topology}.")
    if topology and pool["initialNodeCount"] == 1:
        raise GkeError(400, "A single-host slice takes no placement policy.")

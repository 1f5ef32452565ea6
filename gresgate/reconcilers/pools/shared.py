"""Claims shared nodes for the slice pods that the gate has no room for.

It looks at the gate's own inventory, so a node counts as on its way exactly until the gate can use it.
"""

import asyncio
from collections.abc import Callable, Collection

from msgspec.structs import replace

from gresgate.cluster.handles import Cluster
from gresgate.cluster.listeners import Listeners
from gresgate.cluster.snapshot import Snapshot
from gresgate.cluster.work import Work
from gresgate.core.gpu_node import Model
from gresgate.core.gpu_pool import GpuPool
from gresgate.core.inventory import Inventory
from gresgate.core.pools.choices import shared_shapes
from gresgate.core.pools.claim import NodePoolClaim
from gresgate.core.pools.sizing import Sizing
from gresgate.core.queue import Line

_PACE_SECONDS = 0.2


class SharedPools:
    def __init__(self, cluster: Cluster, providers: Collection[str], installation: str) -> None:
        self._cluster = cluster
        self._snapshot = cluster.snapshot
        self._providers = providers
        self._installation = installation
        self.awaited: set[str] | None = None  # the claims that pods wait for, once that is known
        self.listeners: Listeners[[str]] = Listeners()
        self._work: Work[None] = Work("shared-pools", self._reconcile, workers=1)

    def attach(self, inventory: Inventory, blocked: Callable[[], list[Line]], changed: Callable[[], None]) -> None:
        """`blocked` gives the lines that a new node could serve. `changed` is told when their outlook changes."""
        self._inventory, self._blocked, self._changed = inventory, blocked, changed

    async def run(self) -> None:
        async with self._snapshot.claims.watching(self.consider), self._snapshot.pools.watching(self.consider):
            await self._work.run()

    def consider(self, *_: object) -> None:
        self._work.add(None)

    async def _reconcile(self, _: None) -> None:
        await asyncio.sleep(_PACE_SECONDS)
        async with self._cluster.claims.counting:
            lines, sizing = self._blocked(), self._sizing()
            sizing.serve(lines)
            if outdated := [line for line in lines if line.outlook != sizing.outlooks.get(line)]:
                for line in outdated:
                    line.outlook = sizing.outlooks.get(line)
                self._changed()
            before, self.awaited = self.awaited, sizing.awaited
            for name in sizing.claims if before is None else before ^ sizing.awaited:
                self.listeners.tell(name)
            for name, spec in sizing.new.items():
                await self._cluster.claims.open(name, spec)
        for claim in self._snapshot.claims:
            await self._follow_its_gpu_pool(claim)

    def _sizing(self) -> Sizing:
        pools, claims = list(self._snapshot.pools), {claim.key: claim for claim in self._snapshot.claims}
        models = {machine: m for pool in pools for machine, m in reported_models(self._snapshot, pool).items()}
        sizing = Sizing(self._installation, self._providers, pools, claims, models)
        for claim in claims.values():
            if claim.shared and (claim.status.replacing or not (claim.retiring or self._has_arrived(claim))):
                sizing.expect(claim)
        return sizing

    def _has_arrived(self, claim: NodePoolClaim) -> bool:
        rooms = (self._inventory.rooms.get(node.name) for node in self._snapshot.nodes_of_pool[claim.key])
        return any(room and (room.record.spec.allocations or room.open_without_job) for room in rooms)

    async def _follow_its_gpu_pool(self, claim: NodePoolClaim) -> None:
        pool = self._snapshot.pools.get(claim.spec.gpu_pool)
        provision = pool.spec.provision if pool and claim.shared else None
        if provision and provision.provider == claim.spec.provider and (offered := shared_shapes(provision)):
            machines = {shape.machine for shape in claim.spec.shapes}
            shapes = tuple(shape for shape in offered if shape.machine in machines) or offered
            if not all(shape in offered for shape in claim.spec.shapes):
                await self._cluster.claims.want(claim, replace(claim.spec, shapes=shapes))


def reported_models(snapshot: Snapshot, pool: GpuPool) -> dict[str, Model]:
    """The geometry of each kind of machine: what its nodes report, or once did."""
    models = dict(pool.status.machines) if pool.status else {}
    for claim in snapshot.claims if pool.spec.provision else ():
        if claim.shared and claim.spec.gpu_pool == pool.key and claim.status.launched:
            records = (snapshot.gpu_nodes.get(node.name) for node in snapshot.nodes_of_pool[claim.key])
            for model in (model for record in records if record for model in record.status.models if model.profiles):
                models.setdefault(claim.status.launched.machine, model)
    return models

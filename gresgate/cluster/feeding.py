"""Keeps an inventory in step with the caches."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from gresgate.cluster.cache import Versioned
from gresgate.cluster.snapshot import Snapshot
from gresgate.core.objects.pod import Pod
from gresgate.core.scheduling.inventory import Inventory

_R = TypeVar("_R", bound=Versioned)


@asynccontextmanager
async def feeding(
    snapshot: Snapshot,
    inventory: Inventory,
    on_pod: Callable[[Pod, bool], None],
    changed: Callable[[list[str]], None] = lambda _displaced: None,
) -> AsyncIterator[None]:
    """Passes each change in the caches on to the inventory.

    Pods go to `on_pod`, with whether they exist. `changed` hears of all else, with the pods that it displaced.
    """

    def on_node(latest: Versioned, *_: object) -> None:
        name = latest.key
        node, record, known = snapshot.nodes.get(name), snapshot.gpu_nodes.get(name), inventory.nodes.get(name)
        if known is None or known.node is not node or known.record is not record:
            changed(inventory.update_node(name, node, record))

    def copying_to(records: dict[str, _R]) -> Callable[[_R, _R | None, _R | None], None]:
        def copy(latest: _R, _old: _R | None, new: _R | None) -> None:
            records[latest.key] = latest
            if new is None:
                del records[latest.key]
            changed([])

        return copy

    def on_switches(*_: object) -> None:
        inventory.switches = snapshot.switches
        changed([])

    def pass_on(pod: Pod, _old: Pod | None, new: Pod | None) -> None:
        on_pod(pod, new is not None)

    async with (
        snapshot.pools.watching(copying_to(inventory.gpu_pools)),
        snapshot.pool_claims.watching(copying_to(inventory.pool_claims)),
        snapshot.storage_classes.watching(copying_to(inventory.storage.classes)),
        snapshot.volumes.watching(copying_to(inventory.storage.volumes)),
        snapshot.volume_claims.watching(copying_to(inventory.storage.claims)),
        snapshot.budgets.watching(copying_to(inventory.budgets)),
        snapshot.switch_config.watching(on_switches),
        snapshot.nodes.watching(on_node),
        snapshot.gpu_nodes.watching(on_node),
        snapshot.other_pods.watching(pass_on),
        snapshot.pods.watching(pass_on),
    ):
        yield

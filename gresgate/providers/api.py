"""What gresgate needs of a cloud. One contract suite holds every provider to it. No call waits for an operation."""

from collections.abc import Mapping
from typing import Protocol

from gresgate.core import names
from gresgate.core.errors import RemoteError
from gresgate.core.mig.rivals import RIVALS
from gresgate.core.pools.cloud import CloudPool, Operation, PoolTags
from gresgate.core.pools.shapes import PoolShape


class CloudError(RemoteError):
    """The cloud gave no answer that can be trusted. A write may or may not have happened."""


class Busy(CloudError):
    """The cloud is at work on something else, and did nothing."""


class Rejected(CloudError):
    """The cloud understood, and said no. The message is in its words."""


class Provider(Protocol):
    async def pools(self) -> list[CloudPool]:
        """Lists all of the cluster's pools, whoever made them."""

    async def pool(self, name: str) -> CloudPool | None:
        """Reads one pool. None is proof that there is no such pool."""

    async def create(self, name: str, shape: PoolShape, tags: PoolTags) -> str:
        """Starts to create the pool, and returns the operation if there is one to follow.

        A name that is taken is no error, and changes nothing.
        """

    async def operation(self, name: str) -> Operation: ...

    async def delete(self, pool: CloudPool) -> None:
        """Starts to delete the pool. A pool that has gone already is no error."""


def node_labels(shape: PoolShape) -> dict[str, str]:
    """Returns the labels to ask for. A carved node also gets those that keep other software off its GPUs."""
    keeping_off = (rival.node_label.partition("=") for rival in RIVALS if shape.devices == "MIG")
    return {key: value for key, _, value in keeping_off} | shape.labels


def as_labels(tags: PoolTags) -> dict[str, str]:
    return dict(zip(names.POOL_TAGS, tags, strict=True))


def tags_in(labels: Mapping[str, str]) -> PoolTags:
    return PoolTags(*(labels.get(label, "") for label in names.POOL_TAGS))

"""The base of every record, and the metadata that Kubernetes objects share."""

from collections.abc import Callable, Hashable
from datetime import datetime
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct

_T = TypeVar("_T", bound=Hashable)

# Returns the one copy of an equal value, for the replicas of a workload, and the nodes of a kind, have the same ones.
interned: Callable[[_T], _T] = lru_cache(maxsize=8192, typed=True)(lambda value: value)


class Record(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """An immutable struct, hidden from the garbage collector, which would otherwise walk every cached object."""


class OwnerReference(Record, frozen=True):
    api_version: str
    kind: str
    name: str
    uid: str = ""
    controller: bool | None = None


class Metadata(Record, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()

    @property
    def version(self) -> int:
        return int(self.resource_version) if self.resource_version.isdecimal() else 0

    @property
    def controller(self) -> OwnerReference | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class Resource(Record, frozen=True):
    """An object that is cached as it is, by its name."""

    metadata: Metadata

    @property
    def key(self) -> str:
        return self.metadata.name

    @property
    def version(self) -> int:
        return self.metadata.version


class Condition(Record, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class UserInfo(Record, frozen=True):
    """Who has sent a request, as the API server has authenticated them."""

    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, list[str]] = {}

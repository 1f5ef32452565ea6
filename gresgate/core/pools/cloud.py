"""What a cloud says of a pool, in terms that all providers share."""

from enum import Enum, auto
from typing import NamedTuple


class CloudState(Enum):
    CREATING = auto()
    RUNNING = auto()
    DEGRADED = auto()  # it runs, with an error
    FAILED = auto()
    STOPPING = auto()
    UNCLEAR = auto()


class PoolTags(NamedTuple):
    """Stored on a pool as labels when it is created."""

    installation: str = ""
    gpu_pool: str = ""
    hash: str = ""


class CloudPool(NamedTuple):
    name: str
    state: CloudState
    tags: PoolTags
    problem: str = ""
    uid: str = ""


class Operation(NamedTuple):
    """One that is done may have failed, and may still have left a pool behind."""

    done: bool
    error: str = ""

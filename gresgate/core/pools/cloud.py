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
    """Whose a pool is, and the hash of its shape. They are stored on it as labels when it is created."""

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
    """A cloud's work on a pool. One that is done may have failed, and may still have left a pool behind."""

    done: bool
    error: str = ""

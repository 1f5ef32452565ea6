"""Anybody's GPU jobs, as slurmctld and Slurm's accounting describe them. They are only ever shown or added up."""

from gresgate.core.objects.records import Record
from gresgate.core.slurm.jobs import Tag


class GpuJob(Record, frozen=True):
    id: int
    label: str  # as squeue spells it, such as 7_2 for a task of an array
    user: str
    name: str
    is_pending: bool
    gpus: dict[str, tuple[int, ...]] = {}  # the indices that it holds on each node
    asks: int = 0  # GPUs
    submit_time: int = 0
    start_time: int = 0  # an estimate while it is pending
    reason: str = ""
    tag: Tag | None = None


class AccountedJob(Record, frozen=True):
    name: str
    user: str
    account: str
    nodes: tuple[str, ...]
    gres: dict[str, int]  # over all its nodes: what it has, or until it starts what it asks for
    eligible: int  # from when it waited. This and the other times are 0 until they have come.
    start: int
    end: int
    suspended: int = 0  # seconds

"""The settings that a scheduling cycle goes by."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gresgate.core.slurm.loan_settings import LoanSettings


class Policy(NamedTuple):
    installation: str
    profiles: frozenset[str]  # those whose resource names our kube-scheduler is told to ignore
    providers: Collection[str]
    reserve_after_seconds: float
    unschedulable_seconds: float
    loans: LoanSettings | None = None
    weights: Mapping[str, int] = {}  # by namespace; 1 for any other
    move_seconds: float = 60  # the pause after pods have been moved
    default_zones: Mapping[str, str] = {}  # by provider, for machines that name none

"""What an adapter in `kinds` says of a pod's workload."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gresgate.core.objects.pod import Followers
from gresgate.core.workloads.lineage import Object


class Batch(NamedTuple):
    """Batch Jobs that are alike. A Job runs fewer pods at once as it nears its completions."""

    name: str
    parallelism: int
    completions: int | None
    replicas: int | None = None  # of a JobSet's, whose names end in their index

    def at_once(self, succeeded: Mapping[str, int]) -> int:
        """Returns how many pods they run now, given how many of each Job's have succeeded."""
        jobs = [self.name] if self.replicas is None else [f"{self.name}-{index}" for index in range(self.replicas)]
        if self.completions is None:
            return self.parallelism * len(jobs)
        return sum(max(0, min(self.parallelism, self.completions - succeeded.get(job, 0))) for job in jobs)


class Role(NamedTuple):
    """The pods of a workload that are made from one template."""

    pods: int
    template: Object | None = None  # None if they are like the pod that is asked about
    annotations: Mapping[str, str] = {}  # of an object between the workload and these pods
    batch: Batch | None = None


class Members(NamedTuple):
    """The pods that go with one pod of a workload.

    Its gang is the pods that can exist at once. Those that are made only when others run are a later gang.
    """

    gang: Sequence[Role]
    pool: Sequence[Role]  # the pods that share its node pool
    gang_name: str = ""  # which of the workload's gangs it is. The first has no name.
    pool_name: tuple[str, ...] = ()  # which of its pools, if that is not just the name of the pod's own owner
    since: float = 0  # older pods of this gang belong to an earlier start of it
    followers: Followers | None = None  # of a leader with exclusive placement
    no_gang: str = ""  # why the workload cannot be a gang by itself
    advice: str = ""  # what makes it create more pods at once


ALONE = (Role(1),)

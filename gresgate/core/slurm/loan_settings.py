"""How gresgate borrows GPUs from Slurm."""

from gresgate.core.formats import Count, Seconds
from gresgate.core.sections import Section
from gresgate.core.slurm.tenants import Minutes, PartitionName, SlurmName, UserName


class LoanSettings(Section):
    """The Slurm user whose jobs hold the GPUs that are carved on demand, and the bounds on those jobs."""

    user: UserName
    account: SlurmName | None = None
    partition: PartitionName | None = None
    qos: SlurmName | None = None
    time_limit: Minutes | None = None
    idle_seconds: Seconds = 60
    max_gpus: Count | None = None

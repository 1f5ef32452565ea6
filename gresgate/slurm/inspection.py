"""Reads of Slurm's set-up, which `doctor` makes and the service does not."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from gresgate.core.objects.records import Record
from gresgate.slurm.hosts import expand
from gresgate.slurm.transport import Transport
from gresgate.slurm.wire import Number


class Cluster(Record, frozen=True):
    name: str = ""
    release: str = ""
    has_accounting: bool = False


class Partition(Record, frozen=True):
    name: str
    nodes: frozenset[str] = frozenset()
    down: bool = False
    max_minutes: int = 0  # or none
    lists_accounts: bool = False  # in AllowAccounts or DenyAccounts
    job_defaults: str = ""  # such as DefMemPerGPU=1000
    qos: str = ""  # whose limits come before those of a job's own QOS


class Association(Record, frozen=True):
    user: str
    account: str = ""
    partition: str = ""
    qos: tuple[str, ...] = ()
    gres_per_job: dict[str, int] = {}  # MaxTRESPerJob, its own or inherited
    max_minutes: int = 0  # MaxWall, or none


async def read_cluster(transport: Transport) -> Cluster:
    meta = (await transport.call("ping", "GET", "ping/", _Ping)).meta
    return Cluster(meta.slurm.cluster, meta.slurm.release, meta.plugin.accounting_storage.endswith("slurmdbd"))


async def read_configuration(transport: Transport) -> dict[str, str]:
    """Reads slurm.conf, spelt as by `scontrol show config`. It is served from Slurm 26.05 on."""
    reply = await transport.call("conf", "GET", "conf", _Configuration)
    return {key: _as_text(value) for key, value in (reply.slurm_conf_meta | reply.slurm_conf).items()}


async def read_partitions(transport: Transport) -> dict[str, Partition]:
    """Lists the partitions. With accounting, slurmrestd needs slurmdbd to answer this."""
    reply = await transport.call("partitions", "GET", "partitions/", _Partitions)
    return {info.name: info.to_partition() for info in reply.partitions}


async def read_associations(transport: Transport, cluster: str) -> list[Association]:
    """Lists the users' associations. slurmrestd serves them only with its slurmdbd plugin."""
    reply = await transport.call("associations", "GET", "associations/", _Associations, api="slurmdb")
    return [info.to_association() for info in reply.associations if info.user and info.cluster == cluster]


async def read_max_walls(transport: Transport) -> dict[str, int]:
    """Returns the MaxWall of each QOS in minutes, or 0. It is served as associations are."""
    reply = await transport.call("qos", "GET", "qos/", _QosList, api="slurmdb")
    return {info.name: _number_at(info.limits, "max", "wall_clock", "per", "job") for info in reply.qos}


def _number_at(tree: Any, *path: str) -> int:
    for key in path:
        tree = tree.get(key, {})
    return int(tree.get("number", 0))


def _as_text(value: object) -> str:
    if isinstance(value, Mapping) and "infinite" in value:  # a number
        return "UNLIMITED" if value["infinite"] else str(value.get("number")) if value.get("set") else ""
    if isinstance(value, Mapping):
        return "=".join(map(_as_text, value.values()))
    return ",".join(map(_as_text, value)) if isinstance(value, list) else str(value)


class _Plugin(Struct):
    accounting_storage: str = ""


class _Slurm(Struct):
    release: str = ""
    cluster: str = ""


class _Meta(Struct):
    plugin: _Plugin = field(default_factory=_Plugin)
    slurm: _Slurm = field(default_factory=_Slurm)


class _Ping(Struct):
    meta: _Meta = field(default_factory=_Meta)


class _Configuration(Struct):
    slurm_conf: dict[str, Any]
    slurm_conf_meta: dict[str, Any] = {}


class _Maximums(Struct):
    time: Number = field(default_factory=Number)


class _PartitionInfo(Struct):
    name: str
    nodes: dict[str, Any] = {}
    partition: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    accounts: dict[str, str] = {}
    qos: dict[str, str] = {}
    maximums: _Maximums = field(default_factory=_Maximums)

    def to_partition(self) -> Partition:
        return Partition(
            name=self.name,
            nodes=frozenset(expand(self.nodes.get("configured", ""))),
            down="DOWN" in self.partition.get("state", ()),
            max_minutes=self.maximums.time.number,
            lists_accounts=any(self.accounts.values()),
            job_defaults=_as_text(self.defaults.get("job", "")),
            qos=self.qos.get("assigned", ""),
        )


class _Partitions(Struct):
    partitions: list[_PartitionInfo]


class _Tres(Struct):
    type: str
    name: str = ""
    count: int = 0


class _TresPer(Struct):
    job: list[_Tres] = []


class _TresLimits(Struct):
    per: _TresPer = field(default_factory=_TresPer)


class _Limits(Struct):
    tres: _TresLimits = field(default_factory=_TresLimits)
    jobs: dict[str, Any] = {}


class _AssociationInfo(Struct):
    user: str
    account: str
    cluster: str
    partition: str = ""
    qos: tuple[str, ...] = ()
    max: _Limits = field(default_factory=_Limits)

    def to_association(self) -> Association:
        limits = {tres.name: tres.count for tres in self.max.tres.per.job if tres.type == "gres"}
        max_wall = _number_at(self.max.jobs, "per", "wall_clock")
        return Association(self.user, self.account, self.partition, self.qos, limits, max_wall)


class _Associations(Struct):
    associations: list[_AssociationInfo]


class _QosInfo(Struct):
    name: str
    limits: dict[str, Any] = {}


class _QosList(Struct):
    qos: list[_QosInfo]

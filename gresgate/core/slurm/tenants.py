"""What an admin allows the pods of one namespace in Slurm."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PlainSerializer, SerializerFunctionWrapHandler, model_serializer

from gresgate.core import durations
from gresgate.core.errors import Invalid
from gresgate.core.formats import ANY_NUMBER, QUOTE_IT, WORD, Flag, Format, ListOf, Numbers, Whole, one_of
from gresgate.core.objects.node_resources import Isolation
from gresgate.core.objects.quantities import amount, mebibytes
from gresgate.core.sections import Rule, Section

_SMALLEST_CLOCK_TIME = 3600  # what YAML 1.1 makes of an unquoted 1:00:00


def _unless_in_seconds(time: object) -> object:
    if isinstance(time, int | float) and time >= _SMALLEST_CLOCK_TIME:
        raise Invalid(f"{time} may be an unquoted H:MM:SS that YAML turned into seconds; put the time in quotes")
    return time


_TIME = Format(
    f"{durations.WANTED}. Put {_SMALLEST_CLOCK_TIME} minutes or more in quotes",
    durations.PATTERN,
    Numbers(0, _SMALLEST_CLOCK_TIME - 1),
    read=lambda time: durations.minutes(str(time)),
)
# A bare number would be bytes to Kubernetes and megabytes to Slurm.
_SIZE = Format(
    "a size with its unit, like 512Mi, 8G or 16Gi",
    r"(?:[1-9]\d{0,11}(?:\.\d{1,9})?|0\.\d{0,2}[1-9]\d{0,6})[MGT]i?",
    read=lambda size: mebibytes(amount(str(size))),
)
_USER = Format("the name of a Slurm user, like alice", r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", Numbers(0))
_PARTITION = Format(f"a name without spaces, {QUOTE_IT}", WORD, ANY_NUMBER)
_NAME = Format(f"a name, {QUOTE_IT}", f"{WORD}(?: +{WORD})*", ANY_NUMBER)
_ALLOWS_ALL = "to allow whatever Slurm allows the user"

Mebibytes = Annotated[int, _SIZE, PlainSerializer(lambda size: f"{size}Mi")]
Minutes = Annotated[int, _TIME, BeforeValidator(_unless_in_seconds)]
UserName = Annotated[str, _USER]
SlurmName = Annotated[str, _NAME]
PartitionName = Annotated[str, _PARTITION]
_Allowed = Annotated[tuple[str, ...] | None, ListOf(_NAME, _ALLOWS_ALL)]


class Tenant(Section):
    """A namespace's Slurm user, and the bounds on its jobs.

    A list that is left out allows whatever Slurm allows the user. Of accounts, partitions and qos, the first is the
    default.
    """

    user: UserName
    accounts: _Allowed = None
    partitions: Annotated[tuple[str, ...] | None, ListOf(_PARTITION, _ALLOWS_ALL)] = None
    qos: _Allowed = None
    reservations: _Allowed = None
    time_limit: Minutes | None = None
    max_time_limit: Minutes | None = None
    default_memory: Mebibytes | None = None
    max_priority: Whole = 0
    all_pods: Flag = False
    mig: Annotated[Literal["Dynamic", "Static"], one_of("Dynamic", "Static")] = "Dynamic"
    isolation: Annotated[Isolation, one_of(*get_args(Isolation))] = "User"
    whole_gpus: Annotated[Literal["DevicePlugin", "Agent"], one_of("DevicePlugin", "Agent")] = "DevicePlugin"

    rules = (
        Rule(
            "timeLimit is longer than maxTimeLimit; shorten the one or lengthen the other",
            lambda tenant: (tenant.time_limit or 0) <= (tenant.max_time_limit or durations.UNLIMITED),
            schema=None,
        ),
    )

    @model_serializer(mode="wrap", when_used="json")
    def _as_a_file_has_it(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the lists that are not set, since a file may not give them as null."""
        lists = ("accounts", "partitions", "qos", "reservations")
        return {key: value for key, value in dump(self).items() if value is not None or key not in lists}

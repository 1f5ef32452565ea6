"""What an admin allows the pods of one namespace in Slurm."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PlainSerializer, SerializerFunctionWrapHandler, model_serializer, model_validator

from gresgate.core import durations
from gresgate.core.errors import Invalid
from gresgate.core.formats import ANY_NUMBER, QUOTE_IT, WORD, Flag, Format, ListOf, Numbers, Text, Whole, one_of
from gresgate.core.objects.node_resources import Isolation
from gresgate.core.objects.quantities import amount, mebibytes
from gresgate.core.sections import Rule, Section

USER_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}"

_ROOT_OR_UID = r"^(?:(?i:root)(?:@.*)?|[0-9]+)$"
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
_USER = Format("the name of a Slurm user, like alice", USER_NAME, Numbers(0))
_PERSON = Format(
    "a Kubernetes user, like alice or *@example.edu, with at most one *", r"[^*]+|[^*]*\*[^*]*", Numbers(0)
)
_PERSONS_USER = Format(
    f'the name of a Slurm user, like alice, or "*" for the part that the key\'s * matched, {QUOTE_IT}',
    rf"{USER_NAME}|(?:{USER_NAME})?\*[A-Za-z0-9_.@-]{{0,63}}",
)
_SERVICE_ACCOUNT = Format(
    "a service account, written system:serviceaccount:NAMESPACE:NAME", "system:serviceaccount:[a-z0-9-]+:[a-z0-9.-]+"
)
_HAS_USERS = {"required": ["users"], "properties": {"users": {"minProperties": 1}}}
_PARTITION = Format(f"a name without spaces, {QUOTE_IT}", WORD, ANY_NUMBER)
_NAME = Format(f"a name, {QUOTE_IT}", f"{WORD}(?: +{WORD})*", ANY_NUMBER)
_CLASS = Format("the name of a PriorityClass, like urgent", "[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?", Numbers(0))
_ALLOWS_ALL = "to allow whatever Slurm allows the user"

Mebibytes = Annotated[int, _SIZE, PlainSerializer(lambda size: f"{size}Mi")]
Minutes = Annotated[int, _TIME, BeforeValidator(_unless_in_seconds)]
UserName = Annotated[str, _USER]
SlurmName = Annotated[str, _NAME]
PartitionName = Annotated[str, _PARTITION]
_Allowed = Annotated[tuple[str, ...] | None, ListOf(_NAME, _ALLOWS_ALL)]


class PriorityMapping(Section):
    """What a PriorityClass stands for in Slurm. A pod's own annotations come first."""

    partition: PartitionName | None = None
    qos: SlurmName | None = None
    exclusive: Flag = False


def _allows_its_priority_classes(tenant: "Tenant") -> bool:
    return all(
        name is None or allowed is None or name in allowed
        for mapping in tenant.priority_classes.values()
        for name, allowed in ((mapping.partition, tenant.partitions), (mapping.qos, tenant.qos))
    )


class Tenant(Section):
    """A namespace's Slurm user, or those of its people, and the bounds on its jobs.

    A list that is left out allows whatever Slurm allows the user. Of accounts, partitions and qos, the first is the
    default.
    """

    user: UserName = ""  # with `users`, only for the workloads that are older than those
    accounts: _Allowed = None
    partitions: Annotated[tuple[str, ...] | None, ListOf(_PARTITION, _ALLOWS_ALL)] = None
    qos: _Allowed = None
    reservations: _Allowed = None
    time_limit: Minutes | None = None
    max_time_limit: Minutes | None = None
    default_memory: Mebibytes | None = None
    max_priority: Whole = 0
    priority_classes: dict[Annotated[str, _CLASS], PriorityMapping] = {}
    all_pods: Flag = False
    mig: Annotated[Literal["Dynamic", "Static"], one_of("Dynamic", "Static")] = "Dynamic"
    isolation: Annotated[Isolation, one_of(*get_args(Isolation))] = "User"
    whole_gpus: Annotated[Literal["DevicePlugin", "Agent"], one_of("DevicePlugin", "Agent")] = "DevicePlugin"
    users: dict[Annotated[str, _PERSON], Annotated[str, _PERSONS_USER]] = {}
    delegates: Annotated[tuple[str, ...], ListOf(_SERVICE_ACCOUNT)] = ()  # may name the user of what they make
    controllers: Annotated[tuple[str, ...], ListOf(_SERVICE_ACCOUNT)] = ()  # hand on the user of a pod template
    contact: Text = ""  # whom a person without a Slurm user is told to ask

    rules = (
        Rule(
            "user is missing; give the namespace's Slurm user, or map each person to their own in users",
            lambda tenant: tenant.user or tenant.users,
            {"anyOf": [{"required": ["user"]}, _HAS_USERS]},
        ),
        Rule(
            "users maps someone to root or to a uid; give the name of an ordinary Slurm user",
            lambda tenant: not any(re.match(_ROOT_OR_UID, user) for user in tenant.users.values()),
            {"properties": {"users": {"additionalProperties": {"not": {"type": "string", "pattern": _ROOT_OR_UID}}}}},
        ),
        Rule(
            "users has a * in a Slurm user and none in its key; give the user's name, or put a * in the key",
            lambda tenant: all("*" in person or "*" not in user for person, user in tenant.users.items()),
            {"properties": {"users": {"patternProperties": {"^[^*]*$": {"pattern": "^[^*]*$"}}}}},
        ),
        Rule(
            "with users, isolation: User would let a person's sbatch job take the GPU of their pod; choose MCS or Node",
            lambda tenant: not tenant.users or tenant.isolation != "User",
            {"if": _HAS_USERS, "then": {"properties": {"isolation": {"not": {"pattern": "^(?i:user)$"}}}}},
        ),
        Rule(
            "timeLimit is longer than maxTimeLimit; shorten the one or lengthen the other",
            lambda tenant: (tenant.time_limit or 0) <= (tenant.max_time_limit or durations.UNLIMITED),
            schema=None,
        ),
        Rule(
            "priorityClasses names a partition or a QOS that the tenant may not use; add it to partitions or qos",
            _allows_its_priority_classes,
            schema=None,
        ),
    )

    @property
    def named_users(self) -> tuple[str, ...]:
        """The Slurm users that it gives by name. A pattern may yield any number of others."""
        return tuple(dict.fromkeys(user for user in (self.user, *self.users.values()) if user and "*" not in user))

    @model_validator(mode="before")
    @classmethod
    def _isolate_people_by_node(cls, given: object) -> object:
        """People run sbatch jobs too, so the default of a tenant with one user would not keep those off their GPUs."""
        return {"isolation": "Node", **given} if isinstance(given, dict) and given.get("users") else given

    @model_serializer(mode="wrap", when_used="json")
    def _as_a_file_has_it(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out what is not set, where a file may not give it as null or blank."""
        optional = ("user", "accounts", "partitions", "qos", "reservations")
        return {key: value for key, value in dump(self).items() if value not in (None, "") or key not in optional}

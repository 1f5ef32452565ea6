"""What an admin allows the pods of one namespace in Slurm."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from gresgate.core import durations
from gresgate.core.errors import Invalid, suggestion
from gresgate.core.quantities import amount, mebibytes
from gresgate.core.seats import Isolation

_SMALLEST_CLOCK_TIME = 3600  # what YAML 1.1 makes of an unquoted 1:00:00


class Section(BaseModel):
    """A part of the configuration."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        known = {to_camel(name) for name in cls.model_fields}
        for key in given if isinstance(given, dict) else ():
            if key not in known and key not in cls.model_fields:
                raise Invalid(f"unknown key {key!r}; {suggestion(str(key), known)}")
        return given


def _minutes(value: object) -> int:
    if isinstance(value, int | float) and value >= _SMALLEST_CLOCK_TIME:
        raise Invalid(f"{value} may be an unquoted H:MM:SS that YAML turned into seconds; put the time in quotes")
    return durations.minutes(str(value))


def _mebibytes(value: object) -> int:
    if amount(str(value)) < 2**20:
        raise Invalid(f"{value!r} counts bytes and is less than 1Mi; give a unit, like 8G or 16Gi")
    return mebibytes(amount(str(value)))


Mebibytes = Annotated[int, BeforeValidator(_mebibytes)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Minutes = Annotated[int, BeforeValidator(_minutes)]
UserName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}$")]


class Tenant(Section):
    """A list that is left out allows whatever Slurm allows the user. Of accounts, partitions and qos, the first is
    the default."""

    user: UserName
    accounts: tuple[str, ...] | None = None
    partitions: tuple[str, ...] | None = None
    qos: tuple[str, ...] | None = None
    reservations: tuple[str, ...] | None = None
    time_limit: Minutes | None = None
    max_time_limit: Minutes | None = None
    default_memory: Mebibytes | None = None
    max_priority: int = Field(0, ge=0)
    all_pods: bool = False
    mig: Literal["Dynamic", "Static"] = "Dynamic"
    isolation: Isolation = "User"

    @model_validator(mode="after")
    def _default_is_within_bound(self) -> Self:
        if self.time_limit and self.max_time_limit and self.time_limit > self.max_time_limit:
            raise Invalid("timeLimit is longer than maxTimeLimit")
        return self

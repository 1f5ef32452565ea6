"""A part of the configuration: its keys, and the rules between them."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from gresgate.core.errors import Invalid, suggestion
from gresgate.core.formats import Schema


class Rule(NamedTuple):
    """A rule between the keys of a section, for the service and for helm."""

    fix: str
    holds: Callable[[Any], object]
    schema: Schema | None  # None for a comparison, which no schema can make: the chart's checks.yaml has those


class Section(BaseModel):
    """A part of the configuration."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True, coerce_numbers_to_str=True)

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        known = {to_camel(name) for name in cls.model_fields}
        for key in given if isinstance(given, dict) else ():
            if key not in known and key not in cls.model_fields:
                raise Invalid(f"unknown key {key!r}; {suggestion(str(key), known)}")
        return given

    @model_validator(mode="after")
    def _keep_the_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise Invalid(rule.fix)
        return self

"""How a setting may be written. A format is an annotation that pydantic checks, and that gives the chart's schema.

helm and the service thus test a value against the same pattern, which must mean the same to Go and to Python.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, GetCoreSchemaHandler, ValidationInfo

from gresgate.core.errors import Invalid

Schema = dict[str, Any]

AS_WRITTEN = object()  # pydantic's context for what comes from a file or a variable, and not from a program


def demanding(condition: Schema, wanted: str, then: Schema | None = None) -> Schema:
    """Makes a schema that fails in our own words: helm reports an unmet `const` as "value must be ..."."""
    return {"if": condition, **({"then": then} if then else {}), "else": {"const": wanted}}


def shown(value: object) -> str:
    """Quotes a value for a message, without the credentials of any URL in it."""
    return re.sub(r"://.*@", "://...@", repr(value))[:80]


def _refusal(value: object, wanted: str) -> Invalid:
    return Invalid(f"it is blank; give {wanted}" if value in (None, "") else f"{shown(value)} is not {wanted}")


class Numbers(NamedTuple):
    least: float
    most: float = 2**53
    whole: bool = True

    def include(self, number: float) -> bool:
        return self.least <= number <= self.most and not (self.whole and number % 1)


@dataclass(frozen=True)
class Format:
    """Takes text that matches `pattern`, and numbers and booleans only where it says so."""

    wanted: str  # completes both "value must be" and "'x' is not", and holds the fix
    pattern: str
    numbers: Numbers | None = None
    booleans: bool = False
    read: Callable[[Any], object] = lambda value: value  # gives the meaning, where pydantic would not find it
    secret: bool = False  # whether even a misspelt value may hold a password

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> object:
        return BeforeValidator(self.meaning).__get_pydantic_core_schema__(source, handler)

    def meaning(self, value: object) -> object:
        if self._takes(value):
            return self.read(value)
        raise Invalid(f"this is not {self.wanted}") if self.secret else _refusal(value, self.wanted)

    def _takes(self, value: object) -> bool:
        if isinstance(value, bool):
            return self.booleans
        if isinstance(value, int | float):
            return self.numbers is not None and self.numbers.include(value)
        is_text = value is not None and not isinstance(value, list | tuple | dict)
        return is_text and re.fullmatch(self.pattern, str(value), re.ASCII) is not None

    def condition(self, pattern: str = "") -> Schema:
        condition: Schema = {"type": ["string"], "pattern": f"^(?:{pattern or self.pattern})$"}
        if self.numbers:
            condition["type"].append("integer" if self.numbers.whole else "number")
            condition |= {"minimum": self.numbers.least, "maximum": self.numbers.most}
        if self.booleans:
            condition["type"].append("boolean")
        return condition

    def schema(self) -> Schema:
        return demanding(self.condition(), self.wanted)


@dataclass(frozen=True)
class ListOf:
    """Takes a list, one item, and items with commas between them, as Slurm writes its lists."""

    item: Format
    if_left_out: str = ""  # what None means. Only a program may say None: in a file, a blank is a mistake

    @property
    def wanted(self) -> str:
        otherwise = f". Leave the key out {self.if_left_out}" if self.if_left_out else ""
        return f"a list, of which each is {self.item.wanted}{otherwise}"

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> object:
        return BeforeValidator(self.meaning).__get_pydantic_core_schema__(source, handler)

    def meaning(self, value: object, info: ValidationInfo) -> tuple[object, ...] | None:
        if value is None and self.if_left_out and info.context is not AS_WRITTEN:
            return None
        if value is None or value == "":
            raise _refusal(value, self.wanted)
        entries = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        return tuple(self.item.meaning(item) for entry in entries for item in _between_commas(entry))

    def schema(self) -> Schema:
        item = f" *(?:{self.item.pattern}) *"
        entry = self.item.condition(f"{item}(?:,{item})*")
        items = {"items": demanding(entry, self.item.wanted)}
        return {"if": {"type": "array"}, "then": items, "else": demanding(entry, self.wanted)}


def _between_commas(entry: object) -> list[object]:
    return [item.strip(" ") for item in entry.split(",")] if isinstance(entry, str) else [entry]


def one_of(*words: str) -> Format:
    """Takes any of the words, in any case."""
    by_lower_case = {word.lower(): word for word in words}
    wanted = f"{', '.join(words[:-1])} or {words[-1]}"
    return Format(wanted, f"(?i:{'|'.join(words)})", read=lambda value: by_lower_case[value.lower()])


ANY_NUMBER = Numbers(-1e99, 1e99, whole=False)
QUOTE_IT = "with quotes around a word like no"  # which helm would read as false
ON, OFF = "(?i:true|yes|on|1|t|y)", "(?i:false|no|off|0|f|n)"
WORD = "[^,\\s\N{NO-BREAK SPACE}]+"
DNS_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"

FLAG = Format("true or false", f"{ON}|{OFF}", Numbers(0, 1), booleans=True)
FILE = Format("the path of a file", ".+")
NAMESPACE = Format("the name of a namespace, in lower-case letters, digits and dashes", DNS_LABEL, Numbers(0))

_ZEROS, _DIGITS = r"\s*\+?0*", r"(?:_?\d){0,14}"
_ABOVE_ZERO = rf"{_ZEROS}(?:[1-9](?:_?\d){{0,99}}(?:\.\d*)?|\.0{{0,14}}[1-9]\d*)(?:[eE][+-]?\d{{1,2}})?\s*"

Flag = Annotated[bool, FLAG]
Text = Annotated[str, Format(f"text, {QUOTE_IT}", ".*", ANY_NUMBER)]
Name = Annotated[str, Format(f"a name, {QUOTE_IT}", ".+", ANY_NUMBER)]
Seconds = Annotated[float, Format("a number of seconds above 0, like 30", _ABOVE_ZERO, Numbers(1e-99, 1e99, False))]
Whole = Annotated[int, Format("a whole number, 0 or more", rf"{_ZEROS}\d{_DIGITS}(?:\.0+)?\s*", Numbers(0))]
Count = Annotated[int, Format("a whole number, 1 or more", rf"{_ZEROS}[1-9]{_DIGITS}(?:\.0+)?\s*", Numbers(1))]

"""Writes the chart's values schema. The values that reach the service take theirs from the configuration's models."""

import json
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from gresgate.config import MigSettings, PoolSettings, Settings, SlurmSettings, WebhookSettings
from gresgate.core.formats import Format, ListOf, Numbers, Schema, demanding
from gresgate.core.sections import Section

# For the values that only templates read.
_TEXT = demanding({"type": "string"}, "text; put it in quotes")
_FLAG = demanding({"type": "boolean"}, "true or false, without quotes")  # a template takes "false" for true
_COUNT = Format("a whole number, 1 or more", r"[1-9]\d{0,5}", Numbers(1)).schema()
_MAPPING, _LIST = {"type": "object"}, {"type": "array"}
_TEXTS, _LABELS = {**_LIST, "items": _TEXT}, {**_MAPPING, "additionalProperties": _TEXT}
_HTTPS = Format("an address like https://gresgate.example:9443/mutate, with no credentials", r"(?:https://[^@?#]+)?")


def rendered() -> str:
    installation = _keys_of(Settings, "installation")["installation"]
    rotation = _keys_of(WebhookSettings, "authoritySeconds", "certificateSeconds", "overlapSeconds")
    values = _section(
        {
            "installation": {"if": {"const": ""}, "else": _TEXT | {"then": installation}},
            **_keys_of(Settings, "observeOnly", "wholeGpuNamespaces", "workloadKinds", "prometheusUrl"),
            "image": _TEXT,
            "imagePullSecrets": _LIST,
            "replicas": _COUNT,
            "resources": _MAPPING,
            "podAnnotations": _LABELS,
            "nodeSelector": _LABELS,
            "tolerations": _LIST,
            "networkPolicy": _section({"enabled": _FLAG, "webhookFrom": _LIST, "metricsFrom": _LIST}),
            "scheduler": _section({"image": _TEXT, "qps": _COUNT, "resources": _MAPPING}),
            "webhook": _section(
                {
                    "url": _HTTPS.schema(),
                    "secret": _TEXT,
                    "rotation": _section(rotation),
                    **_keys_of(WebhookSettings, "replaceableSchedulers"),
                },
                _not_null("replaceableSchedulers"),
            ),
            "mig": _schema_of(MigSettings),
            "slurm": {"if": {"const": {}}, "else": _schema_of(SlurmSettings)},
            "slurmSecret": _TEXT,
            "pools": _schema_of(PoolSettings),
            "poolsSecret": _TEXT,
            "serviceAccountAnnotations": _LABELS,
            "uninstall": _section({"endPods": _FLAG}),
            "rbac": _section({"owners": {**_MAPPING, "additionalProperties": _TEXTS}}),
            "agent": _section(
                {
                    "enabled": _FLAG,
                    "podAnnotations": _LABELS,
                    "nodeSelector": _LABELS,
                    "tolerations": _LIST,
                    "resources": _MAPPING,
                    **dict.fromkeys(("runtimeClassName", "kubeletDir", "containerdConfig"), _TEXT),
                }
            ),
            "global": _MAPPING,  # which helm adds to a subchart's values
        },
        *map(_not_null, ("observeOnly", "webhook", "mig", "slurm", "pools")),
    )
    return json.dumps(values, indent=1) + "\n"


def _schema_of(kind: Any) -> Schema:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _format_in(kind).schema()
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return {"if": {"type": "null"}, "else": _schema_of(arguments[0])}
    if origin is dict:
        key = _format_in(arguments[0])
        assert isinstance(key, Format)
        entries = {key.condition()["pattern"]: _schema_of(arguments[1])}
        keys = {"patternProperties": entries, "additionalProperties": {"const": f"under a key that is {key.wanted}"}}
        return demanding(_MAPPING, "a mapping; write {} for an empty one", keys)
    if origin is None and issubclass(kind, Section):
        required = [str(field.alias) for field in kind.model_fields.values() if field.is_required()]
        rules = [({"required": [key]}, f"completed with the key {key}") for key in required]
        rules += [(rule.schema, f"changed: {rule.fix}") for rule in kind.rules if rule.schema]
        return _section(_keys_of(kind), *rules)
    raise TypeError(f"{kind} does not say how it may be written; use a type from gresgate.core.formats")


def _format_in(kind: Any) -> Format | ListOf:
    [found] = (note for note in get_args(kind) if isinstance(note, Format | ListOf))
    return found


def _keys_of(section: type[Section], *only: str) -> dict[str, Schema]:
    kinds = get_type_hints(section, include_extras=True)
    by_key = {str(field.alias): kinds[name] for name, field in section.model_fields.items()}
    return {key: _schema_of(by_key[key]) for key in only or by_key}


def _section(keys: dict[str, Schema], *rules: tuple[Schema, str]) -> Schema:
    """Makes the schema of a mapping with these keys. Of the rules that it breaks, helm reports the first."""
    checks: Schema = {}
    for condition, wanted in reversed(rules):
        checks = demanding(condition, wanted, checks)
    choices = ", ".join(keys)
    unknown = {"const": f"removed, or put under one of the known keys: {choices}"}
    contents = {"properties": keys, "additionalProperties": unknown, **checks}
    return demanding(_MAPPING, f"a mapping, whose keys are among {choices}", contents)


def _not_null(key: str) -> tuple[Schema, str]:
    """Requires the key, for helm drops a key of values.yaml that a user leaves blank."""
    return {"required": [key]}, f"changed: {key} is blank or null; give it a value, or remove the line"


if __name__ == "__main__":
    print(rendered(), end="")

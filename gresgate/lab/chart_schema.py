"""Writes the chart's values schema. Its sections for Slurm and pools come from the configuration's own models."""

import json
from types import UnionType
from typing import Any, get_args, get_origin

from gresgate.config import PoolSettings, SlurmSettings
from gresgate.core.tenants import Section

Schema = dict[str, Any]

_TEXT, _FLAG, _MAPPING, _LIST = ({"type": kind} for kind in ("string", "boolean", "object", "array"))
_SECONDS, _COUNT = {"type": "number", "exclusiveMinimum": 0}, {"type": "integer", "minimum": 1}
_TEXTS, _LABELS = {**_LIST, "items": _TEXT}, {**_MAPPING, "additionalProperties": _TEXT}


def rendered() -> str:
    values = _only(
        installation={**_TEXT, "pattern": "^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?$"},
        observeOnly=_FLAG,
        image=_TEXT,
        imagePullSecrets=_LIST,
        replicas=_COUNT,
        resources=_MAPPING,
        podAnnotations=_LABELS,
        nodeSelector=_LABELS,
        tolerations=_LIST,
        networkPolicy=_only(enabled=_FLAG, webhookFrom=_LIST, metricsFrom=_LIST),
        scheduler=_only(image=_TEXT, qps=_COUNT, resources=_MAPPING),
        webhook=_only(
            url=_TEXT,
            secret=_TEXT,
            rotation=_only(authoritySeconds=_SECONDS, certificateSeconds=_SECONDS, overlapSeconds=_SECONDS),
            replaceableSchedulers=_TEXTS,
        ),
        mig=_only(profiles=_TEXTS, reserveAfterSeconds=_SECONDS, unschedulableSeconds=_SECONDS),
        slurm=_keys_of(SlurmSettings),
        slurmSecret=_TEXT,
        pools=_keys_of(PoolSettings),
        poolsSecret=_TEXT,
        serviceAccountAnnotations=_LABELS,
        uninstall=_only(endPods=_FLAG),
        rbac=_only(owners={**_MAPPING, "additionalProperties": _TEXTS}),
        agent=_only(
            enabled=_FLAG,
            podAnnotations=_LABELS,
            nodeSelector=_LABELS,
            tolerations=_LIST,
            resources=_MAPPING,
            **dict.fromkeys(("runtimeClassName", "kubeletDir", "containerdConfig"), _TEXT),
        ),
        **{"global": _MAPPING},  # which helm adds to a subchart's values
    )
    return json.dumps(values, indent=1) + "\n"


def _only(**properties: Schema) -> Schema:
    return {**_MAPPING, "additionalProperties": False, "properties": properties}


def _keys_of(kind: Any) -> Schema:
    """Keys alone. The service checks the values, which have many spellings."""
    if get_origin(kind) is UnionType:
        return _keys_of(get_args(kind)[0])
    if get_origin(kind) is dict:
        return {**_MAPPING, "additionalProperties": _keys_of(get_args(kind)[1])}
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
        return _only(**{str(field.alias): _keys_of(field.annotation) for field in kind.model_fields.values()})
    return {}


if __name__ == "__main__":
    print(rendered(), end="")

from typing import get_args

from gresgate.core.sections import Section


def fields_of(section, prefix=""):
    """Yields each key that holds a value, with dots between its steps, and its field. A name stands in capitals."""
    for field in section.model_fields.values():
        kinds = (field.annotation, *get_args(field.annotation))
        if inner := next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None):
            key = {"tenants": "NAMESPACE.", "priorityClasses": "CLASS."}.get(field.alias, "")
            yield from fields_of(inner, f"{prefix}{field.alias}.{key}")
        else:
            yield prefix + field.alias, field

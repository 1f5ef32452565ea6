from typing import get_args, get_origin

from gresgate.core.sections import Section


def fields_of(section, prefix=""):
    """Yields each key that holds a value, with dots between its steps, and its field. A tenant is called NAMESPACE."""
    for field in section.model_fields.values():
        kinds = (field.annotation, *get_args(field.annotation))
        if inner := next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None):
            yield from fields_of(
                inner, f"{prefix}{field.alias}.{'NAMESPACE.' * (get_origin(field.annotation) is dict)}"
            )
        else:
            yield prefix + field.alias, field

"""Kinds of workload that are described by where their fields are, and so need no code."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Annotated, Any

from gresgate.core.formats import Format, Name
from gresgate.core.sections import Section
from gresgate.core.workloads.lineage import Object
from gresgate.core.workloads.members import Role

RESOURCE = Format("a resource and its group, like tfjobs.kubeflow.org", r"[a-z0-9]+(?:\.[a-z0-9-]+)+")
_PATH = Format("the names of fields with dots between them, like spec.replicas", r"[\w-]+(?:\.[\w-]+)*")
_LABEL = Format("the key of a label", r"(?:[a-z0-9.-]+/)?[\w.-]+")


class DeclaredKind(Section):
    """A kind whose controller makes all its pods at once."""

    kind: Name
    roles: Annotated[str, _PATH] | None = None  # to a list or a mapping of roles. Without it, the object is the role.
    replicas: Annotated[str, _PATH] = "replicas"
    template: Annotated[str, _PATH] = "template"
    label: Annotated[str, _LABEL] | None = None  # that its pods bear, by which the webhook knows that they are a group

    def roles_of(self, owner: Object) -> list[Role]:
        roles = _at(owner, self.roles) if self.roles else [owner]
        return [self._role(role) for role in (roles.values() if isinstance(roles, Mapping) else roles)]

    def _role(self, role: Object) -> Role:
        parent, _, field = self.replicas.rpartition(".")
        return Role(_at(role, parent).get(field, 1), _at(role, self.template))


DeclaredKinds = Mapping[str, DeclaredKind]


def declared_for(owner: Object, kinds: DeclaredKinds) -> DeclaredKind | None:
    group_and_kind = owner.get("apiVersion", "").partition("/")[0], owner["kind"]
    return next((each for key, each in kinds.items() if (key.partition(".")[2], each.kind) == group_and_kind), None)


def _at(thing: Any, path: str) -> Any:
    return reduce(getitem, filter(None, path.split(".")), thing)

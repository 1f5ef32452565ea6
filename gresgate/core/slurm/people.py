"""Decides which Slurm user a person is, in a tenant that has `users`.

The only source of a person's name is the API server's `userInfo`. What a manifest says is at most a request.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.tenants import USER_NAME, Tenant

NO_USER = "has no Slurm user"

_SYSTEM = "system:"
_ADMINS = ("root", "slurm")
# Each copies a workload's pod template as it is, and with it the user that the webhook has recorded there.
CONTROLLERS = (
    "system:kube-controller-manager",
    *(
        f"system:serviceaccount:kube-system:{kind}-controller"
        for kind in ("cronjob", "daemon-set", "deployment", "job", "replicaset", "replication", "statefulset")
    ),
)


class Request(NamedTuple):
    """Who sends a pod or a workload, and what its manifest says of its user."""

    sender: str
    named: str = ""  # by the annotation that people write
    recorded: str = ""  # by the one that the webhook writes, which anyone can copy or forge

    @property
    def is_copy(self) -> bool:
        """Whether the name is what an earlier admission left in the manifest, and so no wish of the sender's."""
        return self.named == self.recorded != ""


class People(NamedTuple):
    namespace: str
    tenant: Tenant
    reserved: Collection[str] = ()  # gresgate's own Slurm users

    def is_controller(self, sender: str) -> bool:
        return sender in CONTROLLERS or sender in self.tenant.controllers

    def user_for(self, request: Request) -> str:
        """Returns the Slurm user of what the request makes or changes, or raises Invalid to refuse it."""
        sender, named = request.sender, request.named
        if self.is_controller(sender):
            return self.current(request.recorded)
        if named and sender in self.tenant.delegates:
            if not self.includes(named):
                raise self._refusal(f"{sender} may not name {named!r}, who is not among the Slurm users", "`users`")
            return named
        if not (own := self.user_of(sender)):
            if sender in self.tenant.delegates:
                raise Invalid(f"{sender} acts for others; name the Slurm user in the annotation {names.USER}")
            lists = "`users`, `delegates` or `controllers`" if sender.startswith(_SYSTEM) else "`users`"
            raise self._refusal(f"{sender} {NO_USER}", lists)
        if named not in ("", own) and not request.is_copy:
            raise Invalid(f"annotation {names.USER}: {sender} runs as {own}, and may not name {named!r}; remove it")
        return own

    def current(self, recorded: str) -> str:
        """Returns the Slurm user of a pod that has this one recorded, if the tenant still has that user."""
        again = f"create it again, or set the annotation {names.USER} to your own user in its pod template"
        if not recorded and not self.tenant.user:
            raise Invalid(f"it is not known who made this pod or its workload, which is older than `users`; {again}")
        if recorded not in ("", self.tenant.user) and not self.includes(recorded):
            raise Invalid(f"{recorded!r} is no longer a Slurm user of namespace {self.namespace}; {again}")
        return recorded or self.tenant.user

    def check_edit(self, sender: str, user: str, what: str) -> None:
        """Refuses a change of something that would go on running as another than the sender."""
        if not (self.is_controller(sender) or sender in self.tenant.delegates or self.user_of(sender) == user):
            raise Invalid(f"only {user}, as whom it runs, may change {what}; make a copy of your own instead")

    def user_of(self, sender: str) -> str:
        """Returns the sender's Slurm user, or "". An entry for the very name wins, and then the longest pattern."""
        users = self.tenant.users
        user = users.get(sender) or next(iter(self._by_pattern(sender)), "")
        return user if self._is_ordinary(user) else ""

    def includes(self, user: str) -> bool:
        """Says whether somebody could be mapped to this Slurm user."""
        matches = (entry == user or _starred(entry, user) for entry in self.tenant.users.values())
        return self._is_ordinary(user) and any(matches)

    def _by_pattern(self, sender: str) -> Iterable[str]:
        """Yields what the patterns make of the name. Service accounts and the like match only one that is for them."""
        for pattern in sorted(self.tenant.users, key=lambda pattern: (-len(pattern), pattern)):
            if (part := _starred(pattern, sender)) and pattern.startswith(_SYSTEM) == sender.startswith(_SYSTEM):
                yield self.tenant.users[pattern].replace("*", part)

    def _is_ordinary(self, user: str) -> bool:
        """Rules out the admins however they are spelt: Slurm takes digits for a uid, and SSSD may ignore case."""
        barred = {_plain(name) for name in (*_ADMINS, *self.reserved)}
        return re.fullmatch(USER_NAME, user) is not None and not user.isdecimal() and _plain(user) not in barred

    def _refusal(self, what: str, lists: str) -> Invalid:
        whom = self.tenant.contact or "a cluster admin"
        where = f"{lists} of the chart value slurm.tenants.{self.namespace}"
        return Invalid(f"{what} in namespace {self.namespace}; ask {whom} for an entry in {where}")


class _SlurmSettings(Protocol):
    @property
    def user(self) -> str: ...
    @property
    def loans(self) -> LoanSettings | None: ...
    @property
    def tenants(self) -> dict[str, Tenant]: ...


def people_in(slurm: _SlurmSettings, namespace: str) -> People | None:
    """Returns who is who in the namespace, if it is a tenant with `users`."""
    tenant, own = slurm.tenants.get(namespace), (slurm.user, slurm.loans.user) if slurm.loans else (slurm.user,)
    return People(namespace, tenant, own) if tenant and tenant.users else None


def _starred(pattern: str, name: str) -> str:
    """Returns the part of the name that the pattern's * stands for, or "" if there is none."""
    head, star, tail = pattern.partition("*")
    match = re.fullmatch(f"{re.escape(head)}(.+){re.escape(tail)}", name) if star else None
    return match[1] if match else ""


def _plain(user: str) -> str:
    return user.partition("@")[0].lower()

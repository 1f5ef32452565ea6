"""The service's configuration: a YAML or JSON file, overridden by variables such as GRESGATE__SLURM__URL.

The chart's schema is generated from these models, so a key that the chart can set needs a type from `core.formats`.
"""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, FilePath, ValidationError, field_validator
from pydantic.alias_generators import to_camel

from gresgate.core import formats, names
from gresgate.core.errors import Invalid
from gresgate.core.formats import Count, Flag, Format, ListOf, Name, Numbers, Schema, Seconds, Text, Whole, one_of
from gresgate.core.objects import profiles
from gresgate.core.pools.timing import PoolTiming
from gresgate.core.scheduling.policy import Policy
from gresgate.core.sections import Rule, Section
from gresgate.core.slurm.loan_settings import LoanSettings
from gresgate.core.slurm.tenants import Tenant, UserName
from gresgate.core.workloads.declared import RESOURCE, DeclaredKind
from gresgate.documents import documents_in

_ENVIRONMENT_PREFIX = "GRESGATE__"
_CENTURY = 100 * 365 * 86400
MIN_RECHECK_SECONDS = 0.5

Port = Annotated[int, Field(ge=1, le=65535)]

_PORT = r"[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]"
_SLURMRESTD = Format(
    "the address of slurmrestd; write it like https://slurm.example:6820. "
    "It must not hold credentials; use tokenFile or keyFile",
    rf"(?:\s*(?i:https?)://(?:[^\s/?#@:\[\]]+|\[[\w:.%]+\])(?::(?:{_PORT})?)?(?:/[^\s?#]*)?\s*)?",
    read=lambda url: re.sub(r"/slurm/v0\.0\.\d+$", "", str(url).strip().rstrip("/")),
    secret=True,
)
_INSTALLATION = Format("a name of lower-case letters, digits and dashes, like prod", formats.DNS_LABEL, Numbers(0))
_HOST = Format("the name or address of a host", formats.WORD)
_SCHEDULER = Format("the name of a scheduler, in which * stands for anything", formats.WORD, Numbers(0))
_PROFILE = Format(profiles.WANTED, profiles.PATTERN)
_GRES = Format("a GRES name in lower case, like mig", "[a-z][a-z0-9_]*")
_GKE_CLUSTER = Format(
    "the full name of a cluster, projects/PROJECT/locations/LOCATION/clusters/NAME",
    r"projects/[\w.:-]+/locations/[\w-]+/clusters/[\w-]+",
)


def _has(key: str, pattern: str = ".") -> Schema:
    """Returns a schema for a section whose key is set: to text with the pattern in it, or to anything else true."""
    return {"required": [key], "properties": {key: {"not": {"enum": [None, False, 0]}, "pattern": pattern}}}


_USES_PYSLURM = _has("backend", "^(?i:pyslurm)$")


class WebhookSettings(Section):
    host: str = "127.0.0.1"
    port: Port = 9443
    server_names: Annotated[tuple[str, ...], ListOf(_HOST)] = Field(("127.0.0.1",), min_length=1)
    secret: str = "gresgate-tls"
    configuration: str = "gresgate"
    authority_seconds: Seconds = 3650 * 86400
    certificate_seconds: Seconds = 90 * 86400
    overlap_seconds: Seconds = 600
    # Schedulers that only tune the stock one, and lose nothing essential when ours takes their pods.
    replaceable_schedulers: Annotated[tuple[str, ...], ListOf(_SCHEDULER)] = ("default-scheduler", "*-user-scheduler")

    rules = (
        Rule(
            "certificateSeconds must lie between four overlaps and authoritySeconds, at most a century",
            lambda lives: 4 * lives.overlap_seconds <= lives.certificate_seconds <= lives.authority_seconds <= _CENTURY,
            schema=None,
        ),
    )


class ExtenderSettings(Section):
    host: str = "127.0.0.1"
    port: Port = 8888

    @field_validator("host")
    @classmethod
    def _is_loopback(cls, host: str) -> str:
        if not ipaddress.ip_address(host).is_loopback:
            raise Invalid("the extender's protocol has no authentication, so it must listen on loopback")
        return host


class StatusSettings(Section):
    host: str = "127.0.0.1"
    port: Port = 8080


class MigSettings(Section):
    profiles: Annotated[tuple[str, ...], ListOf(_PROFILE)] = ()
    reserve_after_seconds: Seconds = 120
    unschedulable_seconds: Seconds = 30
    weights: dict[Annotated[str, formats.NAMESPACE], Count] = {}
    move_seconds: Seconds = 60


class SlurmSettings(Section):
    backend: Annotated[str, one_of("rest", "pyslurm")] = "rest"
    url: Annotated[str, _SLURMRESTD] = ""
    token_file: Annotated[Path, formats.FILE] | None = None
    key_file: Annotated[Path, formats.FILE] | None = None
    ca_file: Annotated[FilePath, formats.FILE] | None = None
    user: UserName = "slurm"
    timeout_seconds: Seconds = 5
    poll_seconds: Seconds = 0.2
    node_poll_seconds: Seconds = 10
    kill_wait_seconds: Whole = 30
    bind_seconds: Seconds = 60
    dead_node_seconds: Seconds = 300
    warn_seconds: Seconds = 300
    mig_gres: Annotated[str, _GRES] = "mig"
    drain_cordoned: Flag = True
    taint_nodes: Flag = False
    exempt_namespaces: Annotated[tuple[str, ...], ListOf(formats.NAMESPACE)] = ("kube-system",)
    register_nodes: Flag = False
    # The only key that changes while the service runs, and it does so in place. Look a tenant up each time.
    tenants: dict[Annotated[str, formats.NAMESPACE], Tenant] = {}
    loans: LoanSettings | None = None

    rules = (
        Rule(
            "url is missing; give the address of slurmrestd, like https://slurm.example:6820",
            lambda slurm: slurm.backend == "pyslurm" or slurm.url,
            {"anyOf": [_USES_PYSLURM, _has("url")]},
        ),
        Rule(
            "give exactly one of tokenFile and keyFile",
            lambda slurm: slurm.backend == "pyslurm" or (slurm.token_file is None) != (slurm.key_file is None),
            {"anyOf": [_USES_PYSLURM, {"oneOf": [_has("tokenFile"), _has("keyFile")]}]},
        ),
    )

    @property
    def recheck_seconds(self) -> float:
        """Between a reconciler's looks at what is unsettled. Each costs reads, so a fast poll does not hurry them."""
        return max(self.poll_seconds, MIN_RECHECK_SECONDS)


_SCOPE = Format("the last part of a scope's address, like cloud-platform", r"[a-z][a-z0-9._-]*")
# What gcloud gives a pool. The API gives it none, and its nodes could then pull no private image.
_GKE_DEFAULT_SCOPES = (
    "devstorage.read_only",
    "logging.write",
    "monitoring",
    "service.management.readonly",
    "servicecontrol",
    "trace.append",
)


_PROMETHEUS = Format("an address like http://prometheus.monitoring:9090", r"(https?://\S+)?")


class GkeSettings(Section):
    cluster: Annotated[str, _GKE_CLUSTER]
    zone: Name
    node_service_account: Text = ""
    endpoint: Text = ""
    anonymous: Flag = False
    oauth_scopes: Annotated[tuple[str, ...], ListOf(_SCOPE)] = _GKE_DEFAULT_SCOPES

    rules = (
        Rule(
            "credentials must not travel over http://; use https:// in endpoint, or set anonymous",
            lambda gke: gke.anonymous or not gke.endpoint.lower().startswith("http://"),
            {"anyOf": [_has("anonymous", f"^{formats.ON}$"), {"not": _has("endpoint", "^(?i:http)://")}]},
        ),
    )


class Template(Section):
    api_group: Text
    kind: Name


class NamedTemplate(Template):
    name: Name


class ClusterApiSettings(Section):
    cluster: Name
    namespace: Annotated[str, formats.NAMESPACE]
    version: Text = ""
    bootstrap: NamedTemplate
    infrastructure: Template
    kubeconfig: Annotated[FilePath, formats.FILE] | None = None


class PoolSettings(PoolTiming):
    poll_seconds: Seconds = 10
    sweep_seconds: Seconds = 60
    deletions_at_once: Count = 5
    gke: GkeSettings | None = None
    cluster_api: ClusterApiSettings | None = None

    @property
    def providers(self) -> list[str]:
        return [name for name, section in (("GKE", self.gke), ("ClusterAPI", self.cluster_api)) if section]


class Settings(Section):
    installation: Annotated[str, _INSTALLATION]
    namespace: str = names.NAMESPACE
    observe_only: Flag = False
    kubeconfig: FilePath | None = None
    webhook: WebhookSettings = WebhookSettings()
    extender: ExtenderSettings = ExtenderSettings()
    status: StatusSettings = StatusSettings()
    mig: MigSettings = MigSettings()
    slurm: SlurmSettings | None = None
    pools: PoolSettings = PoolSettings()
    # Those that are no Slurm tenants, and whose whole GPUs come from the agent.
    whole_gpu_namespaces: Annotated[tuple[str, ...], ListOf(formats.NAMESPACE)] = ()
    workload_kinds: dict[Annotated[str, RESOURCE], DeclaredKind] = {}
    prometheus_url: Annotated[str, _PROMETHEUS] = ""

    rules = (
        Rule(
            "wholeGpuNamespaces names a Slurm tenant; remove it there, and give the tenant wholeGpus: Agent",
            lambda settings: not any(map(settings.tenant, settings.whole_gpu_namespaces)),
            schema=None,
        ),
    )

    @field_validator("slurm", mode="before")
    @classmethod
    def _is_none_if_empty(cls, slurm: object) -> object:
        return None if slurm == {} else slurm

    @property
    def policy(self) -> Policy:
        return Policy(
            self.installation,
            frozenset(self.mig.profiles),
            self.pools.providers,
            self.mig.reserve_after_seconds,
            self.mig.unschedulable_seconds,
            self.slurm.loans if self.slurm else None,
            self.mig.weights,
            self.mig.move_seconds,
            {"GKE": self.pools.gke.zone} if self.pools.gke else {},
        )

    def tenant(self, namespace: str) -> Tenant | None:
        return self.slurm.tenants.get(namespace) if self.slurm else None


class MissingFile(Invalid):
    """The configuration names a file that is not there. It is the one mistake that helm cannot see."""


class _Loader(yaml.SafeLoader):
    """Keeps numbers and flags as they were written: YAML 1.1 would read 4:00:00 as 14400, and a partition `no` as
    false. Pydantic converts them where a number or a flag is wanted."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise Invalid(f"key {twice!r} is given twice in the section at line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[1-9][0-9]{0,17}", node.value) else str(node.value)


for _kind in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def load_settings(path: Path | None, environment: Mapping[str, str]) -> Settings:
    source = str(path or "configuration")
    with _naming(source):
        given = _mapping_in(path.read_bytes()) if path else {}
    return settings_from(given, environment, source)


def load_settings_or(path: Path | None, last_good: Path | None, environment: Mapping[str, str]) -> Settings:
    """Loads the file, or after a bad edit the last good one. A missing file must stall the roll-out that names it."""
    try:
        return load_settings(path, environment)
    except Invalid as error:
        if last_good and not isinstance(error, MissingFile):
            with suppress(Invalid):
                return load_settings(last_good, environment)
        raise


def settings_in(content: bytes, environment: Mapping[str, str]) -> Settings:
    """Reads what a file would hold. An error names no source."""
    with _naming(""):
        given = _mapping_in(content)
    return settings_from(given, environment, "")


def settings_from(given: dict[str, Any], environment: Mapping[str, str], source: str = "configuration") -> Settings:
    with _naming(source):
        for variable, value in sorted(environment.items()):
            if variable.startswith(_ENVIRONMENT_PREFIX):
                _override(given, variable.removeprefix(_ENVIRONMENT_PREFIX).lower().split("__"), value)
        return Settings.model_validate(given, context=formats.AS_WRITTEN)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        problems = error.errors() if isinstance(error, ValidationError) else ()
        kind = MissingFile if any(problem["type"] == "path_not_file" for problem in problems) else Invalid
        raise kind(f"{source}: {_describe(error)}".removeprefix(": ")) from None


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(_explain(problem) for problem in error.errors())
    if isinstance(error, yaml.MarkedYAMLError):  # its own text quotes the line, which may hold a password
        parts = (error.context, error.context_mark), (error.problem, error.problem_mark)
        return ", ".join(f"{words} at {_place(at)}" if at else words for words, at in parts if words)
    return str(error)


def _place(mark: yaml.Mark) -> str:
    """Says where a file stops being YAML. A no-break space, as web pages have, is a cause that cannot be seen."""
    before, space, _ = (mark.buffer or "").partition("\N{NO-BREAK SPACE}")
    hint = f" (line {len((before + space).splitlines())} has a no-break space; type a plain one)" if space else ""
    return f"line {mark.line + 1}, column {mark.column + 1}{hint}"


def _mapping_in(content: bytes) -> dict[str, Any]:
    documents = documents_in(content, _Loader)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise Invalid("expected one mapping of keys to values")
    return documents[0]


def _override(section: dict[str, Any], keys: list[str], value: str) -> None:
    key = keys[0] if keys[0] in section else to_camel(keys[0])
    if len(keys) == 1:
        section[key] = yaml.load(value, _Loader) if value.startswith(("[", "{")) else value
        return
    if not isinstance(section.get(key), dict):
        section[key] = {}
    _override(section[key], keys[1:], value)


def _explain(problem: Mapping[str, Any]) -> str:
    where = ".".join(str(step) for step in problem["loc"] if step != "[key]")
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}".removeprefix(": ")
    given = "" if problem["type"] == "missing" else f", not {formats.shown(problem['input'])}"
    return f"{where}: {problem['msg']}{given}"

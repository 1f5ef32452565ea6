"""The service's configuration: a YAML or JSON file, overridden by variables such as GRESGATE__SLURM__URL."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, Field, FilePath, ValidationError, field_validator, model_validator
from pydantic.alias_generators import to_camel

from gresgate.core import names
from gresgate.core.errors import Invalid
from gresgate.core.pools.timing import PoolTiming
from gresgate.core.profiles import parse_profile
from gresgate.core.tenants import Seconds, Section, Tenant, UserName
from gresgate.documents import documents_in

_ENVIRONMENT_PREFIX = "GRESGATE__"

Port = Annotated[int, Field(ge=1, le=65535)]


def _profile(name: str) -> str:
    parse_profile(name)
    return name


class WebhookSettings(Section):
    host: str = "127.0.0.1"
    port: Port = 9443
    server_names: tuple[str, ...] = Field(("127.0.0.1",), min_length=1)
    secret: str = "gresgate-tls"
    configuration: str = "gresgate"
    authority_seconds: Seconds = 3650 * 86400
    certificate_seconds: Seconds = 90 * 86400
    overlap_seconds: Seconds = 600
    # Schedulers that only tune the stock one, and lose nothing essential when ours takes their pods.
    replaceable_schedulers: tuple[str, ...] = ("default-scheduler", "*-user-scheduler")

    @model_validator(mode="after")
    def _can_overlap(self) -> Self:
        if not 4 * self.overlap_seconds <= self.certificate_seconds <= self.authority_seconds <= 100 * 365 * 86400:
            raise Invalid("certificateSeconds must lie between four overlaps and authoritySeconds, at most a century")
        return self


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
    profiles: tuple[Annotated[str, AfterValidator(_profile)], ...] = ()
    reserve_after_seconds: Seconds = 120
    unschedulable_seconds: Seconds = 30


class SlurmSettings(Section):
    backend: Annotated[str, Field(pattern="^(rest|pyslurm)$")] = "rest"
    url: str = ""
    token_file: Path | None = None
    key_file: Path | None = None
    ca_file: FilePath | None = None
    user: UserName = "slurm"
    timeout_seconds: Seconds = 5
    poll_seconds: Seconds = 0.5
    node_poll_seconds: Seconds = 10
    kill_wait_seconds: int = Field(30, ge=0)
    bind_seconds: Seconds = 60
    dead_node_seconds: Seconds = 300
    warn_seconds: Seconds = 300
    mig_gres: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")] = "mig"
    drain_cordoned: bool = True
    taint_nodes: bool = False
    exempt_namespaces: tuple[str, ...] = ("kube-system",)
    register_nodes: bool = False
    tenants: dict[str, Tenant] = {}

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.username:
            raise Invalid("the URL must not hold credentials; use tokenFile or keyFile")
        if url and (parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0):
            raise Invalid(f"{url!r} is not slurmrestd's address; write it like https://slurm.example:6820")
        return re.sub(r"/slurm/v0\.0\.\d+$", "", url.strip().rstrip("/"))

    @model_validator(mode="after")
    def _can_connect(self) -> Self:
        if self.backend == "rest" and not self.url:
            raise Invalid("url is missing")
        if self.backend == "rest" and (self.token_file is None) == (self.key_file is None):
            raise Invalid("give exactly one of tokenFile and keyFile")
        return self


class GkeSettings(Section):
    cluster: Annotated[str, Field(pattern=r"^projects/[\w.:-]+/locations/[\w-]+/clusters/[\w-]+$")]
    zone: Annotated[str, Field(min_length=1)]
    node_service_account: str = ""
    endpoint: str = ""
    anonymous: bool = False

    @model_validator(mode="after")
    def _keeps_credentials_safe(self) -> Self:
        if self.endpoint.startswith("http://") and not self.anonymous:
            raise Invalid("credentials must not travel over http://; use https://, or set anonymous")
        return self


class Template(Section):
    api_group: str
    kind: str


class NamedTemplate(Template):
    name: str


class ClusterApiSettings(Section):
    cluster: str
    namespace: str
    version: str
    bootstrap: NamedTemplate
    infrastructure: Template
    kubeconfig: FilePath | None = None


class PoolSettings(PoolTiming):
    poll_seconds: Seconds = 10
    sweep_seconds: Seconds = 60
    deletions_at_once: int = Field(5, ge=1)
    gke: GkeSettings | None = None
    cluster_api: ClusterApiSettings | None = None

    @property
    def providers(self) -> list[str]:
        return [name for name, section in (("GKE", self.gke), ("ClusterAPI", self.cluster_api)) if section]


class Settings(Section):
    installation: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")]
    namespace: str = names.NAMESPACE
    observe_only: bool = False
    kubeconfig: FilePath | None = None
    webhook: WebhookSettings = WebhookSettings()
    extender: ExtenderSettings = ExtenderSettings()
    status: StatusSettings = StatusSettings()
    mig: MigSettings = MigSettings()
    slurm: SlurmSettings | None = None
    pools: PoolSettings = PoolSettings()

    def tenant(self, namespace: str) -> Tenant | None:
        return self.slurm.tenants.get(namespace) if self.slurm else None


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
        given = _read(path) if path else {}
    return settings_from(given, environment, source)


def settings_from(given: dict[str, Any], environment: Mapping[str, str], source: str = "configuration") -> Settings:
    with _naming(source):
        for variable, value in sorted(environment.items()):
            if variable.startswith(_ENVIRONMENT_PREFIX):
                _override(given, variable.removeprefix(_ENVIRONMENT_PREFIX).lower().split("__"), value)
        return Settings.model_validate(given)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Invalid(f"{source}: {'; '.join(_explain(problem) for problem in error.errors())}") from None
    except (OSError, UnicodeError, yaml.YAMLError, RecursionError, Invalid) as error:
        raise Invalid(f"{source}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    documents = documents_in(path.read_bytes(), _Loader)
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
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}".removeprefix(": ")
    given = "" if problem["type"] == "missing" else f", not {problem['input']!r:.80}"
    return f"{where}: {problem['msg']}{given}"

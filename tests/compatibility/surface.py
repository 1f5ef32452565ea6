"""Lists what users of gresgate can rely on. In a release's tree, this writes the list that later ones are held to:

python -m tests.compatibility.surface > tests/compatibility/release-N.json
"""

import ast
import asyncio
import gc
import inspect
import json
import socket
import tempfile
import tomllib
from contextlib import suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints
from unittest import mock

import typer
import uvicorn
import yaml
from fastapi.routing import iter_route_contexts
from prometheus_client.metrics import MetricWrapperBase
from pydantic import BaseModel

import gresgate
from gresgate import cli, metrics, service
from gresgate.agent.metrics import SliceOwners
from gresgate.config import Settings
from gresgate.lab.ports import allot_ports

ROOT = Path(gresgate.__file__).parents[1]
API_MODULES = ("cli", "config", "core.names", "slurm.api", "nvml.api", "providers.api")
LISTENERS = ("webhook", "extender", "status")


def commands(command=None, path="gresgate"):
    """Maps each command to all that it takes, and to what it cannot do without."""
    command = command or typer.main.get_command(cli.app)
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    takes, needs = [], []
    for p in command.params:
        words = [f"argument {arguments.index(p) + 1}"] if p in arguments else [*p.opts, *p.secondary_opts]
        values = [] if getattr(p, "is_flag", False) else getattr(p.type, "choices", ["VALUE"])
        takes += [f"{word}={getattr(value, 'value', value)}" for word in words for value in values] or words
        takes += [f"{words[0]} repeated"] * (p.multiple or p.nargs == -1)
        takes += [f"{words[0]} from ${p.envvar}"] * bool(p.envvar)
        needs += words[:1] * p.required
    found = {path: {"takes": takes, "needs": needs}}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{path} {name}")
    return found


def programs():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


async def routes():
    """Starts the service, against an API server that is down, as far as to see what each of its listeners serves."""
    ports, found, all_seen = allot_ports(LISTENERS), {}, asyncio.Event()

    async def note_routes(server, sockets):
        [listening] = sockets
        with listening:
            [name] = (name for name, port in ports.items() if port == listening.getsockname()[1])
        served = iter_route_contexts(server.config.app.routes)
        found[name] = [f"{method} {route.path_format}" for route in served for method in sorted(route.methods)]
        if len(found) == len(ports):
            all_seen.set()
        await all_seen.wait()

    with socket.socket() as down, tempfile.NamedTemporaryFile("w") as kubeconfig:
        down.bind(("127.0.0.1", 0))
        json.dump(_kubeconfig(down.getsockname()[1]), kubeconfig)
        kubeconfig.flush()
        listeners = {name: {"port": port} for name, port in ports.items()}
        settings = Settings(installation="test", kubeconfig=kubeconfig.name, **listeners)
        with (
            mock.patch.object(uvicorn.Server, "serve", note_routes),
            mock.patch.multiple(gc, freeze=mock.DEFAULT, set_threshold=mock.DEFAULT),
        ):
            tasks = [asyncio.create_task(work) for work in (service.serve(settings, "test"), all_seen.wait())]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
    return found


def _kubeconfig(port):
    return {
        "current-context": "down",
        "contexts": [{"name": "down", "context": {"cluster": "down", "user": "nobody"}}],
        "clusters": [{"name": "down", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "nobody", "user": {"token": "none"}}],
    }


def metric_labels():
    """Maps each metric, with its type, to its labels. The client shows a label in public only once it has a value."""
    ours = [metric for metric in vars(metrics).values() if isinstance(metric, MetricWrapperBase)]
    labelled = [(family, metric._labelnames) for metric in ours for family in metric.describe()]
    labelled += [(family, family._labelnames) for family in SliceOwners(lambda: None).collect()]
    return {f"{family.type} {family.name}": list(labels) for family, labels in labelled}


def chart_defaults():
    return yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())


def chart_values(schema=None, prefix=""):
    """Lists the keys that the chart's schema lets through. A star stands for a key of the user's choice."""
    if schema is None:
        schema = json.loads((ROOT / "deploy/chart/values.schema.json").read_text())
    keys = [key for branch in ("then", "else") if branch in schema for key in chart_values(schema[branch], prefix)]
    for key, inner in schema.get("properties", {}).items():
        keys += [prefix + key, *chart_values(inner, f"{prefix}{key}.")]
    for inner in (*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")):
        keys += chart_values(inner, f"{prefix}*.") if inner else []
    return keys


def modules():
    """Maps every module to its public classes."""
    sources = sorted(path for path in (ROOT / "gresgate").rglob("*.py") if path.stem != "__main__")
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in sources)
    return {name: _defined_in(path, ast.ClassDef) for name, path in zip(names, sources, strict=True)}


def _defined_in(source, kinds=ast.stmt):
    """Lists the public names that the file itself defines, and does not just import."""
    statements = [statement for statement in ast.parse(source.read_text()).body if isinstance(statement, kinds)]
    names = [s.name for s in statements if hasattr(s, "name")]
    targets = (node for s in statements if isinstance(s, ast.Assign | ast.AnnAssign) for node in ast.walk(s))
    names += [node.id for node in targets if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return [name for name in names if not name.startswith("_")]


def python_api():
    """Describes the API's modules, and the types in their signatures, and in those types' signatures in turn."""
    waiting = ["gresgate.service:serve"]
    for module in (import_module(f"gresgate.{name}") for name in API_MODULES):
        waiting += [f"{module.__name__}:{name}" for name in _defined_in(Path(module.__file__))]
    found = {}
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = described(imported(name), name)
            waiting += [_name_of(kind) for kind in _types_in(imported(name)) if _is_ours(kind)]
    return found


def imported(name):
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def described(thing, name=""):
    if inspect.isfunction(thing):
        return _call(thing)
    if not inspect.isclass(thing):
        return {"value": json.loads(json.dumps(thing))} if name.startswith("gresgate.core.names:") else {}
    members = _members(thing)
    description = {
        "bases": [_name_of(base) for base in thing.__mro__[1:] if _is_ours(base) or issubclass(base, Exception)],
        "members": {name: _call(member) if inspect.isroutine(member) else {} for name, member in members.items()},
    }
    if issubclass(thing, Enum):
        return description | {"members": {member.name: {"value": member.value} for member in thing}}
    if issubclass(thing, BaseModel):
        fields = thing.model_fields.items()
        return description | {"keywords": list(thing.model_fields), "needs": [n for n, f in fields if f.is_required()]}
    if getattr(thing, "_is_protocol", False):
        return description | {"protocol": True}
    return description if issubclass(thing, Exception) and "__init__" not in vars(thing) else description | _call(thing)


def _call(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind is not p.KEYWORD_ONLY],
        "keywords": [p.name for p in named if p.kind is p.KEYWORD_ONLY],
        "needs": [p.name for p in named if p.default is p.empty],
        **({"async": True} if inspect.iscoroutinefunction(function) else {}),
    }


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("gresgate.", kind.__module__))]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith(("_", "model_"))}


def _types_in(thing):
    if isinstance(thing, property):
        thing = thing.fget
    if not (inspect.isclass(thing) or inspect.isroutine(thing)):
        return
    for hint in get_type_hints(thing).values():
        yield from _parts_of(hint)
    if inspect.isclass(thing):
        yield from thing.__mro__[1:]
        for member in (thing.__init__, *_members(thing).values()):
            if isinstance(member, property) or inspect.isfunction(member) or inspect.ismethod(member):
                yield from _types_in(member)


def _parts_of(hint):
    yield hint
    for part in hint if isinstance(hint, list) else get_args(hint):
        yield from _parts_of(part)


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("gresgate.") and not kind.__name__.startswith("_")


def _name_of(kind):
    return f"{kind.__module__}:{kind.__name__}"


if __name__ == "__main__":
    listed = {
        "programs": programs(),
        "commands": commands(),
        "routes": asyncio.run(routes()),
        "metrics": metric_labels(),
        "chart values": chart_values(),
        "chart defaults": chart_defaults(),
        "python api": python_api(),
        "modules": modules(),
    }
    print(json.dumps(listed, indent=1, sort_keys=True))

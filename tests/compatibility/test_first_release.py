"""All that the first release offered is still there. Its list, release-1.json, never changes."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path
from typing import Protocol

import pytest
import yaml

from gresgate import moves
from gresgate.lab.processes import output_of
from gresgate.lab.source import CHART
from gresgate.lab.tools import KUBERNETES, tool
from tests.compatibility import surface

RELEASE = json.loads(Path(__file__).with_name("release-1.json").read_text())


def missing(then, now):
    """Takes two mappings to lists, and gives each key and each entry that only the first has."""
    gone = [(key, entry) for key in then if key in now for entry in then[key] if entry not in now[key]]
    return [key for key in then if key not in now] + gone


def test_every_program_is_still_installed():
    assert missing(dict.fromkeys(RELEASE["programs"], ()), surface.programs()) == []


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_command_takes_all_that_it_took_and_needs_no_more(command):
    then, now = RELEASE["commands"][command], surface.commands()[command]
    assert set(then["takes"]) <= set(now["takes"])
    assert set(now["needs"]) <= set(then["needs"])


async def test_every_route_is_still_served_by_its_listener():
    assert missing(RELEASE["routes"], await surface.routes()) == []


def test_every_metric_keeps_its_type_and_its_labels():
    assert missing(RELEASE["metrics"], surface.metric_labels()) == []


def test_every_chart_value_is_still_taken_and_every_profile_still_listed():
    assert set(RELEASE["chart values"]) <= set(surface.chart_values())
    assert set(RELEASE["chart defaults"]["mig"]["profiles"]) <= set(surface.chart_defaults()["mig"]["profiles"])


def test_the_chart_renders_with_the_old_defaults_in_place_of_its_own(tmp_path):
    """`helm upgrade --reuse-values` gives it those, so a template may count on no value that has been added since."""
    slurm = {"url": "https://slurm.example", "tokenFile": "/token", "tenants": {"hpc": {"user": "alice"}}}
    site = {"installation": "prod", "image": "gresgate:2", "scheduler": {"image": "kube-scheduler:1"}, "slurm": slurm}
    (tmp_path / "site.json").write_text(json.dumps(site))
    reused = shutil.copytree(CHART, tmp_path / "chart")
    (reused / "values.yaml").write_text(json.dumps(RELEASE["chart defaults"]))

    def objects(chart):
        text = output_of(tool("helm"), "template", chart, f"--kube-version={KUBERNETES}", "-f", tmp_path / "site.json")
        return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text)}

    then, now = objects(reused), objects(CHART)
    assert then.keys() == now.keys()
    tuned = ("ConfigMap", "Deployment", "DaemonSet", "Job")  # by defaults that a release may change
    assert [key for key in now if key[0] not in tuned and then[key] != now[key]] == []


def breaks(then, now, where):
    """Yields each way in which code that was written against `then` may fail on `now`."""
    for trait in ("value", "async", "protocol"):
        if then.get(trait) != now.get(trait):
            yield f"{where}: {trait} was {then.get(trait)!r}, and is {now.get(trait)!r}"
    positional = then.get("positional", [])
    if now.get("positional", [])[: len(positional)] != positional:
        yield f"{where} no longer starts with the parameters {positional}"
    for name in set(then.get("keywords", ())).difference(now.get("positional", ()), now.get("keywords", ())):
        yield f"{where} no longer takes {name}"
    for name in set(now.get("needs", ())).difference(then.get("needs", ())):
        yield f"{where} has no default for {name}"
    for name, member in then.get("members", {}).items():
        if name in now.get("members", {}):
            yield from breaks(member, now["members"][name], f"{where}.{name}")
        else:
            yield f"{where}.{name} is gone"
    if then.get("protocol"):
        for name in (name for name, member in now["members"].items() if member != then["members"].get(name)):
            yield f"{where}.{name} asks more of the classes that were written to it; add a new protocol instead"


@pytest.mark.parametrize("name", RELEASE["python api"])
def test_a_name_of_the_python_api_works_as_it_did(name):
    then, thing = RELEASE["python api"][name], surface.imported(name)
    assert list(breaks(then, surface.described(thing, name), name)) == []
    assert [base for base in then.get("bases", ()) if surface.imported(base) not in thing.__mro__] == []


class Backend(Protocol):
    def job(self, job_id, user=None): ...


class Larger(Backend, Protocol):
    def ping(self): ...


@pytest.mark.parametrize(
    ("old", "new", "is_a_break"),
    [
        (lambda a, b=1: 0, lambda a=0, b=1, c=2, *, d=3: 0, False),
        (lambda a, b: 0, lambda b, a: 0, True),
        (lambda a: 0, lambda a, b: 0, True),
        (lambda *, a=1: 0, lambda: 0, True),
        (Backend, Larger, True),
        (Larger, Backend, True),
    ],
)
def test_a_break_is_told_from_an_addition(old, new, is_a_break):
    assert any(breaks(surface.described(old), surface.described(new), "it")) == is_a_break


# Classes that were not moved, but replaced by a different design. None was in the Python API.
REPLACED = {
    "gresgate.core.pools.sizing": ["Sizing"],
    "gresgate.core.releases": ["Releases"],
    "gresgate.reconcilers.mig.reservations": ["Reservations"],
    "gresgate.reconcilers.pools.shared": ["SharedPools"],
    "gresgate.slurm.wire": ["Partitions"],
}


@pytest.mark.parametrize("module", RELEASE["modules"])
def test_a_module_and_its_classes_can_be_imported_by_their_old_names(module):
    kept = [name for name in RELEASE["modules"][module] if name not in REPLACED.get(module, ())]
    imported = import_module(module) if kept or module not in REPLACED else None
    assert [name for name in kept if not hasattr(imported, name)] == []


def test_an_old_name_gives_the_same_object_and_the_source_uses_none():
    assert import_module("gresgate.core.pod").Ticket is import_module("gresgate.core.objects.pod").JobMembership
    with pytest.raises(ModuleNotFoundError):
        import_module("gresgate.console.nothing")
    sources = Path(moves.__file__).parent.rglob("*.py")
    imports = {name for path in sources for name in re.findall(r"^ *from (\S+) import", path.read_text(), re.M)}
    assert list(filter(moves.move_of, imports)) == []

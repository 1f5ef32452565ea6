"""The package declares what it imports, so that no other package's choice of dependencies can break it."""

import ast
import sys
import tomllib
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The parts of the package that may import an extra, besides the plain dependencies.
EXTRAS = {"gresgate/providers/gke": ("gke",), "gresgate/lab/": ("gke", "lab")}


def third_party_imports(source):
    for node in ast.walk(ast.parse(source.read_text())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if name.partition(".")[0] not in {"gresgate", *sys.stdlib_module_names}:
                yield name


def file_of(name):
    """The file of the outermost real package. `google` and `google.cloud` are only namespaces, which several share."""
    parts = name.split(".")
    specs = (find_spec(".".join(parts[:length])) for length in range(1, len(parts) + 1))
    return next(spec.origin for spec in specs if spec.origin)


@pytest.fixture(scope="module")
def files():
    """The files that the plain dependencies, under None, and each extra install."""
    groups = {
        None: PROJECT["dependencies"],
        **{name: PROJECT["optional-dependencies"][name] for name in ("gke", "lab")},
    }
    return {
        group: {str(file.locate()) for line in lines for file in distribution(Requirement(line).name).files}
        for group, lines in groups.items()
    }


def test_every_import_of_the_package_comes_from_a_declared_dependency(files):
    undeclared = []
    for source in (ROOT / "gresgate").rglob("*.py"):
        path = source.relative_to(ROOT).as_posix()
        groups = (None, *next((extras for prefix, extras in EXTRAS.items() if path.startswith(prefix)), ()))
        imports = set(third_party_imports(source))
        undeclared += [(path, name) for name in imports if not any(file_of(name) in files[group] for group in groups)]
    assert undeclared == []

"""What a site rests on, as far as it can be checked with no cluster."""

import tomllib
from pathlib import Path

import pytest
import yaml

from gresgate.core.errors import Invalid
from gresgate.lab.plan import Shape
from gresgate.lab.processes import output_of
from gresgate.lab.source import CHART, copy_source
from gresgate.lab.startup import lay_out
from gresgate.lab.tools import KUBERNETES, tool

ROOT = Path(__file__).parents[2]


def rendered(*options):
    values = "--set=installation=prod,image=gresgate:1,scheduler.image=scheduler:1"
    text = output_of(tool("helm"), "template", CHART, f"--kube-version={KUBERNETES}", values, *options)
    return list(filter(None, yaml.safe_load_all(text)))


def constraints_by_account(objects):
    roles = {item["metadata"]["name"]: item["rules"][0] for item in objects if item["kind"] == "Role"}
    return {
        item["subjects"][0]["name"]: rule["resourceNames"]
        for item in objects
        if item["kind"] == "RoleBinding" and (rule := roles.get(item["roleRef"]["name"], {})).get("verbs") == ["use"]
    }


def test_on_openshift_each_of_the_charts_pods_may_use_a_constraint_and_only_the_agent_a_privileged_one():
    objects = rendered("--api-versions=security.openshift.io/v1")
    pods = [item["spec"]["template"]["spec"] for item in objects if "template" in item.get("spec", {})]
    assert constraints_by_account(objects) == {
        pod["serviceAccountName"]: ["privileged" if pod.get("hostPID") else "nonroot-v2"] for pod in pods
    }
    assert constraints_by_account(rendered()) == {}


def test_the_wheel_carries_all_that_the_image_is_built_from(tmp_path):
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    carried = wheel["force-include"]
    assert carried == {name: f"gresgate/lab/repository/{name}" for name in carried}
    copy_source(tmp_path)
    needed = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in needed if not any(map(path.is_relative_to, ("gresgate", *carried)))] == []
    assert {f"!{name}" for name in ("gresgate", *carried)} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.mark.parametrize(
    ("shape", "saying"),
    [
        (Shape(site=True, slurm="sim"), "--site needs real Slurm"),
        (Shape(site=True, slurm="real"), "--slurm-mig-nodes of at least 1"),
        (Shape(site=True, slurm="real", slurm_mig_nodes=1, cloud=True), "does not go with --cloud"),
        (Shape(site=True, slurm="real", slurm_mig_nodes=1, gpus=9), "at most --gpus 8"),
    ],
)
def test_a_site_that_cannot_work_is_refused_before_anything_is_made(tmp_path, shape, saying):
    with pytest.raises(Invalid, match=saying):
        lay_out(tmp_path / "lab", shape)
    assert list(tmp_path.iterdir()) == []

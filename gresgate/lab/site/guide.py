"""Installs gresgate by the install guide: its values and its commands, as the page prints them."""

import re
from functools import reduce
from pathlib import Path

import yaml

from gresgate.kube.client import Json
from gresgate.lab.errors import LabError
from gresgate.lab.install import people_values, sharing_values
from gresgate.lab.plan import KILL_WAIT_SECONDS, SLURM_USER, TENANT_USER, Plan
from gresgate.lab.processes import output_of
from gresgate.lab.site import images
from gresgate.lab.site.network import NODE_ADDRESS
from gresgate.lab.source import CHART, INSTALL_GUIDE


def example(page: Path, language: str, holding: str) -> str:
    """Returns the first of a page's code blocks that holds this text."""
    for block in re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S):
        if holding in block:
            return str(block)
    raise LabError(f"{page} has no example with {holding!r}")


def install(plan: Plan) -> None:
    printed = yaml.safe_load(example(INSTALL_GUIDE, "yaml", "# values.yaml"))
    shape = plan.shape
    values = reduce(_merged, (printed, _local(plan), sharing_values(shape), people_values(shape), shape.values))
    (plan.workplace / "deploy").mkdir(parents=True)
    (plan.workplace / "deploy/chart").symlink_to(CHART)
    (plan.workplace / "values.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    as_administrator(plan, example(INSTALL_GUIDE, "sh", "helm install"))


def as_administrator(plan: Plan, commands: str) -> str:
    """Runs a page's commands beside the values and the chart, with the lab's tools and nobody's settings."""
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(plan.workplace))
    commands = commands.replace("username=slurm ", f"username={SLURM_USER} ")
    script = f'. "$1/env"; cd "$HOME"\n{commands}'
    return output_of("sh", "-ec", script, "sh", plan.home, environment=homes)


def _local(plan: Plan) -> Json:
    """Returns what any site has to fill in for itself."""
    tenant = {"user": TENANT_USER, "partitions": ["k8s"]}
    return {
        "installation": "lab",
        "image": images.GRESGATE,
        "scheduler": {"image": images.SCHEDULER},
        "replicas": plan.shape.replicas,
        "nodeSelector": {"kubernetes.io/hostname": plan.shape.real_node},  # the other nodes only play their pods
        "slurm": {
            "url": f"http://{NODE_ADDRESS}:{plan.ports['slurmrestd']}",
            "user": SLURM_USER,
            "killWaitSeconds": KILL_WAIT_SECONDS,
            "tenants": {"research": tenant, "hpc": {"user": TENANT_USER}},
        },
    }


def _merged(values: Json, overrides: Json) -> Json:
    """Merges values as helm merges two files."""
    both = {key for key in overrides if isinstance(values.get(key), dict) and isinstance(overrides[key], dict)}
    return values | overrides | {key: _merged(values[key], overrides[key]) for key in both}

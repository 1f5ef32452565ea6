"""What the manual tells users to paste for NVIDIA's software, against what the agent does."""

import re
from pathlib import Path

import yaml
from prometheus_client import generate_latest

from gresgate.agent.carver import Carver
from gresgate.agent.metrics import SliceOwners
from gresgate.core.mig.gpu_node import GpuNode, GpuNodeSpec, Place
from gresgate.core.mig.rivals import RIVALS
from gresgate.core.objects.profiles import parse_profile, usual_spelling
from gresgate.core.objects.records import Metadata
from gresgate.lab.install import render
from gresgate.lab.played import host as played
from gresgate.lab.played.models import MODELS
from gresgate.lab.source import CHART
from gresgate.nvml.driver import Nvml
from tests.support.fake_nvml import fake_nvml
from tests.support.records import allocations_for, ready_node, slice_pod
from tests.unit.test_monitoring import promtool

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/nvidia.md").read_text()


def test_the_manuals_query_gives_each_pod_dcgms_figure_for_its_own_slice(tmp_path):
    host = played.boot(tmp_path)
    fake_nvml(host.proc)
    places = {"a": ("GPU-1", 5), "b": ("GPU-1", 2), "c": ("GPU-2", 5)}
    allocations = {
        name: allocations_for(slice_pod({"1g.10gb": 1}, name), [Place(gpu, "1g.10gb", start, 1)])[0]
        for name, (gpu, start) in places.items()
    }
    spec = GpuNodeSpec("pool", True, False, tuple(allocations.values()))
    status, _ = Carver(Nvml(host.proc), host).reconcile(spec, ready_node())
    exported = generate_latest(SliceOwners(lambda: GpuNode(Metadata("node"), spec, status))).decode()
    series = [{"series": line, "values": "1"} for line in re.findall(r"^gresgate_slice_owner\{.*\}", exported, re.M)]

    expected = []
    for name, instance, use in (("a", 1, 0.25), ("b", 2, 0.5), ("c", 1, 0.75)):  # ids as the stand-in gives them out
        a = allocations[name]
        labels = f'gpu="{a.gpu[-1]}", UUID="{a.gpu}", GPU_I_PROFILE="1g.10gb", GPU_I_ID="{instance}"'
        series.append({"series": f"DCGM_FI_PROF_GR_ENGINE_ACTIVE{{{labels}}}", "values": str(use)})
        owner = f'pod_namespace="{a.pod.namespace}", pod_name="{a.pod.name}"'
        expected.append({"labels": f"{{{labels}, {owner}}}", "value": use})
    (query,) = re.findall(r"```promql\n(.*)\n```", MANUAL)
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [{"expr": query, "exp_samples": expected}]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")
    assert query in (ROOT / "deploy/monitoring/dashboard.json").read_text()


def test_the_manual_has_the_label_for_each_rival():
    assert [rival.name for rival in RIVALS if f"| {rival.name} | `{rival.node_label}`" not in MANUAL] == []


def test_the_manuals_values_for_nri_mode_give_the_agent_its_annotation_and_no_runtime_class(tmp_path):
    values = yaml.safe_load(re.search(r"```yaml\n(agent:.*?)```", MANUAL, re.S)[1])
    required = {"installation": "site", "image": "gresgate:1", "scheduler": {"image": "kube-scheduler:1"}}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values | required))
    agent = next(item for item in render(tmp_path / "values.yaml") if item["kind"] == "DaemonSet")["spec"]["template"]
    [container] = agent["spec"]["containers"]
    assert list(agent["metadata"]["annotations"]) == [f"nvidia.cdi.k8s.io/container.{container['name']}"]
    assert "runtimeClassName" not in agent["spec"]


def test_the_chart_lists_the_profiles_that_the_gpu_operator_knows_and_those_of_the_labs_gpus():
    listed = yaml.safe_load((CHART / "values.yaml").read_text())["mig"]["profiles"]
    assert len({usual_spelling(name) for name in listed if parse_profile(name)}) >= 78
    assert {profile.name for kind in MODELS.values() for profile in kind.model.profiles} <= set(listed)

"""The alert rules, by promtool, and that rules, dashboard and manual name only what exists."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from prometheus_client import REGISTRY

from gresgate import metrics
from gresgate.agent.metrics import SliceOwners
from gresgate.core import names
from gresgate.core.reasons import Reason
from gresgate.core.report.advice import ADVICE
from gresgate.core.slurm.job_settings import READERS
from gresgate.lab import debian
from gresgate.lab.cache import cached
from gresgate.lab.processes import output_of
from tests.support.tiers import require

ROOT = Path(__file__).parents[2]
ALERTS, DASHBOARD = ROOT / "deploy/monitoring/alerts.yaml", ROOT / "deploy/monitoring/dashboard.json"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
# A series, its values while all is well, and its values in trouble.
CASES = {
    "GresgateHasNoLeader": ("gresgate_leader", "1+0x90", "0+0x90"),
    "GresgateLoopsFail": ("gresgate_reconcile_errors_total", "7+0x90", "0+6x90"),
    "GresgateSlurmStateIsOld": ("gresgate_slurm_state_age_seconds", "1+0x90", "0+60x90"),
    "GresgateBrakeIsOn": ("gresgate_braked_pods", "0+0x90", "11+0x90"),
    "GresgatePodHasNoJob": ('gresgate_pod_without_job{pod_name="a"}', "1+0x60 stale", "1+0x90"),
    "GresgatePodsAreStuck": ('gresgate_oldest_wait_seconds{reason="PoolFailed"}', "60+0x90", "0+60x90"),
    "GresgateNodesCannotCarve": ("gresgate_closed_nodes", "0+0x70 1+0x20", "1+0x90"),
    "GresgateLoanIsNotReturned": ('gresgate_loan_due_back{node="a", slurm_job="7"}', "_x75 1+0x15", "1+0x90"),
    "GresgatePoolIsNotDeleted": ('gresgate_cloud_pools{phase="Deleting"}', "0+0x60 1+0x30", "1+0x90"),
    "GresgateCertificateExpires": ("gresgate_certificate_expiry_timestamp_seconds", "9e6+0x90", "9e4+0x90"),
    "GresgateTokenExpires": ("gresgate_token_expiry_timestamp_seconds", "0+0x90", "9e4+0x90"),
    "GresgateIsPaused": ("gresgate_paused", "0+0x30 1+0x60", "1+0x90"),
    "GresgateGpuIsFaulty": ('gresgate_cordoned_gpu{node="a", gpu="3", cause="fault"}', "1+0x60 stale", "1+0x90"),
}


def promtool(*words):
    if installed := shutil.which("promtool"):
        return output_of(installed, *words)
    require("the alert rules", debian.why_no_packages())
    return output_of(cached("promtool", fetch_promtool) / "promtool", *words)


def fetch_promtool(root):
    """Debian 12 has it only together with the Prometheus service."""
    debian.unpack("trixie", ["promtool"], root)
    debian.relocate(root / "usr/bin/promtool", root, root / "promtool")


def exported():
    families = [*REGISTRY.collect(), *SliceOwners(lambda: None).collect()]
    assert metrics.LEADER.describe()[0].name in {family.name for family in families}
    suffix = {"counter": "_total"}
    return {f.name + suffix.get(f.type, "") for f in families if f.name.startswith("gresgate_")}


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_in_trouble_and_only_then(alert, tmp_path):
    series, *values = CASES[alert]
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": series, "values": given}],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "80m", "exp_samples": [{"labels": "{}", "value": count}]}
            ],
        }
        for count, given in enumerate(values)
    ]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")


def test_every_query_of_the_dashboard_parses(tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in promtool("check", "rules", tmp_path / "rules.yaml")


def test_rules_and_dashboard_name_only_metrics_and_reasons_that_exist():
    text = ALERTS.read_text() + DASHBOARD.read_text()
    assert {name.removesuffix("_bucket") for name in re.findall(r"gresgate_\w+", text)} <= exported()
    assert set(re.search(r'reason=~"(.*?)"', text)[1].split("|")) <= set(Reason)


def test_each_alert_has_a_runbook_entry():
    assert re.findall(r"^### (Gresgate\w+)", (ROOT / "docs/operations.md").read_text(), re.M) == list(RULES)


def test_the_reference_lists_every_reason_metric_and_name():
    reference = (ROOT / "docs/reference.md").read_text()
    rows = dict(re.findall(r"^\| `([^`]+)` \| (.*) \|$", reference, re.M))
    assert {reason: rows.get(reason) for reason in Reason} == ADVICE
    assert {name for name in rows if name.startswith("gresgate_")} == exported()
    ours = {name for name in vars(names).values() if isinstance(name, str) and re.fullmatch(r".*gresgate\.io/.+", name)}
    assert {name for name in (*ours, *names.POOL_TAGS) if f"`{name}`" not in reference} == set()
    assert {name for name in READERS if f"`{name}`" not in (ROOT / "docs/workloads.md").read_text()} == set()


def test_every_link_in_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in re.sub(
                '[?"]', "", linked.read_text().lower()
            ).replace("-", " "), anchor

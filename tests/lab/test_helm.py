"""helm itself, against a real API server that has no nodes."""

import json

import pytest

from gresgate.kube import paths
from gresgate.lab import control_plane
from gresgate.lab.errors import LabError
from gresgate.lab.install import CHART, render
from gresgate.lab.lab import Lab
from gresgate.lab.plan import NAMESPACE, Shape
from gresgate.lab.processes import output_of, wait_for
from gresgate.lab.startup import lay_out
from gresgate.lab.tools import tool
from tests.support.labs import gresgate, namespace

VALUES = {"installation": "prod", "image": "gresgate:1", "scheduler": {"image": "scheduler:1"}}


@pytest.fixture
def bare(tmp_path):
    lab = Lab(lay_out(tmp_path / "lab", Shape()))
    try:
        control_plane.start_api_server(lab.plan, lab.processes)
        control_plane.start_controllers(lab.plan, lab.processes, lab.api)
        yield lab
    finally:
        lab.down()


def saved(tmp_path, **more):
    (tmp_path / "values.json").write_text(json.dumps(VALUES | more))
    return tmp_path / "values.json"


def test_install_upgrade_and_uninstall(bare, tmp_path):
    def helm(*words):
        homes = {f"HELM_{kind}_HOME": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
        place = (f"--kubeconfig={bare.plan.kubeconfig}", f"--namespace={NAMESPACE}")
        return output_of(tool("helm"), *words, *place, environment=homes | {"KUBECACHEDIR": str(tmp_path)})

    api, webhook = bare.api, paths.named(paths.WEBHOOKS, "gresgate")
    secret = paths.named(paths.namespaced("v1", NAMESPACE, "secrets"), "gresgate-tls")
    before = gresgate(bare, "doctor")
    assert (before.returncode, "gresgate is not installed" in before.stdout) == (0, True)
    helm("install", "gresgate", CHART, "--create-namespace", "-f", saved(tmp_path))

    # The webhook fails closed and nothing serves it, as in a cold cluster.
    api.patch(f"/api/v1/namespaces/{NAMESPACE}", {"metadata": {"labels": {"gresgate.io/managed": "true"}}})
    wait_for(lambda: len(api.items(paths.namespaced("v1", NAMESPACE, "pods"))) == 2, "gresgate's own pods")
    assert namespace(bare, "kube-system", managed=False).create("dns", {"cpu": 1})
    assert namespace(bare, "team").create("notebook", {"cpu": 1, "gpu": 1})

    api.patch(secret, {"data": {"ca.crt": "Y2E="}})
    api.patch(
        webhook,
        [{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": "Y2E="}],
        "application/json-patch+json",
    )
    helm("upgrade", "gresgate", CHART, "-f", saved(tmp_path, replicas=3))
    assert api.get(secret)["data"]["ca.crt"] == api.get(webhook)["webhooks"][0]["clientConfig"]["caBundle"] == "Y2E="

    helm("uninstall", "gresgate", "--no-hooks")  # no node could run the hook's pod
    assert not api.find(webhook)
    assert not api.items("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies")
    with pytest.raises(LabError, match='installation is "prod" and must stay so'):
        helm("install", "gresgate", CHART, "-f", saved(tmp_path, installation="other"))
    helm("install", "gresgate", CHART, "-f", saved(tmp_path, webhook={"secret": "from-cert-manager"}))
    assert not api.find(secret)


def test_the_same_values_render_the_same_objects(tmp_path):
    assert render(saved(tmp_path)) == render(saved(tmp_path))


@pytest.mark.parametrize(
    ("values", "saying"),
    [
        ({"replica": 2}, "replica"),
        ({"replicas": "two"}, "replicas"),
        ({"slurm": {"tenants": {"a": {"usr": "b"}}}}, "usr"),
    ],
)
def test_a_value_that_is_misspelt_or_of_the_wrong_type_is_refused_by_name(tmp_path, values, saying):
    with pytest.raises(LabError, match=f"(?s)schema.*{saying}"):
        render(saved(tmp_path, **values))

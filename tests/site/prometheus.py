"""A real Prometheus, as a pod of the real node, with the configuration and the rules that the project ships."""

from pathlib import Path

import yaml

from gresgate.kube import paths
from gresgate.lab.api import pod_path
from gresgate.lab.plan import NAMESPACE, REAL_NODE
from gresgate.lab.site.images import BUSYBOX
from gresgate.lab.tools import conda_packages
from tests.support.labs import namespace, on

_SHIPPED = Path(__file__).parents[2] / "deploy/monitoring"
_RBAC = "rbac.authorization.k8s.io/v1"


class Prometheus:
    def __init__(self, lab):
        self._api = lab.api
        user = namespace(lab, "monitoring", {"pod-security.kubernetes.io/enforce": "privileged"}, managed=False)
        self._let_it_discover_pods()
        files = {name: (_SHIPPED / name).read_text() for name in ("prometheus.yaml", "alerts.yaml")}
        files["prometheus.yaml"] += yaml.safe_dump({"global": {"scrape_interval": "2s", "evaluation_interval": "1s"}})
        lab.api.create(user.path("v1", "configmaps"), {"metadata": {"name": "prometheus"}, "data": files})
        volumes = [
            {"name": "config", "configMap": {"name": "prometheus"}},
            {"name": "program", "hostPath": {"path": str(conda_packages("prometheus", "prometheus") / "bin")}},
        ]
        container = {
            "name": "prometheus",
            "image": BUSYBOX,
            "command": ["/program/prometheus", "--config.file=/config/prometheus.yaml"],
            "readinessProbe": {"httpGet": {"path": "/-/ready", "port": 9090}, "periodSeconds": 1},
            "volumeMounts": [{"name": v["name"], "mountPath": f"/{v['name']}", "readOnly": True} for v in volumes],
        }
        user.create("prometheus", {}, containers=[container], volumes=volumes, **on(REAL_NODE))
        user.until_ready("prometheus")

    def series(self, query):
        """The labels of each series that the query gives."""
        reply = self._api.get(pod_path("monitoring", "prometheus") + ":9090/proxy/api/v1/query", query=query)
        return [series["metric"] for series in reply["data"]["result"]]

    def _let_it_discover_pods(self):
        role = {"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]}
        subject = {"kind": "ServiceAccount", "namespace": "monitoring", "name": "default"}
        binding = {"roleRef": {"kind": "Role", "name": "prometheus"}, "subjects": [subject]}
        for plural, body in (("roles", role), ("rolebindings", binding)):
            self._api.create(paths.namespaced(_RBAC, NAMESPACE, plural), {"metadata": {"name": "prometheus"}, **body})

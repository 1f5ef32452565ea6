"""A real etcd, API server, controller manager and default scheduler, on loopback and with RBAC on."""

import json
import secrets
from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from gresgate.certs.issuing import new_authority, new_leaf, pem
from gresgate.lab.api import Api, write_private
from gresgate.lab.plan import API_SERVICE_ADDRESS, SERVICE_RANGE, Plan
from gresgate.lab.processes import Processes
from gresgate.lab.slurm.users import PEOPLE
from gresgate.lab.tools import tool

PORTS = ("etcd", "etcd-peer", "apiserver")
_CONTROLLERS = (
    *("serviceaccount", "namespace", "garbagecollector", "resourcequota", "clusterrole-aggregation"),
    *("job", "cronjob", "replicaset", "deployment", "statefulset", "daemonset", "podgc", "disruption"),
    *("resourceclaim-controller", "endpointslice", "root-ca-cert-publisher"),
    *("nodelifecycle", "taint-eviction-controller"),
    *("persistentvolume-binder", "attachdetach", "ephemeral-volume", "pv-protection", "pvc-protection"),
)
_USERS = {
    "admin": "admin,system:masters",
    "system:kube-controller-manager": "controllers,lab",
    "system:kube-scheduler": "scheduler,lab",
}


def start_api_server(plan: Plan, processes: Processes) -> None:
    """Starts the API server, and returns before it is ready."""
    folder = plan.home / "control-plane"
    folder.mkdir(0o700)
    _write_credentials(plan)
    client, peer = (f"http://127.0.0.1:{plan.ports[name]}" for name in ("etcd", "etcd-peer"))
    etcd = {
        "data-dir": folder / "etcd",
        **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), client),
        **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peer),
        "initial-cluster": f"default={peer}",
        "unsafe-no-fsync": "true",
        "quota-backend-bytes": 8 * 2**30,
        "experimental-watch-progress-notify-interval": "1s",  # or a watch with no version times out
    }
    api_server = {
        "etcd-servers": client,
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        "secure-port": plan.ports["apiserver"],
        "endpoint-reconciler-type": "none",
        "tls-cert-file": folder / "tls.crt",
        "tls-private-key-file": folder / "tls.key",
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "Node,RBAC",
        "allow-privileged": "true",
        "service-cluster-ip-range": SERVICE_RANGE,
        "enable-aggregator-routing": "true",  # to a Service's endpoints, for nothing routes its cluster IP
        "service-account-issuer": "lab",
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), folder / "accounts.key"),
        "disable-admission-plugins": "TaintNodesByCondition",
        "feature-gates": plan.shape.feature_gates,
        **(_as_a_managed_cluster(plan) if plan.shape.site else {}),
    }
    processes.launch("etcd", [tool("etcd"), *_flags(etcd)])
    processes.launch("apiserver", [tool("kube-apiserver"), *_flags(api_server)])


def start_controllers(plan: Plan, processes: Processes, api: Api) -> None:
    folder = plan.home / "control-plane"
    processes.wait_for("apiserver", lambda: api.answers("/readyz"))
    shared = {"secure-port": 0, "leader-elect": "false", "kube-api-qps": 500, "kube-api-burst": 1000}
    shared["feature-gates"] = plan.shape.feature_gates
    controllers = {
        "kubeconfig": folder / "system:kube-controller-manager",
        "controllers": ",".join(_CONTROLLERS),
        "use-service-account-credentials": "true",
        "root-ca-file": folder / "ca.crt",
        "node-monitor-grace-period": f"{plan.shape.node_grace_seconds}s",
        "flex-volume-plugin-dir": folder / "flex",
    }
    scheduler = {"kubeconfig": folder / "system:kube-scheduler"}
    processes.launch("controller-manager", [tool("kube-controller-manager"), *_flags(shared | controllers)])
    processes.launch("default-scheduler", [tool("kube-scheduler"), *_flags(shared | scheduler)])


def _as_a_managed_cluster(plan: Plan) -> dict[str, object]:
    """Has the API server reach pods through a tunnel, and be as strict in admission as a careful site's."""
    tunnel = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(plan.tunnel_socket)}}}
    egress = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": tunnel}],
    }
    path = plan.home / "control-plane/egress.json"
    path.write_text(json.dumps(egress))
    return {
        "egress-selector-config-file": path,
        "admission-control-config-file": Path(__file__).with_name("site") / "admission.yaml",
        "enable-admission-plugins": "NodeRestriction",
        "kubelet-preferred-address-types": "InternalIP",
    }


def _write_credentials(plan: Plan) -> None:
    folder, now = plan.home / "control-plane", datetime.now(UTC)
    authority = new_authority(now)
    serving = new_leaf(authority, ["127.0.0.1", API_SERVICE_ADDRESS], now)
    write_private(folder / "ca.crt", pem(authority.certificate))
    write_private(folder / "tls.crt", pem(serving.certificate))
    write_private(folder / "tls.key", serving.key_pem)
    write_private(folder / "accounts.key", new_authority(now).key_pem)
    users = _USERS | {f"system:node:{plan.shape.real_node}": "kubelet,system:nodes"}
    people = {person: f"{person},people" for person in PEOPLE if plan.shape.accounting}
    users |= people
    tokens = {user: secrets.token_hex(16) for user in users}
    write_private(folder / "tokens.csv", "".join(f"{tokens[user]},{user},{rest}\n" for user, rest in users.items()))
    cluster = {
        "server": f"https://127.0.0.1:{plan.ports['apiserver']}",
        "certificate-authority-data": b64encode(pem(authority.certificate)).decode(),
    }
    for user, token in tokens.items():
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        }
        path = plan.kubeconfig if user == "admin" else plan.kubeconfig_of(user) if user in people else folder / user
        write_private(path, json.dumps(config))


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]

"""The CPU that a service spends on one filter call and on one admission, sent over HTTP as their callers send them."""

import http.client
import json
import ssl
from base64 import b64decode

from gresgate.bench.burst import cpu_seconds
from gresgate.bench.fabric import MIX, slice_pod
from gresgate.kube import paths
from gresgate.lab.api import pods_path
from gresgate.lab.errors import LabError
from gresgate.lab.lab import Lab

NAMES = 500


def microseconds(lab: Lab, process: str, nodes: list[str], calls: int) -> dict[str, float]:
    admitted = lab.api.create(pods_path("mig"), slice_pod("sample", MIX[0]), dryRun="All")
    new = lab.api.create(pods_path("default"), slice_pod("sample", MIX[0]), dryRun="All")
    bundle = lab.api.get(paths.named(paths.WEBHOOKS, "gresgate"))["webhooks"][0]["clientConfig"]["caBundle"]
    trust, ports = ssl.create_default_context(cadata=b64decode(bundle).decode()), lab.plan.ports
    requests = {
        "filter": (
            http.client.HTTPConnection("127.0.0.1", ports["extender-0"]),
            "/filter",
            {"Pod": admitted, "NodeNames": (nodes * NAMES)[:NAMES]},
            b'"NodeNames":["',
        ),
        "admission": (
            http.client.HTTPSConnection("127.0.0.1", ports["webhook-0"], context=trust),
            "/mutate",
            {"request": {"uid": "1", "operation": "CREATE", "namespace": "mig", "object": new}},
            b'"patch":',
        ),
    }
    costs = {}
    for name, (connection, route, body, expected) in requests.items():
        encoded, before = json.dumps(body).encode(), cpu_seconds(lab, process)
        for _ in range(calls):
            connection.request("POST", route, encoded)
            if expected not in (answer := connection.getresponse().read()):
                raise LabError(f"{process} answered {route} with {answer[:200]!r}")
        costs[name] = (cpu_seconds(lab, process) - before) / calls * 1e6
        connection.close()
    return costs

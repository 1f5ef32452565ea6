"""Certificates that last seconds, on two replicas, under continuous load."""

import socket
import ssl
import time
from base64 import b64decode, b64encode
from datetime import UTC, datetime

import pytest
from cryptography import x509

from gresgate.certs.issuing import new_authority, new_leaf, pem
from gresgate.kube import paths
from gresgate.lab.api import pods_path
from gresgate.lab.plan import NAMESPACE, Shape
from gresgate.lab.processes import wait_for
from gresgate.lab.user import container

pytestmark = pytest.mark.long

ROTATION = {"authoritySeconds": 15, "certificateSeconds": 12, "overlapSeconds": 3}
SHAPE = Shape(replicas=2, values={"webhook": {"rotation": ROTATION}})
POD = {"metadata": {"name": "pod"}, "spec": {"containers": [container({"1g.10gb": 1})]}}
SECRET = paths.named(paths.namespaced("v1", NAMESPACE, "secrets"), "gresgate-tls")


def bundle(lab):
    return b64decode(lab.api.get(paths.named(paths.WEBHOOKS, "gresgate"))["webhooks"][0]["clientConfig"]["caBundle"])


def issuer_served(lab, replica):
    """On a new connection, verified against the bundle that is published."""
    trust = ssl.create_default_context(cadata=bundle(lab).decode())
    with (
        socket.create_connection(("127.0.0.1", lab.plan.ports[f"webhook-{replica}"])) as plain,
        trust.wrap_socket(plain, server_hostname="127.0.0.1") as secure,
    ):
        return x509.load_der_x509_certificate(secure.getpeercert(binary_form=True)).issuer


def test_no_admission_fails_while_the_ca_and_the_certificate_rotate_twice(lab):
    issuers, deadline = set(), time.monotonic() + 60
    while len(issuers) < 3:
        assert time.monotonic() < deadline
        assert lab.api.create(pods_path("mig"), POD, dryRun="All")["spec"]["schedulingGates"]
        issuers |= {issuer_served(lab, replica) for replica in (0, 1)}


def test_a_secret_that_cert_manager_keeps_is_served_as_it_is(lab):
    authority = new_authority(datetime.now(UTC))
    leaf = new_leaf(authority, ["127.0.0.1"], datetime.now(UTC))
    files = {"ca.crt": pem(authority.certificate), "tls.crt": pem(leaf.certificate), "tls.key": leaf.key_pem}
    data = {name: b64encode(content).decode() for name, content in files.items()}
    lab.api.patch(SECRET, {"data": data | {"ca.key": None}})
    wait_for(lambda: bundle(lab) == files["ca.crt"], "its CA to be published")
    wait_for(lambda: lab.api.http.post(pods_path("mig"), json=POD).is_success, "an admission")
    assert {issuer_served(lab, replica) for replica in (0, 1)} == {authority.certificate.subject}
    assert lab.api.get(SECRET)["data"] == data

"""The client against a small server on loopback, for what a real API server does only under great load."""

import asyncio
import ssl
import tempfile
import time
from base64 import b64encode
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gresgate.core.errors import Invalid
from gresgate.kube.client import Json, Kube
from gresgate.kube.errors import Throttled
from gresgate.runtime.lease import Lease
from tests.support.kubeconfigs import kubeconfig


@asynccontextmanager
async def client_of(handler, folder):
    async with (
        RawTestServer(handler, host="127.0.0.1") as server,
        Kube(kubeconfig(folder, {"server": str(server.make_url("/"))}, {})) as kube,
    ):
        yield kube


async def test_a_throttled_request_is_sent_again_when_the_server_says(tmp_path):
    arrivals = []

    async def answer(request):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return web.Response(status=429, text="Too many requests", headers={"Retry-After": "1"})
        return web.json_response(await request.json())

    async with client_of(answer, tmp_path) as kube:
        assert await kube.create("/things", {"a": 1}, Json) == {"a": 1}
    assert arrivals[1] - arrivals[0] >= 0.99


@pytest.mark.parametrize(("headers", "seconds"), [({"Retry-After": "600"}, 600), ({"Retry-After": "soon"}, 0), ({}, 0)])
async def test_a_wait_that_is_too_long_or_not_given_is_left_to_the_caller(tmp_path, headers, seconds):
    async def answer(_request):
        return web.Response(status=429, headers=headers)

    async with client_of(answer, tmp_path) as kube:
        with pytest.raises(Throttled) as refusal:
            await kube.get("/things", Json)
    assert refusal.value.retry_after == seconds


async def test_writes_that_take_every_connection_hold_up_neither_the_lease_nor_a_watch(tmp_path):
    stuck, full, leading, over = [], asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def answer(request):
        if "watch" in request.query:
            return web.Response(text='{"type": "BOOKMARK", "object": {}}\n')
        if request.path == "/things":
            stuck.append(request)
            if len(stuck) == 100:
                full.set()
            await over.wait()
        return web.json_response(await request.json() if request.method == "PUT" else {"metadata": {}})

    async def lead():
        leading.set()

    async with client_of(answer, tmp_path) as kube, asyncio.timeout(20):
        burst = asyncio.gather(*(kube.create("/things", {}, Json) for _ in range(150)))
        await full.wait()
        lease = asyncio.create_task(Lease(kube, "system", "me", lead).run())
        await leading.wait()
        assert [event.type async for event in kube.watch("/things", {}, "1")] == ["BOOKMARK"]
        assert len(stuck) == 100
        over.set()
        lease.cancel()
        await asyncio.wait([burst, lease])


def self_signed():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=it")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(hours=1), now + timedelta(hours=1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("it")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    return certificate.public_bytes(pem), key.private_bytes(pem, form, serialization.NoEncryption())


@pytest.mark.parametrize("inline", [True, False])
async def test_certificates_need_no_temporary_folder(tmp_path, monkeypatch, inline):
    for name, content in zip(("crt", "key"), self_signed(), strict=True):
        (tmp_path / name).write_bytes(content)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "crt")
    tls.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    tls.verify_mode = ssl.CERT_REQUIRED

    def entry(key, file):
        return {f"{key}-data": b64encode((tmp_path / file).read_bytes()).decode()} if inline else {key: file}

    async def answer(request):
        return web.json_response(dict(request.get_extra_info("peercert")["subject"][0]))

    server = RawTestServer(answer, host="127.0.0.1")
    await server.start_server(ssl=tls)
    cluster = {"server": str(server.make_url("/")), "tls-server-name": "it", **entry("certificate-authority", "crt")}
    path = kubeconfig(tmp_path, cluster, entry("client-certificate", "crt") | entry("client-key", "key"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    async with server, Kube(path) as kube:
        assert await kube.get("/whoami", Json) == {"commonName": "it"}


@pytest.mark.parametrize("content", [b"nonsense", b"x" * 2**21], ids=["garbled", "huge"])
def test_a_bad_certificate_is_refused_with_the_kubeconfigs_name(tmp_path, content):
    (tmp_path / "crt").write_bytes(content)
    with pytest.raises(Invalid, match=f"kubeconfig {tmp_path}"):
        Kube(kubeconfig(tmp_path, {"server": "https://127.0.0.1"}, {"client-certificate": "crt"}))

"""slurmrestd behind a proxy: TLS with a private CA, and a path prefix."""

import ssl
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gresgate.certs.issuing import new_authority, new_leaf, pem
from gresgate.config import SlurmSettings
from gresgate.slurm.api import SlurmError
from gresgate.slurm.rest import RestSlurm


@pytest.fixture
async def settings(tmp_path):
    async def answer(request):
        return web.json_response({"jobs": [{"job_id": "7", "state": [request.headers["X-SLURM-USER-TOKEN"]]}]})

    authority = new_authority(now := datetime.now(UTC))
    leaf = new_leaf(authority, ["127.0.0.1"], now)
    files = {"ca": pem(authority.certificate), "chain": pem(leaf.certificate) + leaf.key_pem, "token": b"a.b.c"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "chain")
    application = web.Application()
    application.router.add_get("/prefix/slurm/v0.0.41/{call:.*}", answer)
    server = TestServer(application, host="127.0.0.1")
    await server.start_server(ssl=tls)
    yield {"url": f"https://127.0.0.1:{server.port}/prefix/", "token_file": tmp_path / "token"}
    await server.close()


async def test_the_version_is_negotiated_under_a_prefix_and_a_private_ca(settings, tmp_path):
    async with RestSlurm(SlurmSettings(**settings, ca_file=tmp_path / "ca")) as slurm:
        assert (await slurm.states(), slurm.version) == ({7: ("a.b.c",)}, 41)


async def test_the_token_is_not_sent_to_a_server_that_is_not_trusted(settings):
    async with RestSlurm(SlurmSettings(**settings)) as slurm:
        with pytest.raises(SlurmError, match="CERTIFICATE_VERIFY_FAILED"):
            await slurm.states()


async def test_only_the_first_call_searches_for_a_module(settings, tmp_path, monkeypatch):
    """Python does not remember an import that failed, and httpx tries an optional one several times a call."""
    sought = []
    async with RestSlurm(SlurmSettings(**settings, ca_file=tmp_path / "ca")) as slurm:
        await slurm.states()
        spy = SimpleNamespace(find_spec=lambda name, *_: sought.append(name))
        monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
        await slurm.states()
    assert sought == []

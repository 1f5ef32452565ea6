"""Renewal, over the years."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from gresgate.certs.renewal import AUTHORITY_KEY, BUNDLE, CERTIFICATE, OVERLAP, renewed

HOST, START = "gresgate.system.svc", datetime(2030, 1, 1, tzinfo=UTC)


def verify(leaf, bundle, now, host=HOST):
    policy = PolicyBuilder().store(Store(x509.load_pem_x509_certificates(bundle))).time(now)
    return policy.build_server_verifier(x509.DNSName(host)).verify(x509.load_pem_x509_certificate(leaf), [])


def test_an_api_server_with_the_last_bundle_trusts_each_new_certificate_and_one_with_the_new_bundle_the_last():
    files, now, authorities = renewed({}, [HOST], b"", START), START, set()
    while now < START + timedelta(days=15 * 365):
        now += timedelta(days=10)
        before, files = files, renewed(files, [HOST], files[BUNDLE], now)
        verify(before[CERTIFICATE], files[BUNDLE], now)
        authorities.add(verify(files[CERTIFICATE], before[BUNDLE], now)[-1])
    assert len(authorities) == 3
    assert len(x509.load_pem_x509_certificates(files[BUNDLE])) == 2


def test_a_new_ca_signs_only_after_it_has_been_published_for_a_while():
    now = START + timedelta(days=2400)
    old = renewed(first := renewed({}, [HOST], b"", START), [HOST], first[BUNDLE], now)
    files = renewed(old, [HOST], old[BUNDLE], now := now + timedelta(days=40))
    assert files[BUNDLE] != old[BUNDLE]
    assert renewed(files, [HOST], files[BUNDLE], now + OVERLAP / 2) == files
    assert renewed(files, [HOST], old[BUNDLE], now + OVERLAP) == files
    assert renewed(files, [HOST], files[BUNDLE], now + OVERLAP)[CERTIFICATE] != old[CERTIFICATE]


def test_a_changed_name_or_a_damaged_secret_is_mended():
    files = renewed({}, [HOST], b"", START)
    moved = renewed(files, ["elsewhere.svc"], files[BUNDLE], START)
    assert verify(moved[CERTIFICATE], files[BUNDLE], START, "elsewhere.svc")
    mended = renewed(files | {AUTHORITY_KEY: b"rubbish"}, [HOST], files[BUNDLE], START)
    assert verify(mended[CERTIFICATE], mended[BUNDLE], START)


def test_a_secret_that_another_issuer_fills_is_left_alone():
    files = {key: value for key, value in renewed({}, [HOST], b"", START).items() if key != AUTHORITY_KEY}
    assert renewed(files, [HOST], b"", START + timedelta(days=89)) == files

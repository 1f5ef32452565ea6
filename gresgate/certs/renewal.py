"""Decides what the Secret should hold next.

A new CA joins the bundle first. It signs the serving certificate only once the API servers have been trusting it for a
while, and the old CA stays in the bundle until it expires.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509

from gresgate.certs.issuing import (
    AUTHORITY_LIFE,
    CLOCK_SKEW,
    LEAF_LIFE,
    Pair,
    alternative_names,
    new_authority,
    new_leaf,
    pem,
)

OVERLAP = timedelta(minutes=10)
BUNDLE, AUTHORITY_KEY, CERTIFICATE, KEY = "ca.crt", "ca.key", "tls.crt", "tls.key"

Files = Mapping[str, bytes]


class Lives(NamedTuple):
    authority: timedelta = AUTHORITY_LIFE
    leaf: timedelta = LEAF_LIFE
    overlap: timedelta = OVERLAP


USUAL_LIVES = Lives()


def renewed(files: Files, hosts: Collection[str], published: bytes, now: datetime, lives: Lives = USUAL_LIVES) -> Files:
    """Returns the Secret's files, with whatever is due renewed.

    `published` is the webhook's caBundle. A Secret with a certificate and no CA key is someone else's to renew.
    """
    if files.get(CERTIFICATE) and not files.get(AUTHORITY_KEY):
        return files
    authority, leaf = _load(files, BUNDLE, AUTHORITY_KEY), _load(files, CERTIFICATE, KEY)
    trusted = (
        [ca for ca in x509.load_pem_x509_certificates(files[BUNDLE]) if ca.not_valid_after_utc > now]
        if authority
        else []
    )
    if authority is None or _is_due(authority.certificate, now):
        authority = new_authority(now, lives.authority)
        trusted.insert(0, authority.certificate)
    bundle = pem(*trusted)
    issued = authority.certificate.not_valid_before_utc + CLOCK_SKEW
    established = published == bundle and now - issued >= lives.overlap
    if (
        leaf is None
        or not _serves(leaf.certificate, hosts, trusted, now)
        or (
            established and (_is_due(leaf.certificate, now) or leaf.certificate.issuer != authority.certificate.subject)
        )
    ):
        leaf = new_leaf(authority, hosts, now, lives.leaf)
    return {BUNDLE: bundle, AUTHORITY_KEY: authority.key_pem, CERTIFICATE: pem(leaf.certificate), KEY: leaf.key_pem}


def _load(files: Files, certificate: str, key: str) -> Pair | None:
    with suppress(KeyError, ValueError, TypeError):
        return Pair.load(files[certificate], files[key])
    return None


def _is_due(certificate: x509.Certificate, now: datetime) -> bool:
    life = certificate.not_valid_after_utc - certificate.not_valid_before_utc - CLOCK_SKEW
    return certificate.not_valid_after_utc - now < life / 3


def _serves(leaf: x509.Certificate, hosts: Collection[str], trusted: list[x509.Certificate], now: datetime) -> bool:
    names = alternative_names(hosts)
    return (
        leaf.not_valid_after_utc > now
        and any(extension.value == names for extension in leaf.extensions)
        and any(leaf.issuer == authority.subject for authority in trusted)
    )

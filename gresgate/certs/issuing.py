"""Makes certificates."""

import ipaddress
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

CLOCK_SKEW = timedelta(minutes=5)
AUTHORITY_LIFE, LEAF_LIFE = timedelta(days=3650), timedelta(days=90)


class Pair(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, certificate: bytes, key: bytes) -> "Pair":
        """Reads a pair from PEM, or raises ValueError. Of several certificates, the first is the key's."""
        first, private = x509.load_pem_x509_certificates(certificate)[0], serialization.load_pem_private_key(key, None)
        if not isinstance(private, ec.EllipticCurvePrivateKey) or private.public_key() != first.public_key():
            raise ValueError("the key is not the certificate's")
        return cls(first, private)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )


def pem(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def new_authority(now: datetime, life: timedelta = AUTHORITY_LIFE) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _named(f"gresgate CA {x509.random_serial_number() % 2**32:08x}")
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    builder = (
        _builder(name, name, key, now, life)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    return Pair(builder.sign(key, hashes.SHA256()), key)


def new_leaf(authority: Pair, hosts: Iterable[str], now: datetime, life: timedelta = LEAF_LIFE) -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    builder = (
        _builder(_named("gresgate"), authority.certificate.subject, key, now, life)
        .add_extension(alternative_names(hosts), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key()), critical=False)
    )
    return Pair(builder.sign(authority.key, hashes.SHA256()), key)


def alternative_names(hosts: Iterable[str]) -> x509.SubjectAlternativeName:
    def name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    return x509.SubjectAlternativeName(map(name, sorted(hosts)))


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, now: datetime, life: timedelta
) -> x509.CertificateBuilder:
    serial, public = x509.random_serial_number(), key.public_key()
    builder = x509.CertificateBuilder(issuer, subject, public, serial, now - CLOCK_SKEW, now + life)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)

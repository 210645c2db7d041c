"""The fleet's own certificate authority, and the coordinator's certificates that it signs."""

import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmocha.core.errors import InputError
from fedmocha.protos.address import Address
from fedmocha.storage.folder import read_or_create, write_text

SERVER_NAME = "fedmocha"
"""The authority signs for one coordinator only, so devices ask for this name at any address."""
LIFETIME = timedelta(days=365)

_AUTHORITY_NAME = "fleet"
# A board with no battery for its clock wakes up in 1970.
_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC)
# RFC 5280's "no expiry". Invites and devices pin the authority, so it could not change unaided.
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_PEM = serialization.Encoding.PEM


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _identifier(key: ec.EllipticCurvePrivateKey) -> bytes:
    # Short, as is the authority's serial number, since every invite carries them.
    return x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest[:8]


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, until: datetime
) -> x509.CertificateBuilder:
    """A certificate with all that RFC 5280 asks for, as strict verifiers like Python's demand."""
    is_authority = key is signer
    serial = 1 + secrets.randbits(40) if is_authority else x509.random_serial_number()
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(
            issuer_name=_named(_AUTHORITY_NAME),
            subject_name=_named(name),
            public_key=key.public_key(),
            serial_number=serial,
            not_valid_before=_ALWAYS,
            not_valid_after=until,
        )
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier(_identifier(key)), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier(_identifier(signer), None, None), critical=False)
    )


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    return _draft(_AUTHORITY_NAME, key, key, _NEVER).sign(key, hashes.SHA256())


def _is_complete(certificate: x509.Certificate) -> bool:
    return any(isinstance(each.value, x509.KeyUsage) for each in certificate.extensions)


def _key_text(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def new_authority() -> str:
    """A key and its self-signed certificate, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    return (_key_text(key) + _self_signed(key).public_bytes(_PEM)).decode()


class OwnAuthority:
    """Signs a certificate that lives in memory only, and another once half of its life is over."""

    server_name = SERVER_NAME

    def __init__(self, text: str, lifetime: timedelta = LIFETIME) -> None:
        key = serialization.load_pem_private_key(text.encode(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("not an elliptic-curve key")
        self._key = key
        self._certificate = x509.load_pem_x509_certificate(text.encode())
        self._lifetime = lifetime
        self._names: list[x509.GeneralName] = [x509.DNSName(SERVER_NAME)]
        self._renew_at = _ALWAYS
        self.authorities: tuple[bytes, ...] = (
            self._certificate.public_bytes(serialization.Encoding.DER),
        )

    @classmethod
    def kept_in(cls, folder: Path, addresses: Iterable[Address]) -> Self:
        """Its certificates also name the addresses and this machine, for tools like grpcurl."""
        path = folder / "authority.key"
        try:
            authority = cls(read_or_create(path, new_authority))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: restore it from a backup") from error
        hosts = {"localhost", "127.0.0.1", "::1", socket.gethostname()}
        for host in sorted(filter(str.isascii, hosts | {each.host for each in addresses})):
            ip = Address(host, 0).ip
            authority._names.append(x509.DNSName(host) if ip is None else x509.IPAddress(ip))
        authority._publish(folder / "authority.pem")
        return authority

    def _publish(self, path: Path) -> None:
        """Write the certificate by which other programs trust the coordinator."""
        if _is_complete(self._certificate):
            write_text(path, self._certificate.public_bytes(_PEM).decode(), private=False)
            return
        # The first release's lacks extensions. Invites must keep it, since credentials depend on
        # its bytes, so the file gets another for the same key. Either verifies the coordinator.
        with suppress(OSError, ValueError):
            there = x509.load_pem_x509_certificate(path.read_bytes())
            if _is_complete(there) and there.public_key() == self._key.public_key():
                return
        with suppress(OSError):  # A full disk must not stop a restart.
            write_text(path, _self_signed(self._key).public_bytes(_PEM).decode(), private=False)

    def renewal(self) -> tuple[bytes, bytes] | None:
        """A key and its certificate in PEM, unless the last ones still serve."""
        now = datetime.now(UTC)
        if now < self._renew_at:
            return None
        self._renew_at = now + self._lifetime / 2
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _draft(SERVER_NAME, key, self._key, now + self._lifetime)
            .add_extension(x509.SubjectAlternativeName(self._names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _key_text(key), certificate.public_bytes(_PEM)

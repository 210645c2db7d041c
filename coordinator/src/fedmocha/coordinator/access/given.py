"""A certificate that the operator brings, read again whenever its files change."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from fedmocha.core.errors import InputError
from fedmocha.protos.address import Address

_log = logging.getLogger(__name__)
_MOST_AUTHORITIES = 8  # Each goes into every invite.

T = TypeVar("T")


def _load(path: Path, what: str, parse: Callable[[bytes], T]) -> tuple[bytes, T]:
    try:
        data = path.read_bytes()
        return data, parse(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is not {what} in PEM") from error


def _names(certificate: x509.Certificate) -> list[str]:
    return [
        str(name.value).lower()
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]


class GivenCertificate:
    def __init__(
        self, certificate: Path, key: Path, authority: Path | None, advertised: Address | None
    ) -> None:
        self._certificate_file, self._key_file = certificate, key
        self._serving: tuple[bytes, bytes] | None = None
        self._trouble = ""
        leaf = self._read()[1]
        self.server_name = self._choose_name(_names(leaf), advertised)
        if authority is not None:
            trusted = _load(authority, "a certificate", x509.load_pem_x509_certificates)[1]
        else:
            trusted = [leaf] if leaf.issuer == leaf.subject else []
        if len(trusted) > _MOST_AUTHORITIES:
            raise InputError(f"{authority} may hold at most {_MOST_AUTHORITIES} certificates")
        self.authorities = tuple(each.public_bytes(serialization.Encoding.DER) for each in trusted)

    def _choose_name(self, names: list[str], advertised: Address | None) -> str:
        if advertised is None:
            if exact := [name for name in names if "*" not in name]:
                return exact[0]
            raise InputError(
                f"{self._certificate_file} names no single host: say with --advertise HOST:PORT "
                "how devices reach the coordinator"
            )
        host = str(advertised.ip or advertised.host).lower()
        if host not in names and f"*.{host.partition('.')[2]}" not in names:
            raise InputError(
                f"{host} is not in {self._certificate_file}, which names "
                f"{', '.join(names) or 'no host'}: --advertise one of its names, or get a "
                f"certificate for {host}"
            )
        return host

    def _read(self) -> tuple[tuple[bytes, bytes], x509.Certificate]:
        path = self._certificate_file
        chain, (leaf, *_) = _load(path, "a certificate", x509.load_pem_x509_certificates)
        key_text, key = _load(
            self._key_file,
            "a private key without a passphrase",
            lambda data: serialization.load_pem_private_key(data, None),
        )
        if key.public_key() != leaf.public_key():
            raise InputError(f"{self._key_file} is not the key of the first certificate in {path}")
        if leaf.not_valid_after_utc < datetime.now(UTC):
            raise InputError(f"{path} expired on {leaf.not_valid_after_utc:%Y-%m-%d}: renew it")
        return (key_text, chain), leaf

    def renewal(self) -> tuple[bytes, bytes] | None:
        """The key and certificate in PEM, if they are new and sound."""
        try:
            if self._serving == (self._key_file.read_bytes(), self._certificate_file.read_bytes()):
                return None
            self._serving = self._read()[0]
        except (OSError, InputError) as error:
            # Whatever renews them writes one file at a time.
            if str(error) != self._trouble:
                _log.warning("keeping the certificate that is in use: %s", error)
            self._trouble = str(error)
            return None
        return self._serving

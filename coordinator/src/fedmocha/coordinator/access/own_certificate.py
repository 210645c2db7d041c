"""A certificate that the operator brings, read again whenever its files change."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedmocha.core.errors import InputError
from fedmocha.protos.address import Address
from fedmocha.protos.channel import open_channel
from fedmocha.protos.invite import Invite

_log = logging.getLogger(__name__)
_MOST_AUTHORITIES = 8  # Each goes into every invite.
_USABLE_KEYS = "RSA of 2048 bits or more, or ECDSA on P-256 or P-384"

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


def _unusable_kind(key: PrivateKeyTypes) -> str:
    """Empty for a key with which gRPC can sign a handshake."""
    if isinstance(key, rsa.RSAPrivateKey):
        return "" if key.key_size >= 1024 else f"RSA of {key.key_size} bits"
    if isinstance(key, ec.EllipticCurvePrivateKey):
        if isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1):
            return ""
        return re.sub(r"secp(\d+)r1", r"P-\1", f"ECDSA on {key.curve.name}")
    return type(key).__name__.removesuffix("PrivateKey")


def _handshake_failure(pair: tuple[bytes, bytes], authorities: tuple[bytes, ...], name: str) -> str:
    """Serve the pair on loopback and dial it as a device would. Only gRPC knows all it refuses."""
    server = grpc.server(ThreadPoolExecutor(1))
    try:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        return f"gRPC cannot load it: it needs a plain key for signing, {_USABLE_KEYS}"
    server.start()
    try:
        with open_channel(Invite((Address("127.0.0.1", port),), authorities, name)) as channel:
            HealthStub(channel).Check(HealthCheckRequest(), timeout=30)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            words = (error.details() or "").removesuffix(": OK")
            return words.rpartition("OPENSSL_internal:")[2].replace("_", " ").lower()
    finally:
        server.stop(None).wait()
    return ""


class OwnCertificate:
    def __init__(
        self, certificate: Path, key: Path, authority: Path | None, advertised: Address | None
    ) -> None:
        self._certificate_file, self._key_file = certificate, key
        self._trouble = ""
        pair, leaf = self._read()
        self.server_name = self._choose_name(_names(leaf), advertised)
        if authority is not None:
            trusted = _load(authority, "a certificate", x509.load_pem_x509_certificates)[1]
        else:
            trusted = [leaf] if leaf.issuer == leaf.subject else []
        if len(trusted) > _MOST_AUTHORITIES:
            raise InputError(f"{authority} may hold at most {_MOST_AUTHORITIES} certificates")
        self.authorities = tuple(each.public_bytes(serialization.Encoding.DER) for each in trusted)
        self._try(pair)
        self._first: tuple[bytes, bytes] | None = pair
        self._seen = pair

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
        if kind := _unusable_kind(key):
            raise InputError(
                f"the key in {self._key_file} is {kind}, with which gRPC cannot serve: get a "
                f"certificate for a key that is {_USABLE_KEYS}"
            )
        if key.public_key() != leaf.public_key():
            raise InputError(f"{self._key_file} is not the key of the first certificate in {path}")
        if leaf.not_valid_after_utc < datetime.now(UTC):
            raise InputError(f"{path} expired on {leaf.not_valid_after_utc:%Y-%m-%d}: renew it")
        return (key_text, chain), leaf

    def _try(self, pair: tuple[bytes, bytes]) -> None:
        failure = _handshake_failure(pair, self.authorities, self.server_name)
        # Devices have clocks of their own and, with no --authority, public authorities too.
        unsigned = "issuer certificate" in failure or "self signed" in failure
        if not failure or "not yet valid" in failure or (unsigned and not self.authorities):
            return
        if unsigned:
            failure = "it is not from the authority that invites trust, or its chain is missing"
        raise InputError(f"no device would accept {self._certificate_file}: {failure}")

    def renewal(self) -> tuple[bytes, bytes] | None:
        """The key and certificate in PEM, if they are new and sound."""
        if self._first is not None:
            pair, self._first = self._first, None
            return pair
        try:
            found = self._key_file.read_bytes(), self._certificate_file.read_bytes()
            if found == self._seen:
                return None
            self._seen = found
            pair = self._read()[0]
            self._try(pair)
        except (OSError, InputError) as error:
            # Whatever renews them writes one file at a time.
            if str(error) != self._trouble:
                _log.warning("keeping the certificate that is in use: %s", error)
            self._trouble = str(error)
            return None
        return pair

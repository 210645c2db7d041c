"""One string that says where a coordinator is, how to recognise it, and what to show it."""

import base64
import re
import zlib
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError

from fedmocha.core.errors import InputError
from fedmocha.protos.address import Address
from fedmocha.protos.v1 import control_pb2

OPERATOR_FILE = "operator.invite"
"""In a coordinator's state folder: the invite of whoever owns that folder."""
MAX_INVITE_LENGTH = 32_768

_VERSION = 1
_FORM = re.compile(r"fedmocha([0-9]{1,4})_(.*)")
_WORD = re.compile(r"[A-Za-z0-9_.:-]{0,253}")


@dataclass(frozen=True)
class Invite:
    addresses: tuple[Address, ...]
    authorities: tuple[bytes, ...] = field(default=(), repr=False)
    """The DER certificates to trust. With none, the public authorities are."""
    server_name: str = ""
    """What the coordinator's certificate must name, however it is reached. Empty: no TLS."""
    secret: str = field(default="", repr=False)
    operator: bool = False

    @property
    def insecure(self) -> bool:
        return not self.server_name

    @property
    def place(self) -> str:
        """The addresses, for a message."""
        return " or ".join(map(str, self.addresses))

    def format(self) -> str:
        body: bytes = control_pb2.Invite(
            addresses=map(str, self.addresses),
            authorities=self.authorities,
            server_name=self.server_name,
            secret=self.secret,
            operator=self.operator,
        ).SerializeToString()
        text = base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")
        return f"fedmocha{_VERSION}_{text}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """No error quotes the text, since it may hold a secret."""
        if len(text) > MAX_INVITE_LENGTH:
            raise InputError(f"an invite has at most {MAX_INVITE_LENGTH:,} characters")
        # Mail and chat programs wrap long lines, and Windows marks the start of a file.
        match = _FORM.fullmatch("".join(text.lstrip("\ufeff").split()))
        if match is None:
            raise InputError(
                f"that is not an invite, which starts with fedmocha{_VERSION}_: "
                "`fedmocha invite` prints one"
            )
        if int(match[1]) != _VERSION:
            raise InputError(
                f"the invite has format version {int(match[1])}, and this fedmocha reads version "
                f"{_VERSION}: upgrade fedmocha"
            )
        try:
            return cls._unpack(base64.urlsafe_b64decode(match[2] + "=="))
        except (DecodeError, ValueError) as error:
            raise InputError("the invite is damaged or cut short: copy all of it again") from error

    @classmethod
    def _unpack(cls, data: bytes) -> Self:
        if data[-4:] != _checksum(data[:-4]):
            raise ValueError("wrong checksum")
        found = control_pb2.Invite.FromString(data[:-4])
        addresses = tuple(map(Address.to_dial, found.addresses))
        if len(addresses) != 1 and {type(each.ip) for each in addresses} != {IPv4Address}:
            raise ValueError("unusable addresses")
        if not (_WORD.fullmatch(found.server_name) and _WORD.fullmatch(found.secret)):
            raise ValueError("unfit for a header")
        authorities = tuple(found.authorities)
        return cls(addresses, authorities, found.server_name, found.secret, found.operator)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            # An invite is ASCII, which PowerShell's UTF-16 only marks and pads with zeros.
            with path.open(encoding="ascii", errors="ignore") as file:
                return cls.parse(file.read(2 * MAX_INVITE_LENGTH + 2).replace("\0", ""))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @classmethod
    def of_operator(cls, state: Path) -> Self:
        """The invite that a coordinator keeps for the owner of its state folder."""
        if not (state / OPERATOR_FILE).exists():
            raise InputError(
                f"{state} is not the state folder of a coordinator: give the --state that "
                "`fedmocha coordinator` was started with"
            )
        return cls.read(state / OPERATOR_FILE)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")

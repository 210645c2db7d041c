"""HOST:PORT, as users type it."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self

from fedmocha.core.errors import InputError

_FORM = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]{1,253})):([0-9]{1,5})", re.I | re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text)
        if match is None or int(match[3]) > 65535:
            raise InputError(
                f"{text[:80]!r} is not an address: write HOST:PORT, such as 192.0.2.7:7447, "
                "fleet.example.org:7447 or [2001:db8::7]:7447"
            )
        return cls(match[1] or match[2], int(match[3]))

    @classmethod
    def to_dial(cls, text: str) -> Self:
        """Parse an address that others are to connect to."""
        address = cls.parse(text)
        if address.is_wildcard or address.port == 0:
            raise InputError(
                f"{address} is a wildcard, which is only for listening: give the name or the IP "
                "address, and the port, at which the coordinator can be reached"
            )
        return address

    @property
    def ip(self) -> IPv4Address | IPv6Address | None:
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_wildcard(self) -> bool:
        return self.ip is not None and self.ip.is_unspecified

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or (self.ip is not None and self.ip.is_loopback)

    def look_up(self) -> list[Self]:
        """Its IP addresses by the system's name service, which knows more names than gRPC does.

        raspberrypi.local is one. The list is empty for a name that is unknown.
        """
        if self.ip is not None:
            return [self]
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        # Unlike the address itself, this text has the interface of a link-local one.
        numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        hosts = (socket.getnameinfo(each[4], numeric)[0] for each in found)
        return [self._replace(host=host) for host in dict.fromkeys(hosts)]

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

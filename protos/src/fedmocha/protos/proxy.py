"""The HTTP proxy that the environment names. gRPC reads these variables too, but only in part."""

import base64
import os
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from fedmocha.protos.address import Address


class Proxy(NamedTuple):
    variable: str
    address: Address | None
    """None where the variable holds no http:// address, such as one for SOCKS."""
    header: str = ""
    """The user and the password, as a line of the request."""


def _first_set(*names: str) -> tuple[str, str]:
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next(((name, os.environ[name]) for name in spellings if name in os.environ), ("", ""))


def _covers(entry: str, address: Address) -> bool:
    if address.ip is not None:
        with suppress(ValueError):
            return address.ip in ip_network(entry, strict=False)
    domain, host = entry.lstrip("*."), address.host.lower()
    return entry == "*" or domain in (host, str(address).lower()) or host.endswith(f".{domain}")


def proxy_for(address: Address) -> Proxy | None:
    variable, url = _first_set("grpc_proxy", "https_proxy", "http_proxy")
    exempt = _first_set("no_grpc_proxy", "no_proxy")[1].lower().replace(",", " ").split()
    if not url or address.is_loopback or any(_covers(entry, address) for entry in exempt):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        place = Address(parts.hostname or "", parts.port or 80)
    except ValueError:
        return Proxy(variable, None)
    if parts.scheme != "http" or not place.host:
        return Proxy(variable, None)
    if parts.username is None:
        return Proxy(variable, place)
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
    return Proxy(variable, place, f"Proxy-Authorization:Basic {login.decode()}")

"""gRPC channels to a coordinator, the options that both ends share, and what their errors mean."""

import asyncio
import re
import ssl
import threading
import time
from collections.abc import AsyncIterator, Generator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, closing
from typing import Any, NamedTuple, cast

import grpc

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.limits import MAX_MESSAGE_BYTES, is_printable
from fedmocha.protos.address import Address
from fedmocha.protos.invite import Invite
from fedmocha.protos.proxy import proxy_for

TRAIN_METHOD = "/fedmocha.v1.Training/Train"
NAME_HEADER = "fedmocha-name-bin"
INVITE_HEADER = "fedmocha-invite"
PROTOCOL_HEADER = "fedmocha-protocol"
ADMITTED_HEADER = "fedmocha-admitted"
"""The coordinator's answer. It holds the protocol's version, where up to 0.2.0 it held 1."""
KEEPALIVE_MS = 15_000
"""The longest that either end of a device's stream stays quiet: see `heartbeat`."""

SHARED_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 3 * KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", 20_000),
    # This is TCP_USER_TIMEOUT, which ends a write that is stuck. A relay that is emptying its
    # buffer into a slow link can take nothing for a minute.
    ("grpc.keepalive_timeout_ms", 90_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # A fixed window: the pings that would size it take a sixth of the CPU of a round.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
]
_CLIENT_OPTIONS: list[tuple[str, Any]] = [
    *SHARED_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 3_000),
    # Otherwise a new channel inherits the backoff of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]
_HEALTH_METHOD = "/grpc.health.v1.Health/Check"
_PROBE_SECONDS = 10.0
_HEAD_START_SECONDS = 2.0
_FAILURES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)

_REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
}
"""The coordinator's answer to what the user gave: asking again will not change it."""
_REVOCATION = re.compile(r"the (credential of|device) .+ has been (revoked|replaced)")
"""As every release words it. Its status is also that of a coordinator which has lost its state."""

_STRANGER = (
    "it is not the coordinator that made the invite, so nothing was sent: check the address, or "
    "ask for a new invite"
)
_MISNAMED = (
    "the name {name} is not in its certificate: the operator must --advertise a name that is, "
    "and make a new invite"
)
_NO_ROUTE = "there is no route to it: check the address, and this machine's network"
_SILENCE = "it does not answer: check the address and any firewall"
# What gRPC's own words for a failed connection contain, and what to do about each.
_WRONG_END = {
    "certificate has expired": "its certificate has expired by this machine's clock: check that",
    "certificate is not yet valid": "its certificate is not yet valid: check this machine's clock",
    "certificate_verify_failed": _STRANGER,
    "bad_signature": _STRANGER,
    "verification check failed": _MISNAMED,
    "not in peer certificate": _MISNAMED,
    "wrong_version_number": "it does not speak TLS: if it runs with --insecure, so must this",
}
_NO_END = {
    "refused": "nothing listens there: is it running, and is the port right?",
    "resol": "the name is unknown: check its spelling, and this machine's network",
    "unreachable": _NO_ROUTE,
    "no route": _NO_ROUTE,
    "timed out": _SILENCE,
    "timeout": _SILENCE,
    "deadline": _SILENCE,
}
_NO_TUNNEL = {
    "code 407": "the proxy wants a login that it knows, as in http://USER:PASSWORD@HOST:PORT",
    "code 40": "the proxy forbids it: it may allow only port 443, which the coordinator can use",
    "code 5": "the proxy cannot reach it: is it running, and is the address right?",
    "refused": "nothing listens at the proxy's address",
    "resol": "the proxy's name is unknown",
    **dict.fromkeys(("unreachable", "no route"), "there is no route to the proxy"),
    **dict.fromkeys(("timed out", "timeout", "deadline"), _SILENCE),
}


class _Route(NamedTuple):
    target: str
    options: list[tuple[str, Any]]


def _target(addresses: tuple[Address, ...]) -> str:
    found = [each for address in addresses for each in address.look_up()]
    if not found:
        return f"dns:///{addresses[0]}"  # So that each call fails, and says why.
    if not any(":" in each.host for each in found):
        return "ipv4:" + ",".join(map(str, found))
    # gRPC takes a list of one family only.
    hosts = (each.host if ":" in each.host else f"::ffff:{each.host}" for each in found)
    places = (f"[{host}]:{each.port}" for host, each in zip(hosts, found, strict=True))
    return "ipv6:" + ",".join(places).replace("%", "%25")


def _route(addresses: tuple[Address, ...], options: list[tuple[str, Any]]) -> Future[_Route]:
    route: Future[_Route] = Future()

    def find() -> None:
        route.set_result(_Route(_target(addresses), options))

    if all(address.ip for address in addresses):
        find()
    else:
        # A look-up cannot be interrupted, and must not hold up Ctrl-C.
        threading.Thread(target=find, daemon=True).start()
    return route


def _routes(invite: Invite) -> list[Future[_Route]]:
    """A tunnel to each address that has a proxy, and last the direct way to them all."""
    name = invite.server_name or str(invite.addresses[0])
    options = [*_CLIENT_OPTIONS, ("grpc.default_authority", name)]
    routes = []
    for address in invite.addresses:
        if (proxy := proxy_for(address)) and proxy.address:
            tunnel = [("grpc.http_connect_server", str(address))]
            tunnel += [("grpc.http_connect_headers", proxy.header)] if proxy.header else []
            routes.append(_route((proxy.address,), options + tunnel))
    return [*routes, _route(invite.addresses, options)]


def _trust(invite: Invite) -> grpc.ChannelCredentials:
    roots = "".join(map(ssl.DER_cert_to_PEM_cert, invite.authorities))
    return grpc.ssl_channel_credentials(roots.encode() or None)


def _open(invite: Invite, route: _Route, api: Any, *secret: grpc.CallCredentials) -> Any:
    if invite.insecure:
        return api.insecure_channel(route.target, route.options)
    trust = _trust(invite)
    credentials = grpc.composite_channel_credentials(trust, *secret) if secret else trust
    return api.secure_channel(route.target, credentials, route.options)


def _search(invite: Invite) -> Generator[_Route | None, None, None]:
    """Yields None for as long as it looks. Then the route that works, or the one to complain of.

    The proxy goes first. It seldom reaches a coordinator on the device's own network, though.
    """
    *tunnels, direct = routes = _routes(invite)
    if not tunnels:
        while not direct.done():
            yield None
        yield direct.result()
        return
    calls: dict[Future[_Route], Any] = {}
    direct_at = time.monotonic() + _HEAD_START_SECONDS
    with ExitStack() as stack:
        while True:
            ended = {route: call for route, call in calls.items() if call.done()}
            working = [route for route, call in ended.items() if call.code() not in _FAILURES]
            if working or len(ended) == len(routes):
                break
            is_time = len(ended) == len(tunnels) or time.monotonic() > direct_at
            for route in routes if is_time else tunnels:
                if route.done() and route not in calls:
                    channel = stack.enter_context(_open(invite, route.result(), grpc))
                    calls[route] = channel.unary_unary(_HEALTH_METHOD).future(b"", _PROBE_SECONDS)
            yield None
    strangers = [route for route, call in ended.items() if is_wrong_end(call)]
    yield (working or strangers or tunnels)[0].result()


def open_channel(invite: Invite) -> grpc.Channel:
    """A synchronous channel whose calls all show the invite's secret, as an operator's must."""
    with closing(_search(invite)) as search:
        while (route := next(search)) is None:
            time.sleep(0.02)
    bearer = grpc.access_token_call_credentials(invite.secret)
    return cast("grpc.Channel", _open(invite, route, grpc, bearer))


@asynccontextmanager
async def open_device_channel(invite: Invite) -> AsyncIterator[grpc.aio.Channel]:
    """An asynchronous channel with no secret of its own, so that devices may share it."""
    with closing(_search(invite)) as search:
        while (route := next(search)) is None:
            await asyncio.sleep(0.02)
    async with _open(invite, route, grpc.aio) as channel:
        yield channel


def is_final(error: grpc.RpcError) -> bool:
    """Trying again cannot help, until somebody mends the cause."""
    return error.code() in _REFUSALS or _is_too_large(error)


def is_revocation(error: grpc.RpcError) -> bool:
    """An operator has put this device out, or another in its place."""
    refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
    return refused and _REVOCATION.fullmatch(error.details() or "") is not None


def _is_too_large(error: grpc.RpcError) -> bool:
    return "larger than max" in (error.details() or "")


def is_wrong_end(error: grpc.RpcError) -> bool:
    """Something answered, and could not prove to be the coordinator."""
    return any(sign in (error.details() or "").lower() for sign in _WRONG_END)


def explain(error: grpc.RpcError, invite: Invite) -> FedmochaError:
    """A failed call in the user's terms."""
    code = error.code()
    details = "".join(c if is_printable(c) else " " for c in (error.details() or code.name)[:600])
    if code in _REFUSALS:
        return InputError(f"the coordinator refuses: {details}")
    if _is_too_large(error):
        return FedmochaError(f"a message is past the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
    if code not in _FAILURES:
        return FedmochaError(f"the call to {invite.place} failed: {details}")
    proxy = next(filter(None, map(proxy_for, invite.addresses)), None)
    causes = _WRONG_END | (_NO_TUNNEL if proxy and proxy.address else _NO_END)
    known = (text for sign, text in causes.items() if sign in details.lower())
    cause = next(known, "").format(name=invite.server_name)
    if not cause and invite.insecure and "failed to connect" in details:
        cause = "it hangs up: unless it runs with --insecure too, join it with an invite"
    place = invite.place + describe_proxy(invite)
    return FedmochaError(f"cannot reach the coordinator at {place}: {cause or details}")


def describe_proxy(invite: Invite) -> str:
    """What follows the coordinator's address in an error. It never shows a password."""
    proxy = next(filter(None, map(proxy_for, invite.addresses)), None)
    if proxy is None:
        return ""
    if proxy.address is None:
        return f" (the proxy in ${proxy.variable} is not used, since it is no http://HOST:PORT)"
    return f", directly or through the proxy {proxy.address} (${proxy.variable})"

"""gRPC channels to a coordinator, the options that both ends share, and what their errors mean."""

import ssl
from typing import Any

import grpc

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.limits import MAX_MESSAGE_BYTES
from fedmocha.protos.invite import Invite

TRAIN_METHOD = "/fedmocha.v1.Training/Train"
NAME_HEADER = "fedmocha-name-bin"
INVITE_HEADER = "fedmocha-invite"
ADMITTED_HEADER = "fedmocha-admitted"
KEEPALIVE_MS = 10_000

SHARED_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 2 * KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", 2 * KEEPALIVE_MS),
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
]

_REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
}
"""The coordinator's answer to what the user gave: asking again will not change it."""

_STRANGER = (
    "it is not the coordinator that made the invite, so nothing was sent: check the address, or "
    "ask for a new invite"
)
_NO_ROUTE = "there is no route to it: check the address, and this machine's network"
_SILENCE = "it does not answer: check the address and any firewall"
# What gRPC's own words for a failed connection contain, and what to do about each.
_WRONG_END = {
    "certificate has expired": "its certificate has expired by this machine's clock: check that",
    "certificate is not yet valid": "its certificate is not yet valid: check this machine's clock",
    "certificate_verify_failed": _STRANGER,
    "bad_signature": _STRANGER,
    "verification check failed": (
        "the name {name} is not in its certificate: the operator must --advertise a name that is, "
        "and make a new invite"
    ),
    "wrong_version_number": "it does not speak TLS: if it runs with --insecure, so must this",
}
_NO_END = {
    "refused": "nothing listens there: is it running, and is the port right?",
    "resolv": "the name is unknown: check its spelling, and this machine's network",
    "unreachable": _NO_ROUTE,
    "no route": _NO_ROUTE,
    "timed out": _SILENCE,
    "timeout": _SILENCE,
    "deadline": _SILENCE,
}


def _settings(invite: Invite) -> tuple[str, list[tuple[str, Any]]]:
    options = list(_CLIENT_OPTIONS)
    if invite.addresses[0].is_loopback:
        options.append(("grpc.enable_http_proxy", 0))
    if not invite.insecure:
        options.append(("grpc.default_authority", invite.server_name))
    scheme = "dns:///" if len(invite.addresses) == 1 else "ipv4:"
    return scheme + ",".join(map(str, invite.addresses)), options


def _trust(invite: Invite) -> grpc.ChannelCredentials:
    roots = "".join(map(ssl.DER_cert_to_PEM_cert, invite.authorities))
    return grpc.ssl_channel_credentials(roots.encode() or None)


def open_channel(invite: Invite) -> grpc.Channel:
    """A synchronous channel whose calls all show the invite's secret, as an operator's must."""
    target, options = _settings(invite)
    if invite.insecure:
        return grpc.insecure_channel(target, options)
    bearer = grpc.access_token_call_credentials(invite.secret)
    return grpc.secure_channel(
        target, grpc.composite_channel_credentials(_trust(invite), bearer), options
    )


def open_device_channel(invite: Invite) -> grpc.aio.Channel:
    """An asynchronous channel with no secret of its own, so that devices may share it."""
    target, options = _settings(invite)
    if invite.insecure:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, _trust(invite), options)


def is_final(error: grpc.RpcError) -> bool:
    """Trying again cannot help."""
    return error.code() in _REFUSALS or _is_too_large(error)


def _is_too_large(error: grpc.RpcError) -> bool:
    return "larger than max" in (error.details() or "")


def is_wrong_end(error: grpc.RpcError) -> bool:
    """Something answered, and could not prove to be the coordinator."""
    return any(sign in (error.details() or "").lower() for sign in _WRONG_END)


def explain(error: grpc.RpcError, invite: Invite) -> FedmochaError:
    """A failed call in the user's terms."""
    code = error.code()
    details = "".join(c if c.isprintable() else " " for c in (error.details() or code.name)[:600])
    if code in _REFUSALS:
        return InputError(f"the coordinator refuses: {details}")
    if _is_too_large(error):
        return FedmochaError(f"a message is past the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
    if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return FedmochaError(f"the call to {invite.place} failed: {details}")
    known = (text for sign, text in (_WRONG_END | _NO_END).items() if sign in details.lower())
    cause = next(known, "").format(name=invite.server_name)
    if not cause and invite.insecure and "failed to connect" in details:
        cause = "it hangs up: unless it runs with --insecure too, join it with an invite"
    return FedmochaError(f"cannot reach the coordinator at {invite.place}: {cause or details}")

"""The gRPC server: its port, its certificate and its services."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedmocha.coordinator.access.gate import Gate
from fedmocha.coordinator.serve.calls import OperatorGuard
from fedmocha.coordinator.serve.control import ControlService
from fedmocha.coordinator.serve.hub import PARTING_SECONDS, Hub
from fedmocha.coordinator.serve.training import TrainingService
from fedmocha.coordinator.watch.service import add_status_service
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.figures import count
from fedmocha.protos.address import Address
from fedmocha.protos.channel import SHARED_OPTIONS
from fedmocha.protos.v1 import control_pb2, control_pb2_grpc

_OPTIONS = [
    *SHARED_OPTIONS,
    # Otherwise a second coordinator would share the port, and get half of the devices.
    ("grpc.so_reuseport", 0),
    # Agents of the first release ping every 10 s.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Closes connections that carry no call, such as those of callers who were refused.
    ("grpc.max_connection_idle_ms", 120_000),
    # A fleet reconnects all at once, and from 1,000 waiting calls gRPC would cancel some.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]
_GRACE_SECONDS = 0.5
HEALTH_VARIABLE = "FEDMOCHA_HEALTH_LISTEN"
"""HOST:PORT for the health check alone, without TLS, which Kubernetes's probes do not speak."""
_log = logging.getLogger(__name__)


class Identity(Protocol):
    """How the coordinator proves itself to its devices."""

    server_name: str
    authorities: tuple[bytes, ...]

    def renewal(self) -> tuple[bytes, bytes] | None:
        """A key and its certificates in PEM: at the first call, and whenever they change."""


def credentials(
    identity: Identity, first: tuple[bytes, bytes] | None = None
) -> grpc.ServerCredentials:
    """gRPC asks for a renewal before each handshake, so that open streams are never disturbed."""

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        pair = identity.renewal()
        return None if pair is None else grpc.ssl_server_certificate_configuration([pair])

    initial = grpc.ssl_server_certificate_configuration([first]) if first else fetch()
    assert initial is not None
    return grpc.dynamic_ssl_server_credentials(initial, fetch)  # type: ignore[arg-type]


def _why_not(listen: Address) -> str:
    """gRPC says only that it failed, so ask the system."""
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        socket.create_server(listen, family=family).close()
    except OSError as error:
        return str(error.strerror).partition(" (")[0].lower()
    return "the port is in use"


def _bind(server: grpc.aio.Server, listen: Address, identity: Identity | None, setting: str) -> int:
    first = None if identity is None else identity.renewal()
    # gRPC binds every address of a name, but only of one that its own resolver knows.
    for place in dict.fromkeys(map(str, (listen, *listen.look_up()))):
        with suppress(RuntimeError):
            if identity is None:
                return server.add_insecure_port(place)
            return server.add_secure_port(place, credentials(identity, first))
    raise FedmochaError(
        f"cannot listen on {listen}: {_why_not(listen)}; give {setting} a free port, and "
        "an address of this machine or 0.0.0.0"
    )


def _health_server() -> list[grpc.aio.Server]:
    if not (text := os.environ.get(HEALTH_VARIABLE)):
        return []
    try:
        listen = Address.parse(text)
    except InputError as error:
        raise InputError(f"${HEALTH_VARIABLE}: {error}") from error
    # A check names a service, and says no more.
    options = dict(_OPTIONS) | {"grpc.max_receive_message_length": 1024}
    server = grpc.aio.server(options=list(options.items()))
    _bind(server, listen, None, f"${HEALTH_VARIABLE}")
    return [server]


class Server:
    """Holds its port from the start, and answers only within `serving`."""

    def __init__(self, listen: Address, identity: Identity | None, gate: Gate) -> None:
        self.gate, self.page_link = gate, ""
        self._insecure = identity is None
        guards = [] if identity is None else [OperatorGuard(gate)]
        self._server = grpc.aio.server(interceptors=guards, options=_OPTIONS)
        self.port = _bind(self._server, listen, identity, "--listen")

    @asynccontextmanager
    async def serving(self, hub: Hub, save: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        server, gate, insecure = self._server, self.gate, self._insecure
        control = ControlService(hub, gate, save, insecure=insecure)
        control_pb2_grpc.add_ControlServicer_to_server(control, server)
        checks = health.aio.HealthServicer()
        servers = [server, *_health_server()]
        for each in servers:
            health_pb2_grpc.add_HealthServicer_to_server(checks, each)
        owner = None if insecure else gate.owner_secret
        names = [
            TrainingService(hub, gate, insecure=insecure).add_to(server),
            add_status_service(server, hub.machine, self.page_link, owner),
            control_pb2.DESCRIPTOR.services_by_name["Control"].full_name,
        ]
        for name in names:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        everything = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(everything, server)
        for each in servers:
            await each.start()
        try:
            yield
        finally:
            if not hub.ended.done():
                hub.end()
            await checks.enter_graceful_shutdown()
            leaving = [stream.cut for stream in hub.streams.values() if stream.parted]
            if leaving and (late := (await asyncio.wait(leaving, timeout=PARTING_SECONDS + 1))[1]):
                _log.info("waiting for %s to leave: Ctrl-C ends it", count(len(late), "device"))
                await asyncio.wait(late)
            for stream in list(hub.streams.values()):
                hub.detach(stream, ConnectionError("it is stopping"))
            for each in servers:
                await each.stop(_GRACE_SECONDS)

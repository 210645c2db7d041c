"""The `Train` call: admitting a device, then carrying its messages until either side ends it."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import grpc

from fedmocha.coordinator.access.gate import Gate, host_of
from fedmocha.coordinator.access.registry import Refusal
from fedmocha.coordinator.serve.calls import (
    Context,
    NameInUse,
    OtherProtocol,
    abort,
    aborting,
    bearer,
)
from fedmocha.coordinator.serve.control import takes_part
from fedmocha.coordinator.serve.hub import Hub, Stream
from fedmocha.core.errors import FedmochaError, PeerError
from fedmocha.core.limits import check_device_name
from fedmocha.protocol.messages import PROTOCOL_VERSION
from fedmocha.protos import channel as wire
from fedmocha.protos.heartbeat import Writer

_log = logging.getLogger(__name__)


class TrainingService:
    def __init__(self, hub: Hub, gate: Gate, *, insecure: bool) -> None:
        self._hub = hub
        self._gate = gate
        self._insecure = insecure
        self._told_to_upgrade: set[str] = set()

    def add_to(self, server: grpc.aio.Server) -> str:
        # With no serializers: the codec works on the bytes, which are counted too.
        _, service, method = wire.TRAIN_METHOD.split("/")
        handlers: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(self._train)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        return service

    async def _train(self, _: object, context: Context) -> None:
        host = host_of(context.peer())
        async with aborting(context):
            stream = await self._admit(context, host)
        _log.info("%s connected from %s", stream.name, host)
        tasks: list[asyncio.Task[None]] = []
        try:
            # Before any read: an abort while these are under way would send them twice, and hang.
            with suppress(grpc.aio.BaseError):
                await context.send_initial_metadata([(wire.ADMITTED_HEADER, str(PROTOCOL_VERSION))])
            writer = Writer(context.write)
            works = self._read(stream, context), _write(stream, writer), _beat(stream, writer)
            tasks += map(asyncio.create_task, works)
            error = await asyncio.shield(stream.cut)
        finally:
            for task in tasks:
                task.cancel()
            self._hub.detach(stream)
            if not self._hub.ended.done():
                _log.info("%s disconnected", stream.name)
        if isinstance(error, PeerError):
            self._gate.refused(host, str(error), name=stream.name)
        if error is not None:
            await abort(context, error)

    async def _admit(self, context: Context, host: str) -> Stream:
        """Decided on the headers alone: nothing that a stranger sends is read."""
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        secret = bearer(headers.items())
        name = headers.get(wire.NAME_HEADER, b"").decode(errors="replace")
        hub, gate = self._hub, self._gate
        if self._insecure:
            check_device_name(name)
        elif await gate.admit_device(name, secret, headers.get(wire.INVITE_HEADER, ""), host):
            self._take_over(name)
        self._check_protocol(name, host, headers.get(wire.PROTOCOL_HEADER, "2 or earlier"))
        while (holder := hub.streams.get(name)) is not None:
            if await holder.answers():
                reason = (
                    f"a device called {name!r} is connected already: give this one its own --name"
                )
                gate.refused(host, reason, name=name)
                raise NameInUse(reason)
            hub.detach(holder, ConnectionError("another stream has taken this one's place"))
        if not self._insecure:
            # It may have been revoked while it waited.
            gate.registry.knows_device(name, secret)
        if hub.ended.done():
            raise FedmochaError("it is stopping")
        return hub.attach(name)

    def _check_protocol(self, name: str, host: str, version: str) -> None:
        """An agent of another version dials every few seconds, and is logged once."""
        if version == str(PROTOCOL_VERSION):
            self._told_to_upgrade.discard(name)
            return
        reason = (
            f"the agent speaks version {version[:20]} of the protocol and the coordinator version "
            f"{PROTOCOL_VERSION}: upgrade fedmocha until both have the same"
        )
        if name not in self._told_to_upgrade:
            self._told_to_upgrade.add(name)
            self._gate.refused(host, reason, name=name)
        raise OtherProtocol(reason)

    def _take_over(self, name: str) -> None:
        """A known name has a new credential, which only an invite made for that name can cause."""
        hub = self._hub
        if (holder := hub.streams.get(name)) is not None:
            hub.detach(holder, Refusal(f"the credential of {name!r} has been replaced"))
        if name in hub.machine.devices and not takes_part(hub.machine, name):
            hub.readmit(name)

    async def _read(self, stream: Stream, context: Context) -> None:
        try:
            with suppress(grpc.aio.BaseError):
                while (data := await context.read()) is not grpc.aio.EOF:
                    self._hub.receive(stream, data)
        except PeerError as error:
            if stream.name in self._hub.machine.devices:
                self._hub.machine.refuse(stream.name, str(error))
            stream.end(error)
        except MemoryError as error:
            self._hub.end(error)
        finally:
            stream.end()


async def _write(stream: Stream, writer: Writer) -> None:
    try:
        with suppress(grpc.aio.BaseError):
            while True:
                await writer.send([await stream.outbox.take()])
    finally:
        stream.end()


async def _beat(stream: Stream, writer: Writer) -> None:
    await stream.beating
    with suppress(grpc.aio.BaseError):
        await writer.beat()

"""One admitted stream, from Hello until it breaks or the coordinator says Goodbye."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from fedmocha.device_agent.machine import Agent
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.protocol.messages import Downlink, Goodbye, Uplink
from fedmocha.protos.codec import PING, decode_downlink, encode
from fedmocha.protos.heartbeat import HEARTBEAT, Writer
from fedmocha.protos.mailbox import Mailbox

Chore = Callable[[], list[Uplink]]
Compute = Callable[[Chore], Awaitable[list[Uplink]]]
"""Runs everything that touches an `Agent`, one piece at a time and in order."""


async def write(call: Any, frame: bytes) -> None:
    # The reader learns why the stream broke, and may have a Goodbye to hand over first.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.write(frame)


class _CappedMeter(ClockMeter):
    def __init__(self, most_seconds: float) -> None:
        super().__init__()
        self._most = most_seconds

    def limit(self, seconds: float) -> None:
        super().limit(min(self._most, seconds))


class Conversation:
    def __init__(self, agent: Agent, call: Any, compute: Compute, longest_solve: float) -> None:
        self._agent = agent
        self._call = call
        self._compute = compute
        self._longest_solve = longest_solve
        self._inbox: Mailbox[Downlink] = Mailbox()
        self._writer = Writer(partial(write, call))
        self._meter = ClockMeter()
        self._over = False

    async def hold(self, *, heartbeats: bool, greeted: bool) -> Goodbye:
        """Raises the call's error, or ConnectionError, where the stream ends without a Goodbye."""
        tasks: list[asyncio.Task[Any]] = []
        if heartbeats:
            # First, so that the coordinator hears one before a long message takes up the link.
            tasks.append(asyncio.create_task(self._writer.beat()))
        worker, reader = asyncio.create_task(self._work(greeted)), asyncio.create_task(self._read())
        tasks += worker, reader
        try:
            await asyncio.wait([worker, reader], return_when=asyncio.FIRST_EXCEPTION)
            if reader.done():
                reader.result()
            return worker.result()
        finally:
            self._over = True
            self._meter.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def send(self, messages: Iterable[Uplink]) -> None:
        await self._writer.send(map(encode, messages))

    async def _read(self) -> None:
        while (data := await self._call.read()) is not grpc.aio.EOF:
            if data == PING:
                await self._writer.send([PING])
            if data in (PING, HEARTBEAT):
                continue
            message = decode_downlink(data)
            self._inbox.put(type(message), message)
            if type(message) is Goodbye:
                self._meter.cancel()
                return
        raise ConnectionError("the coordinator closed the stream")

    async def _work(self, greeted: bool) -> Goodbye:
        if not greeted:
            await self.send(await self._compute(lambda: [self._agent.hello()]))
        while not isinstance(message := await self._inbox.take(), Goodbye):
            await self.send(await self._compute(partial(self._receive, message)))
        return message

    def _receive(self, message: Downlink) -> list[Uplink]:
        meter = self._meter = _CappedMeter(self._longest_solve)
        if self._over:
            meter.cancel()
        return self._agent.receive(message, meter)

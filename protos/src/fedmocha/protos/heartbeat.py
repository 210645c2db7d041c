"""Keeps a slow link from being taken for a dead one.

gRPC pings a peer that it has not heard from, and hangs up unless the answer comes in time. Whoever
sends a long message hears nothing, and its ping waits behind that message. So neither end of a
stream stays quiet for long: a link that works then always brings something, and is never pinged.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from fedmocha.protos.channel import KEEPALIVE_MS

HEARTBEAT = b""
"""A message of no kind. The coordinator sends them only to a device that has sent one."""


class Writer:
    """The sending side of a stream, on which gRPC allows one write at a time."""

    __slots__ = ("_turn", "_write", "_written_at")

    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._turn = asyncio.Lock()
        self._written_at = 0.0

    async def send(self, frames: Iterable[bytes]) -> None:
        async with self._turn:
            for frame in frames:
                await self._write(frame)
                self._written_at = time.monotonic()

    async def beat(self) -> None:
        """Send a heartbeat now, and another after each quiet spell."""
        while True:
            await self.send([HEARTBEAT])
            while (wait := self._written_at + KEEPALIVE_MS / 1000 - time.monotonic()) > 0:
                await asyncio.sleep(wait)

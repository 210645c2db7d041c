"""The state machine on an event loop: events go in, and its messages go to the open streams."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Any

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.scheduler import Sends, pairs
from fedmocha.core.errors import PeerError
from fedmocha.protocol.messages import Goodbye, Hello
from fedmocha.protos.channel import KEEPALIVE_MS
from fedmocha.protos.codec import PING, decode_uplink, encode
from fedmocha.protos.heartbeat import HEARTBEAT
from fedmocha.protos.mailbox import Mailbox

PING_SECONDS = 5.0
PARTING_SECONDS = 10.0
_LONGEST_PARTING = 600.0
_log = logging.getLogger(__name__)


class Stream:
    """One admitted call of `Train`, as the hub sees it."""

    __slots__ = ("answer", "beating", "cut", "heard_at", "name", "outbox", "parted")

    def __init__(self, name: str) -> None:
        loop = asyncio.get_running_loop()
        self.name = name
        self.outbox: Mailbox[bytes] = Mailbox()
        self.cut: asyncio.Future[Exception | None] = loop.create_future()
        """Ends the call, with an error for the device or without."""
        self.parted = False
        """It has been sent a Goodbye, and is only given time to save its model."""
        self.answer: asyncio.Future[None] | None = None
        self.beating: asyncio.Future[None] = loop.create_future()
        """The device has sent a heartbeat, and so expects them."""
        self.heard_at = loop.time()

    def end(self, error: Exception | None = None) -> None:
        if not self.cut.done():
            self.cut.set_result(error)

    async def answers(self) -> bool:
        """Whether a device is still at the other end, which TCP can take minutes to tell."""
        if self.answer is None or self.answer.done():
            self.answer = asyncio.get_running_loop().create_future()
            try:
                self.outbox.put(bytes, PING)
            except PeerError:
                return False
        answer = self.answer
        either: list[asyncio.Future[Any]] = [answer, self.cut]
        await asyncio.wait(either, timeout=PING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return answer.done()


class Hub:
    def __init__(self, machine: Coordinator) -> None:
        self.machine = machine
        self.streams: dict[str, Stream] = {}
        self.on_event: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """From then on the machine is left as it is. Holds the error, if one ended it."""
        self._wake_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def end(self, error: Exception | None = None) -> None:
        """Asked again, it stops waiting for the devices that are leaving."""
        if self.ended.done():
            for stream in self.streams.values():
                if stream.parted:
                    stream.end()
        elif error is None:
            self.ended.set_result(None)
        else:
            self.ended.set_exception(error)

    def attach(self, name: str) -> Stream:
        stream = self.streams[name] = Stream(name)
        return stream

    def detach(self, stream: Stream, error: Exception | None = None) -> None:
        stream.end(error)
        if self.streams.get(stream.name) is stream:
            del self.streams[stream.name]
            if stream.name in self.machine.devices:
                self._run(self.machine.disconnected, stream.name)

    def receive(self, stream: Stream, data: bytes) -> None:
        """Raises PeerError where the stream can no longer be trusted."""
        stream.heard_at = self._loop.time()
        if data == HEARTBEAT:
            if not stream.beating.done():
                stream.beating.set_result(None)
        elif data == PING:
            if stream.answer is not None and not stream.answer.done():
                stream.answer.set_result(None)
        elif not (stream.parted or stream.cut.done()):
            self.machine.traffic.up += len(data)
            message = decode_uplink(data)
            if type(message) is Hello and message.name != stream.name:
                raise PeerError(f"{stream.name!r} may speak only as itself")
            self._run(self.machine.receive, stream.name, message)

    def leave_out(self, name: str) -> None:
        self._run(self.machine.leave_out, name)

    def readmit(self, name: str) -> None:
        self._run(self.machine.readmit, name)

    def retrain(self) -> str:
        """Returns what it has to wait for, if anything, and raises why it cannot be done."""
        members = self.machine.members
        waits_for = members.shortfall() if members.continual else ""
        sends = self.machine.retrain(self._loop.time())
        self._run(lambda _: sends)
        return waits_for

    def tick(self) -> None:
        self._wake_at = math.inf
        self._run(self.machine.tick)

    def dismiss_all(self, goodbye: Goodbye) -> None:
        self._send([(name, goodbye) for name in self.streams])

    def _see_off(self, stream: Stream, latest: float) -> None:
        """A last model and a Goodbye may be far back on a slow link, so wait while it lives."""
        alive_until = stream.heard_at + 2 * KEEPALIVE_MS / 1000 if stream.beating.done() else 0.0
        if self.ended.done() and self._loop.time() < (until := min(alive_until, latest)):
            self._loop.call_at(until, self._see_off, stream, latest)
        else:
            stream.end()

    def _run(self, event: Callable[..., Sends], *arguments: object) -> None:
        if self.ended.done():
            return
        try:
            self._send(event(*arguments, self._loop.time()))
            self.on_event()
        except Exception as error:
            # A fault of the job or of this program. gRPC would swallow it and serve on.
            self.end(error)
            return
        if (wake_at := self.machine.wake_at) != self._wake_at:
            self._wake_at = wake_at
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None if wake_at == math.inf else self._loop.call_at(wake_at, self.tick)

    def _send(self, sends: Sends) -> None:
        traffic = self.machine.traffic
        for name, message in pairs(sends):
            stream = self.streams.get(name)
            if stream is None or stream.parted or stream.cut.done():
                continue
            data = encode(message)
            traffic.down += len(data)
            try:
                stream.outbox.put(type(message), data)
            except PeerError:
                _log.warning("%s has stopped reading its stream", name)
                stream.end(ConnectionError("this device fell too far behind"))
            if type(message) is Goodbye:
                stream.parted = True
                if message.exit_status:
                    _log.warning("sent %s away: %s", name, message.reason)
                latest = self._loop.time() + _LONGEST_PARTING
                self._loop.call_later(PARTING_SECONDS, self._see_off, stream, latest)

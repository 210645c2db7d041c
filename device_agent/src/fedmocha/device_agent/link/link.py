"""Dialling the coordinator, again and again, until it says Goodbye or refuses for good."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import grpc

from fedmocha.core.errors import EXIT_BAD_INPUT, EXIT_DONE, FedmochaError, InputError
from fedmocha.device_agent.link.conversation import Compute, Conversation, write
from fedmocha.device_agent.link.setbacks import LONGEST_PAUSE, GaveUp, Revoked
from fedmocha.device_agent.machine import Agent
from fedmocha.protocol.messages import PROTOCOL_VERSION, Goodbye, Uplink
from fedmocha.protos import channel as wire
from fedmocha.protos.codec import encode
from fedmocha.protos.invite import Invite

_FIRST_PAUSE = 0.1
_LONGEST_REDIAL = 3.0
_log = logging.getLogger(__name__)

Dial = Callable[[Invite], AbstractAsyncContextManager[grpc.aio.Channel]]


def check_parting(goodbye: Goodbye) -> None:
    """Raise the coordinator's reason, unless it sent the device away with its work done."""
    if goodbye.exit_status != EXIT_DONE:
        kind = InputError if goodbye.exit_status == EXIT_BAD_INPUT else FedmochaError
        raise kind(f"the coordinator says: {goodbye.reason[:2000]}")


def _code_of(error: Exception) -> grpc.StatusCode | None:
    return error.code() if isinstance(error, grpc.aio.AioRpcError) else None


class _OlderCoordinator(ConnectionError):
    pass


def _awaits_upgrade(error: Exception) -> bool:
    """That may take weeks, and an older coordinator logs each attempt."""
    is_refused = _code_of(error) == grpc.StatusCode.FAILED_PRECONDITION
    return is_refused or isinstance(error, _OlderCoordinator)


class Dialler:
    """A subclass that has something to store does so in `admitted` and `leaving`."""

    def __init__(
        self,
        agent: Agent,
        invite: Invite,
        secret: str,
        compute: Compute,
        *,
        longest_solve: float = math.inf,
        known: bool = True,
    ) -> None:
        """`known`: this coordinator has been met before, so a stranger in its place will pass."""
        self._longest_solve = longest_solve
        self._agent = agent
        self._invite = invite
        self._compute = compute
        self._known = known
        self.situation = f"the coordinator has not answered at {invite.place}"
        self.lost_at = 0.0
        """When its last stream ended; infinite while it has one."""
        self._eager = True
        """The Hello goes with the call, which saves a round trip. But gRPC may report a write that
        fails in place of the refusal behind it, so the attempt after a refusal waits its turn."""
        self._conversation: Conversation | None = None
        self._served_at: float | None = None
        """The end of the last stream that was of use, or else when dialling began."""
        self._headers: list[tuple[str, str | bytes]] = [(wire.NAME_HEADER, agent.name.encode())]
        self._headers.append((wire.PROTOCOL_HEADER, str(PROTOCOL_VERSION)))
        if not invite.insecure:
            self._headers.append(("authorization", f"Bearer {secret}"))
            self._headers.append((wire.INVITE_HEADER, invite.secret))

    def dial(self, invite: Invite) -> AbstractAsyncContextManager[grpc.aio.Channel]:
        return wire.open_device_channel(invite)

    def called(self) -> None:
        """The call is on its way, and its answer is three round trips off."""

    async def admitted(self) -> None:
        """The coordinator has accepted this device."""

    async def leaving(self) -> None:
        """The coordinator has said Goodbye, and waits for the stream to close."""

    async def send(self, messages: list[Uplink]) -> None:
        """Does nothing between streams: the next one's Hello tells the same."""
        if self._conversation is not None:
            await self._conversation.send(messages)

    def time_left(self, give_up_after: float) -> float:
        self._served_at = self._served_at or time.monotonic()
        return self._served_at + give_up_after - time.monotonic()

    async def run(self, dial: Dial | None = None, give_up_after: float = math.inf) -> Goodbye:
        """Each attempt dials anew, since gRPC waits minutes to look an unknown name up again.

        `dial` is for devices that share a channel on loopback, and so need no heartbeats.
        """
        alone, dial = dial is None, dial or self.dial
        pause, said = _FIRST_PAUSE, ""
        while True:
            self._conversation, eager = None, self._eager
            try:
                left = self.time_left(give_up_after)
                patience = asyncio.timeout(None if left == math.inf else left)
                async with patience, dial(self._invite) as channel:
                    return await self._attempt(channel, patience, alone)
            except (grpc.aio.AioRpcError, ConnectionError, TimeoutError) as error:
                code = _code_of(error)
                if self._conversation is None and code == grpc.StatusCode.INTERNAL and eager:
                    continue
                self._eager |= code == grpc.StatusCode.UNAVAILABLE  # That is no refusal.
                trouble = self._diagnose(error)
                longest = LONGEST_PAUSE if _awaits_upgrade(error) else _LONGEST_REDIAL
                if isinstance(error, TimeoutError):
                    trouble = said or trouble
            self.situation = trouble
            if self._conversation is not None:
                pause, said, self._served_at = _FIRST_PAUSE, "", time.monotonic()
                _log.warning("lost the coordinator, and will reconnect: %s", trouble)
            elif self.time_left(give_up_after) <= 0:
                raise GaveUp(f"gave up after {give_up_after:g} s: {trouble}")
            elif trouble != said:
                said = trouble
                _log.warning("%s (trying again until it answers)", trouble)
            await asyncio.sleep(
                min(random.uniform(pause / 2, pause), self.time_left(give_up_after))
            )
            pause = min(2 * pause, longest)

    def _diagnose(self, error: Exception) -> str:
        """Raises what waiting cannot cure."""
        invite = self._invite
        if not isinstance(error, grpc.aio.AioRpcError):
            place = invite.place + wire.describe_proxy(invite)
            return str(error) or f"the coordinator does not answer at {place}"
        explained = wire.explain(error, invite)
        if wire.is_revocation(error):
            raise Revoked(explained) from error
        # Of several addresses, one may well be another machine's on this device's own network.
        mistaken = wire.is_wrong_end(error) and not self._known and len(invite.addresses) == 1
        if mistaken or wire.is_final(error):
            raise explained from error
        return str(explained) if self._conversation is None else error.details() or "no reason"

    async def _attempt(
        self, channel: grpc.aio.Channel, patience: asyncio.Timeout, alone: bool
    ) -> Goodbye:
        eager, self._eager = self._eager, False
        hello = await self._compute(lambda: [self._agent.hello()]) if eager else []
        call: Any = channel.stream_stream(wire.TRAIN_METHOD)(metadata=self._headers)
        began = time.monotonic()
        try:
            self.called()
            for message in hello:
                await write(call, encode(message))
            headers = await call.initial_metadata()
            if wire.ADMITTED_HEADER not in headers:
                await call.read()
                raise ConnectionError(f"what answers at {self._invite.place} is no coordinator")
            if headers[wire.ADMITTED_HEADER] != str(PROTOCOL_VERSION):
                raise _OlderCoordinator(
                    f"the coordinator speaks version 2 or earlier of the protocol and this agent "
                    f"version {PROTOCOL_VERSION}: upgrade fedmocha on the coordinator"
                )
            patience.reschedule(None)
            self._eager, self.lost_at = True, math.inf
            self._known, self.situation = True, "it is connected, and the fleet has none yet"
            await self.admitted()
            self._conversation = Conversation(self._agent, call, self._compute, self._longest_solve)
            goodbye = await self._conversation.hold(heartbeats=alone, greeted=eager)
            await self.leaving()
            return goodbye
        finally:
            call.cancel()
            self.lost_at = min(self.lost_at, time.monotonic())
            if self._conversation is not None and time.monotonic() - began > LONGEST_PAUSE:
                self._served_at = time.monotonic()

"""One device at work on its state folder. It touches no signal, and no thread but its own."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from fedmocha.core import forks
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.figures import count
from fedmocha.core.token_bucket import TokenBucket
from fedmocha.data.table import Table
from fedmocha.device_agent.link import credential, relay
from fedmocha.device_agent.link.conversation import Chore
from fedmocha.device_agent.link.link import Dialler, check_parting
from fedmocha.device_agent.link.setbacks import GaveUp, Order, Setbacks
from fedmocha.device_agent.link.state import MODEL_FILE, save_state
from fedmocha.device_agent.machine import Agent
from fedmocha.protocol.messages import Goodbye, Uplink
from fedmocha.protos.invite import Invite
from fedmocha.storage.autosave import Autosave, Write
from fedmocha.storage.model_file import write_model
from fedmocha.tables.pieces import Appended

_POLL_SECONDS = 0.5
_READING_SHARE = 0.2  # Of the time, at most.
_SECONDS_BETWEEN_LINES = 60.0
_PROBATION_SECONDS = 5.0
_SECONDS_TO_REACH = 10.0  # A device that has just woken may have no network yet.
_log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Source(Protocol):
    def poll(self) -> Table | Appended | None:
        """All of the rows, if they have changed."""


class Daemon(Dialler):
    def __init__(
        self,
        agent: Agent,
        source: Source,
        invite: Invite,
        state: Path,
        longest_solve: float,
    ) -> None:
        secret = "" if invite.insecure else credential.secret_for(invite, state)
        known = credential.has_met(invite, state)
        super().__init__(
            agent, invite, secret, self._in_thread, longest_solve=longest_solve, known=known
        )
        self._source, self._state = source, state
        self._thread = forks.Workers(1)
        self._holder = agent.holder
        self._finisher = forks.Workers(1)
        """Where a holder that fits its model in secret does so."""
        # A stale checkpoint costs a few rounds, and flash memory wears out.
        self._checkpoints = Autosave(lambda: agent.revision, self._checkpoint, burst=1, period=30.0)
        self._models = Autosave(lambda: self._published, self._model, burst=8, period=2.0)
        self.model, self.ended = agent.model, False
        self._published = 0
        """The revision of that model."""
        self._changed = threading.Condition()
        self._pokes = self._answered = 0
        """How often the source was said to have changed, and how often by the last look at it."""
        self._visits_wanted = self._visits_begun = self._visits_over = 0
        self.last_fit: Future[None] | None = None
        """Is done once the model of the last visit is the `model`."""
        self._caught_up, self._stopping = agent.model is not None, False
        self._lines, self._took = TokenBucket(8, _SECONDS_BETWEEN_LINES), 0.0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken, self._stopped = asyncio.Event(), asyncio.Event()
        self._setback: Exception | None = None
        """The failure that it is waiting out just now."""
        self._announcement: asyncio.TimerHandle | None = None
        """Logs that it is connected."""

    def poke(self) -> None:
        """The source has new rows. From any thread, as are the next two."""
        with self._changed:
            self._pokes += 1

    def stop(self) -> None:
        self._stopping = True
        if self._loop:
            self._loop.call_soon_threadsafe(self._stopped.set)
        self._wake()

    def wait_for_model(self, timeout: float | None) -> None:
        """Raises the failure that keeps the model from coming, if there is one."""
        with self._changed:
            pokes, revision = self._pokes, self._holder.model_revision
            self._wake()

            def arrived() -> bool:
                # While rows never stop coming, the second model from now has had those so far.
                fresh = self._caught_up or self._published > revision + 1
                return self.ended or (self._answered >= pokes and fresh and self.model is not None)

            self._changed.wait_for(lambda: arrived() or self._setback, timeout)
            if self._setback and not arrived():
                raise self._setback.with_traceback(None)

    def visit(self, timeout: float | None) -> str | None:
        """Until the coordinator has no more for the device to do. Returns the fleet's situation, or
        None if the device has ended."""
        began = time.monotonic()
        with self._changed:
            self._visits_wanted = wanted = self._visits_wanted + 1
            self._wake()
            while not self.ended:
                if self._visits_over >= wanted:
                    return self._agent.last_visit.situation
                if self._setback:
                    raise self._setback.with_traceback(None)
                now = time.monotonic()
                is_late = timeout is not None and now - began >= timeout
                out_of_reach = now - max(began, self.lost_at) >= _SECONDS_TO_REACH
                if self.lost_at < math.inf and (is_late or out_of_reach):
                    raise FedmochaError(self.situation)
                if is_late:
                    raise TimeoutError(f"the device has not finished its work in {timeout:g} s")
                self._changed.wait(_POLL_SECONDS / 5)
        return None

    def rows(self) -> Table | None:
        """All that the source has had so far. It waits for the step that is being computed."""
        with self._changed:
            self._pokes = pokes = self._pokes + 1
            self._wake()
            self._changed.wait_for(lambda: self.ended or self._answered >= pokes or self._setback)
        return self._holder.rows()

    def _wake(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._woken.set)

    async def serve(self, give_up_after: float) -> Goodbye | None:
        """None where it was stopped."""
        self._loop = asyncio.get_running_loop()
        try:
            return await self._serve(give_up_after)
        finally:
            self._thread.shutdown(wait=False)
            self._finisher.shutdown(wait=False)
            with self._changed:
                self.ended = True
                self._changed.notify_all()

    async def _serve(self, give_up_after: float) -> Goodbye | None:
        if not await self._outlast(self._get_ready):
            return None
        link = asyncio.create_task(
            self._outlast(partial(self._take_part, give_up_after), give_up_after)
        )
        watch = asyncio.create_task(self._outlast(self._follow_rows))
        async with self._checkpoints.running(), self._models.running():
            await asyncio.wait([link, watch], return_when=asyncio.FIRST_COMPLETED)
            link.cancel()
            watch.cancel()
            await asyncio.wait([link, watch])
            await asyncio.wrap_future(self._finisher.submit(lambda: None))
        if not watch.cancelled():
            watch.result()
        return None if link.cancelled() else link.result()

    async def _outlast(
        self, work: Callable[[], Awaitable[Result]], give_up_after: float = math.inf
    ) -> Result | None:
        """Once the device has had a model, only an order ends it, and work that fails in any other
        way is begun again. None where it was stopped meanwhile."""
        setbacks = Setbacks()
        while True:
            try:
                return await work()
            except Exception as error:
                has_had_model = self.model is not None or (self._state / MODEL_FILE).exists()
                if isinstance(error, Order) or not has_had_model:
                    raise
                setback, pause = error, setbacks.pause_after(error)
            if give_up_after < math.inf and (left := self.time_left(give_up_after)) < pause:
                await self._sit_out(setback, left)
                if not self._stopping:
                    raise GaveUp(f"gave up after {give_up_after:g} s: {setback}") from setback
            await self._sit_out(setback, pause)
            if self._stopping:
                return None

    async def _sit_out(self, setback: Exception, seconds: float) -> None:
        with self._changed:
            self._setback = setback
            self._changed.notify_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self._stopping else seconds):
                await self._stopped.wait()
        with self._changed:
            self._setback = None

    async def _get_ready(self) -> bool:
        # It holds the salt of the rows' version, which must not change with a restart.
        await self._checkpoints.flush()
        await self._in_thread(self._look)
        self._report_rows()
        return True

    async def _take_part(self, give_up_after: float) -> Goodbye:
        try:
            check_parting(goodbye := await self.run(give_up_after=give_up_after))
        finally:
            if self._announcement:
                self._announcement.cancel()
        return goodbye

    def dial(self, invite: Invite) -> AbstractAsyncContextManager[Any]:
        return relay.open_channel(invite)

    def called(self) -> None:
        self._thread.submit(self._holder.warm_up)

    async def admitted(self) -> None:
        # One that was sent away may be so again at once, and the log has the cause already.
        sent_away = self._announcement is not None and self._announcement.cancelled()
        line = "connected to %s as %s", self._invite.place, self._agent.name
        later = asyncio.get_running_loop().call_later
        self._announcement = later(_PROBATION_SECONDS if sent_away else 0, _log.info, *line)
        if not self._invite.insecure:
            await asyncio.to_thread(credential.remember, self._invite, self._state)

    async def leaving(self) -> None:
        if not self._holder.fits_in_secret:
            with suppress(FedmochaError):  # It is written again later.
                await self._models.flush()

    async def _in_thread(self, work: Chore) -> list[Uplink]:
        def noticed() -> list[Uplink]:
            pokes, revision = self._pokes, self._holder.model_revision
            messages = work()
            looked = work == self._look
            if self._agent.visit is None and self._visits_over < self._visits_begun:
                self._end_visits()
            if looked or self._holder.model_revision != revision:
                holder = self._holder
                publish = partial(
                    self._publish, holder.model_revision, holder.caught_up, pokes, looked
                )
                if self._holder.fits_in_secret:
                    self._finisher.submit(publish)
                else:
                    publish()
            return messages

        messages = await asyncio.get_running_loop().run_in_executor(self._thread, noticed)
        self._checkpoints.poke()
        return messages

    def _end_visits(self) -> None:
        """At once, or the coordinator could time a secret fit by when the device leaves."""
        self.last_fit = self._finisher.submit(lambda: None)
        with self._changed:
            self._visits_over = self._visits_begun
            self._changed.notify_all()

    def _publish(self, revision: int, caught_up: bool, pokes: int, looked: bool) -> None:
        """Hand the agent's model to the program and to the disk."""
        model = self._agent.model
        with self._changed:
            stale = self._answered < pokes or revision > 0
            self._caught_up = caught_up or (self._caught_up and not stale)
            self.model, self._published = model, revision
            self._answered = pokes if looked else self._answered
            self._changed.notify_all()
        if self._loop:
            self._loop.call_soon_threadsafe(self._models.poke)

    def _checkpoint(self) -> Write:
        def write() -> None:
            snapshot = self._thread.submit(self._holder.snapshot).result()
            with forks.deferred():
                save_state(self._state, snapshot)

        return write

    def _model(self) -> Write:
        @forks.deferred()
        def write() -> None:
            if self._published and self.model is not None:
                write_model(self._state / MODEL_FILE, self.model)
                # Rows that come every second would fill the log.
                level = logging.DEBUG if self._lines.wait(time.monotonic()) else logging.INFO
                self._lines.spend(time.monotonic(), level == logging.INFO)
                _log.log(level, "wrote %s", self._state / MODEL_FILE)

        return write

    def _look(self) -> list[Uplink]:
        wanted = self._visits_wanted
        messages = self._holder.refresh(self._read_rows)
        if wanted > self._visits_begun:
            self._visits_begun = wanted
            messages += self._agent.begin_visit()
        return messages

    def _read_rows(self) -> list[Uplink]:
        start = time.thread_time()
        try:
            if (table := self._source.poll()) is None:
                return []
            _log.debug("the rows have changed, and are %s", count(len(table), "row"))
            return self._agent.replace_table(table)
        except InputError as error:
            return self._agent.cannot_read(error)
        finally:
            self._took = time.thread_time() - start

    async def _follow_rows(self) -> None:
        pause = _POLL_SECONDS
        while not self._stopping:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._woken.wait()
            self._woken.clear()
            if not self._stopping:
                await self.send(await self._in_thread(self._look))
                pause = max(_POLL_SECONDS, self._took / _READING_SHARE)

    def _report_rows(self) -> None:
        if self._holder.held_back:
            _log.warning(
                "the device has fewer rows than `min_rows=`, so nothing derived from them is sent; "
                "it still gets the fleet's model, and refines it here"
            )

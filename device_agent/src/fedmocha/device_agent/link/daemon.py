"""One device as a long-lived process on its state folder."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.core.figures import count
from fedmocha.core.messages import Goodbye, Uplink
from fedmocha.core.signals import on_stop_signal
from fedmocha.core.snapshot import Snapshot
from fedmocha.device_agent.link import credential
from fedmocha.device_agent.link.conversation import Chore
from fedmocha.device_agent.link.link import Dialler
from fedmocha.device_agent.link.source import Source
from fedmocha.device_agent.machine import Agent
from fedmocha.protos.invite import Invite
from fedmocha.storage.archive import read_archive, write_archive
from fedmocha.storage.autosave import Autosave, Write
from fedmocha.storage.model_file import write_model

STATE_FILE = "state.npz"
MODEL_FILE = "model.npz"
_FORMAT = ("device state", 2)
_log = logging.getLogger(__name__)


def saved_state(state: Path) -> Snapshot | None:
    path = state / STATE_FILE
    return read_archive(path, *_FORMAT) if path.exists() else None


class Daemon(Dialler):
    def __init__(
        self, agent: Agent, source: Source, invite: Invite, state: Path, longest_solve: float
    ) -> None:
        secret = "" if invite.insecure else credential.secret_for(invite, state)
        known = credential.has_met(invite, state)
        super().__init__(
            agent, invite, secret, self._in_thread, longest_solve=longest_solve, known=known
        )
        self._source = source
        self._state = state
        self._thread = ThreadPoolExecutor(1)
        # A stale checkpoint costs a few rounds, and flash memory wears out.
        self._checkpoints = Autosave(lambda: agent.revision, self._checkpoint, burst=1, period=30.0)
        self._models = Autosave(lambda: agent.model_revision, self._model, burst=8, period=5.0)

    async def serve(self, give_up_after: float) -> Goodbye | None:
        """None where a signal ended it."""
        self._report_rows()
        # It holds the salt of the rows' version, which must not change with a restart.
        await self._checkpoints.flush()
        link = asyncio.create_task(self.run(give_up_after=give_up_after))
        watch = asyncio.create_task(self._follow_rows())
        with self._thread, on_stop_signal(link.cancel):
            async with self._checkpoints.running(), self._models.running():
                await asyncio.wait([link, watch], return_when=asyncio.FIRST_COMPLETED)
                link.cancel()
                watch.cancel()
                await asyncio.wait([link, watch])
        if not watch.cancelled():
            watch.result()
        return None if link.cancelled() else link.result()

    async def admitted(self) -> None:
        _log.info("connected to %s as %s", self._invite.place, self._agent.name)
        if not self._invite.insecure:
            await asyncio.to_thread(credential.remember, self._invite, self._state)

    async def leaving(self) -> None:
        await self._models.flush()

    async def _in_thread(self, work: Chore) -> list[Uplink]:
        messages = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        self._checkpoints.poke()
        self._models.poke()
        return messages

    def _checkpoint(self) -> Write:
        def write() -> None:
            snapshot = self._thread.submit(self._agent.snapshot).result()
            write_archive(self._state / STATE_FILE, *_FORMAT, snapshot, private=True)

        return write

    def _model(self) -> Write:
        def write() -> None:
            if (model := self._thread.submit(lambda: self._agent.model).result()) is not None:
                write_model(self._state / MODEL_FILE, model)
                _log.info("wrote %s", self._state / MODEL_FILE)

        return write

    async def _follow_rows(self) -> None:
        async for table in self._source.changes():
            try:
                messages = await self._in_thread(partial(self._agent.replace_table, table))
            except InputError as error:
                _log.warning("keeping the rows as they were: %s", error)
                continue
            _log.info("%s has changed, and has %s", self._source.path, count(len(table), "row"))
            self._report_rows()
            await self.send(messages)

    def _report_rows(self) -> None:
        if self._agent.held_back:
            _log.warning(
                "%s has fewer rows than `min_rows=`, so nothing derived from them is sent; the "
                "device still gets the fleet's model, and refines it here",
                self._source.path,
            )

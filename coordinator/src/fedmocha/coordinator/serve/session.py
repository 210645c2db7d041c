"""One spell of serving, from the first connection to the last write."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.serve.hub import Hub
from fedmocha.coordinator.serve.server import Server
from fedmocha.core.errors import FedmochaError
from fedmocha.core.signals import on_stop_signal
from fedmocha.protocol.messages import Goodbye
from fedmocha.protos.address import Address
from fedmocha.storage.autosave import Autosave, Write

_WRITE_EVERY = 2.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Display:
    """How the operator watches."""

    page: tuple[Address, ...] = ()
    """The page is served at the first of these that is free."""
    progress: Callable[[Coordinator], None] = lambda _: None


class Session:
    def __init__(
        self, machine: Coordinator, server: Server, prepare: Callable[[], Write], display: Display
    ) -> None:
        self.hub = Hub(machine)
        self.hub.on_event = self._notice
        self._machine = machine
        self._server = server
        self._display = display
        self._autosave = Autosave(lambda: machine.revision, prepare, burst=1, period=_WRITE_EVERY)
        self._finished = asyncio.Event()

    def _notice(self) -> None:
        if self._machine.phase != "finished":
            self._finished.clear()
        elif not self._finished.is_set():
            self._finished.set()
            self._autosave.poke(urgent=True)
        self._autosave.poke()
        self._display.progress(self._machine)

    def start(self, work: Coroutine[None, None, None]) -> None:
        """Do this meanwhile. If it fails, the session does."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self.hub.end(error)

        task = asyncio.create_task(guarded())
        self.hub.ended.add_done_callback(lambda _: task.cancel())

    async def end_when_done(self) -> None:
        await self._finished.wait()
        self.hub.dismiss_all(Goodbye("training is over", 0))
        self.hub.end()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serves until the hub ends, which the block may arrange. An error skips the last write."""
        async with AsyncExitStack() as stack:
            stack.enter_context(on_stop_signal(self.hub.end))
            await self._open_page(stack)
            await stack.enter_async_context(self._server.serving(self.hub, self._autosave.flush))
            # Innermost, so that the state is saved before anything waits for a slow device.
            await stack.enter_async_context(self._autosave.running())
            self.hub.tick()
            yield
            await self.hub.ended

    async def _open_page(self, stack: AsyncExitStack) -> None:
        addresses = self._display.page
        if not addresses:
            return
        try:
            from fedmocha.coordinator.watch.page import serve_page
        except ModuleNotFoundError as error:
            _log.warning("no live page without %s: install the `dashboard` extra", error.name)
            return
        gate = self._server.gate
        for address in addresses:
            try:
                page = serve_page(self._machine, *address, gate.may_watch)
                link = await stack.enter_async_context(page)
            except OSError as error:
                if address is addresses[-1]:
                    raise FedmochaError(
                        f"cannot serve the page on {address}: {error.strerror}; give --page "
                        "another HOST:PORT, or `off`"
                    ) from error
            else:
                # Not logged, since the link holds a secret.
                self._server.page_link = link(gate.page_secret)
                print(f"Live page: {self._server.page_link}", flush=True)
                return

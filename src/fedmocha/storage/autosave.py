"""Keeping files current without holding up an event loop or wearing out a disk."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from fedmocha.core.errors import FedmochaError
from fedmocha.core.memory import memory_explained
from fedmocha.core.token_bucket import TokenBucket

_log = logging.getLogger(__name__)
_MOST_OF_THE_TIME = 0.05

Write = Callable[[], None]


class Autosave:
    """Whenever `revision` has changed, calls `prepare` on the loop and its result in a thread."""

    def __init__(
        self,
        revision: Callable[[], object],
        prepare: Callable[[], Write],
        burst: int,
        period: float,
    ) -> None:
        self._revision = revision
        self._prepare = prepare
        self._allowance = TokenBucket(burst, period)
        self._period = period
        self._written: object = None
        self._poked = asyncio.Event()
        self._urgent = asyncio.Event()
        # One thread, so that a write which was abandoned still ends before the next begins.
        self._thread = ThreadPoolExecutor(1)

    def poke(self, *, urgent: bool = False) -> None:
        """Something may have changed."""
        self._poked.set()
        if urgent:
            self._urgent.set()

    async def flush(self) -> None:
        """Write now, if there is anything new."""
        revision = self._revision()
        if revision != self._written:
            with memory_explained():
                await asyncio.get_running_loop().run_in_executor(self._thread, self._prepare())
            self._written = revision

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A write that fails meanwhile is logged and tried again. The last one raises."""
        task = asyncio.create_task(self._keep())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        await self.flush()

    async def _keep(self) -> None:
        trouble, took = None, 0.0
        while True:
            await self._poked.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._allowance.wait(time.monotonic())):
                    await self._urgent.wait()
            self._poked.clear()
            self._urgent.clear()
            if self._revision() == self._written:
                continue
            start = time.monotonic()
            try:
                await self.flush()
                if trouble is not None:
                    _log.info("writing works again")
                trouble = None
            except Exception as error:
                if trouble != str(error):
                    line = "%s; the last good copy is intact, and work goes on"
                    _log.error(line, error, exc_info=not isinstance(error, FedmochaError))
                trouble = str(error)
                self.poke()
            # A large state is written more rarely. One slow write may be only a hiccup of the disk.
            before, took = took, time.monotonic() - start
            rest = min(before, took) / _MOST_OF_THE_TIME
            self._allowance.spend(start, max(1.0, rest / self._period))

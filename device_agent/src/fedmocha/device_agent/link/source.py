"""A device's file of rows, which may be rewritten while the agent runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.core.table import Table

_POLL_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Source:
    def __init__(self, path: Path, read: Callable[[Path], Table]) -> None:
        self.path = path
        self._read = read
        self._taken: tuple[int, ...] | None = None

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            found = self.path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def read(self) -> Table:
        self._taken = self._stamp()
        return self._read(self.path)

    async def changes(self) -> AsyncIterator[Table]:
        """Each new version that has stood still for a moment, and can be read whole."""
        last = self._taken
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, last = last, self._stamp()
            if last != before or last == self._taken:
                continue
            try:
                table = await asyncio.to_thread(self.read)
            except InputError as error:
                _log.warning("keeping the rows as they were: %s", error)
            else:
                if self._stamp() == self._taken:
                    yield table

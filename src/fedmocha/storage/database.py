"""An SQLite file in a device's state folder, which a program that forks may have open."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedmocha.core import forks
from fedmocha.core.errors import InputError

_PATIENCE_SECONDS = 30.0
_CACHED_PAGES = 32  # Rows are written once and seldom read, so more would only take memory.


class Database(forks.Watcher):
    """The file is made and opened when it is first used. Not for two threads at once."""

    def __init__(self, path: Path, version: int, *, settings: str, tables: str) -> None:
        """The script of `settings` is run on each connection, and that of `tables` on a file that
        is new or of an earlier version."""
        self.path, self._version = path.absolute(), version
        self._settings, self._tables = settings, tables
        self._connection: sqlite3.Connection | None = None
        forks.watch(self)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with forks.deferred():
            self._connection = self._connection or self._connect()
            with self._connection:
                yield self._connection

    def before_fork(self) -> None:
        """SQLite forbids a child to use or to close a connection, so it inherits none."""
        self._disconnect()

    @forks.deferred()
    def close(self) -> None:
        self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.path.touch(0o600)
        with ExitStack() as stack:
            db = sqlite3.connect(self.path, timeout=_PATIENCE_SECONDS, check_same_thread=False)
            stack.callback(db.close)
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > self._version:
                raise InputError(
                    f"{self.path} has format version {version}, and this fedmocha reads up to "
                    f"version {self._version}: upgrade fedmocha"
                )
            db.executescript(
                f"{self._settings} PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON;"
                f"PRAGMA cache_size = {_CACHED_PAGES};"
            )
            if version < self._version:
                db.executescript(
                    f"BEGIN IMMEDIATE; {self._tables} "
                    f"PRAGMA user_version = {self._version}; COMMIT;"
                )
            stack.pop_all()
        return db

"""`rows.db`: the rows that a program has given to its `Device`, batch by batch."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmocha.core.errors import FedmochaError
from fedmocha.data.row_hashes import NO_HASHES, RowHashes
from fedmocha.data.table import Table
from fedmocha.storage.atomic import sync_folder
from fedmocha.storage.database import Database
from fedmocha.storage.packed_table import pack, unpack

JOURNAL_FILE = "rows.db"
_VERSION = 2
# Version 2 only adds tables, so this also migrates.
_TABLES = """
    CREATE TABLE IF NOT EXISTS batches (header TEXT, arrays BLOB);
    CREATE TABLE IF NOT EXISTS dropped (rows INTEGER, marks BLOB);
    CREATE TABLE IF NOT EXISTS erasures (id INTEGER PRIMARY KEY);
"""


class Dropped(NamedTuple):
    """The rows before the stored ones, which `max_rows` has pushed out."""

    rows: int = 0
    marks: RowHashes = NO_HASHES
    """The hashes of some, by which a replay is known."""


class Erased(Exception):
    """The rows have been erased since they were read."""


class Journal:
    """A batch outlives a power cut once `append` has returned. Not for two threads at once."""

    def __init__(self, folder: Path) -> None:
        self._database = Database(
            folder / JOURNAL_FILE, _VERSION, settings="PRAGMA synchronous = FULL;", tables=_TABLES
        )
        self._closed = False
        with self._using() as db:
            self._erasures = _erasures(db)
            sync_folder(folder)

    def batches(self) -> list[Table]:
        with self._using() as db:
            db.execute("BEGIN")
            self._erasures = _erasures(db)
            stored = db.execute("SELECT header, arrays FROM batches ORDER BY rowid")
            return [unpack(*each) for each in stored]

    def dropped(self) -> Dropped:
        with self._using() as db:
            rows, marks = db.execute("SELECT * FROM dropped").fetchone() or (0, b"")
        return Dropped(rows, np.frombuffer(marks, "<u8"))

    def append(self, batch: Table) -> None:
        with self._writing() as db:
            db.execute("INSERT INTO batches VALUES (?, ?)", _pack(batch))

    def rewrite(self, table: Table, dropped: Dropped) -> None:
        """Make it the only batch."""
        with self._writing() as db:
            db.execute("DELETE FROM batches")
            db.execute("DELETE FROM dropped")
            db.execute("INSERT INTO batches VALUES (?, ?)", _pack(table))
            marks = dropped.marks.astype("<u8").tobytes()
            db.execute("INSERT INTO dropped VALUES (?, ?)", (dropped.rows, marks))

    def was_erased(self) -> bool:
        """By any process, since the batches were last read."""
        with self._using() as db:
            return _erasures(db) != self._erasures

    def erase(self) -> None:
        """Leave nothing of any row in the database or in its log."""
        with self._using() as db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("DELETE FROM batches")
            db.execute("DELETE FROM dropped")
            db.execute("INSERT INTO erasures VALUES (NULL)")
            db.commit()
            db.execute("VACUUM")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise sqlite3.OperationalError("another program is reading it: try again")

    def close(self) -> None:
        self._closed = True
        self._database.close()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Raises `Erased`, so that no erased row comes back."""
        with self._using() as db:
            db.execute("BEGIN IMMEDIATE")
            if _erasures(db) != self._erasures:
                raise Erased
            yield db

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        if self._closed:
            raise FedmochaError("the device is closed")
        try:
            with self._database.transaction() as db:
                yield db
        except (sqlite3.Error, OSError, OverflowError) as error:
            raise FedmochaError(f"cannot use {self._database.path}: {error}") from error


def erase_journal(folder: Path) -> bool:
    """Erase the folder's added rows, whether or not its device runs. False if it takes none."""
    if not (folder / JOURNAL_FILE).exists():
        return False
    with closing(Journal(folder)) as journal:
        journal.erase()
    return True


def _erasures(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT count(*) FROM erasures").fetchone()[0])


def _pack(table: Table) -> tuple[str, bytes]:
    """Without its declarations, which the program gives anew at each start."""
    return pack(Table(table.numbers, table.names, table.target, table.text))

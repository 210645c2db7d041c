"""`kept.db`: a copy of the rows of a device's files, so that they outlast a rotation."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.data.row_hashes import RowHashes, row_hashes
from fedmocha.data.sizes import row_bytes
from fedmocha.data.table import Table
from fedmocha.storage.database import Database
from fedmocha.storage.packed_table import pack, unpack

KEPT_FILE = "kept.db"
_VERSION = 1
_SETTINGS = "PRAGMA auto_vacuum = FULL; PRAGMA synchronous = NORMAL;"
_TABLES = """
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS batches (
        id INTEGER PRIMARY KEY, part INTEGER, place INTEGER, header TEXT, arrays BLOB
    );
"""
_log = logging.getLogger(__name__)


class Unusable(InputError):
    """The disk is full or has failed."""


@dataclass(eq=False)
class Batch:
    """Some rows of one part, which is what one file held between two rotations."""

    part: int
    place: int
    """Batches are in the order of this, and then of their ids."""
    id: int
    hashes: RowHashes
    size: float
    """In bytes."""
    rows: Table | None
    """Held in memory only while they are not on the disk."""

    def __len__(self) -> int:
        return len(self.hashes)


class KeptRows:
    """Changes are made in memory, and `save` writes them, all or none."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, nothing outlasts the process."""
        self._path = folder and folder.absolute() / KEPT_FILE
        self._database: Database | None = None
        if self._path:
            self._database = Database(self._path, _VERSION, settings=_SETTINGS, tables=_TABLES)
        self.batches: list[Batch] = []
        self._facts: dict[str, str] = {}
        """As they are on the disk."""
        self._removed: list[int] = []
        self._scrub = self._failing = False
        try:
            if self._path and self._path.exists():
                self._read()
        except InputError:
            raise
        except (sqlite3.DatabaseError, ValueError, EOFError, KeyError) as error:
            if isinstance(error, sqlite3.OperationalError):
                raise FedmochaError(f"cannot use {self._path}: {error}") from error
            _log.error("%s is damaged, so the rows that it kept are lost: %s", self._path, error)
            self.erase()
        self._last_id = max((max(each.id, each.place) for each in self.batches), default=0)

    @property
    def facts(self) -> dict[str, Any]:
        """What was saved with the rows."""
        return {name: json.loads(value) for name, value in self._facts.items()}

    def add(self, part: int, rows: Table, place: int | None = None) -> None:
        """After all others, unless it takes the `place` of one."""
        self._last_id = id = self._last_id + 1
        size = row_bytes(rows) * len(rows)
        self.batches.append(Batch(part, place or id, id, row_hashes(rows), size, rows))
        if place:
            self.batches.sort(key=lambda each: (each.place, each.id))

    def remove(self, batches: Sequence[Batch], *, scrub: bool = True) -> None:
        """With `scrub`, the database's log is to keep nothing of them either."""
        gone = set(batches)
        self.batches = [each for each in self.batches if each not in gone]
        self._removed += [each.id for each in batches]
        self._scrub |= scrub and bool(batches)

    def rows(self, batch: Batch) -> Table | None:
        """None if they have been removed."""
        if batch.rows is not None:
            return batch.rows
        with self._explained(), self._using() as db:
            found = db.execute("SELECT header, arrays FROM batches WHERE id = ?", (batch.id,))
            return next((unpack(*each) for each in found.fetchall()), None)

    def save(self, facts: Mapping[str, Any]) -> bool:
        """If the disk is full, the rows stay in memory, and are written with the next."""
        written = {name: json.dumps(value) for name, value in facts.items()}
        changed = [each for each in written.items() if self._facts.get(each[0]) != each[1]]
        gone = [(name,) for name in self._facts.keys() - written.keys()]
        new = [each for each in self.batches if each.rows is not None]
        if self._path is None or not (changed or gone or new or self._removed):
            self._removed = []
            return True
        try:
            with self._explained(), self._using() as db:
                db.executemany("DELETE FROM batches WHERE id = ?", zip(self._removed))
                db.executemany("DELETE FROM facts WHERE name = ?", gone)
                db.executemany("REPLACE INTO facts VALUES (?, ?)", changed)
                db.executemany("REPLACE INTO batches VALUES (?, ?, ?, ?, ?)", map(_record, new))
                db.commit()
                # A checkpoint also makes sure that the rows outlast a power cut.
                if self._scrub or gone or any(name not in self._facts for name, _ in changed):
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except Unusable as error:
            if not self._failing:
                _log.error("%s; the rows are kept in memory meanwhile, and work goes on", error)
            self._failing = True
            return False
        for each in new:
            each.rows = None
        self._facts, self._removed, self._scrub, self._failing = written, [], False, False
        return True

    def erase(self) -> None:
        """Delete the database, with its log."""
        self.close()
        self.batches, self._facts, self._removed = [], {}, []
        if self._path:
            for ending in ("", "-wal", "-shm"):
                Path(f"{self._path}{ending}").unlink(missing_ok=True)

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _read(self) -> None:
        with self._using() as db:
            self._facts = dict(db.execute("SELECT name, value FROM facts"))
            stored = db.execute("SELECT part, place, id FROM batches ORDER BY place, id").fetchall()
            for part, place, id in stored:
                found = db.execute("SELECT header, arrays FROM batches WHERE id = ?", (id,))
                rows = unpack(*found.fetchone())
                size = row_bytes(rows) * len(rows)
                self.batches.append(Batch(part, place, id, row_hashes(rows), size, None))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise Unusable(f"cannot use {self._path}: {error}") from error

    def _using(self) -> AbstractContextManager[sqlite3.Connection]:
        assert self._database is not None
        return self._database.transaction()


def _record(batch: Batch) -> tuple[int, int, int, str, bytes]:
    assert batch.rows is not None
    return batch.id, batch.part, batch.place, *pack(batch.rows)

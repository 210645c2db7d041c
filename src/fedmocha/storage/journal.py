"""`rows.db`: the rows that a program has given to its `Device`, batch by batch."""

import io
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.data.table import Table, Text

JOURNAL_FILE = "rows.db"
_VERSION = 1
_SPARSE = ("data", "indices", "indptr")


class Journal:
    """A batch outlives the process once `append` has returned. Not for two threads at once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL_FILE
        with self._explained():
            self._path.touch(0o600)
            self._db = sqlite3.connect(self._path, check_same_thread=False)
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise InputError(
                    f"{self._path} has format version {version}, and this fedmocha reads up to "
                    f"version {_VERSION}: upgrade fedmocha"
                )
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
                f"PRAGMA user_version = {_VERSION};"
                "CREATE TABLE IF NOT EXISTS batches (header TEXT, arrays BLOB)"
            )

    def batches(self) -> list[Table]:
        with self._explained():
            stored = self._db.execute("SELECT header, arrays FROM batches ORDER BY rowid")
            return [_unpack(*each) for each in stored]

    def append(self, batch: Table, *, alone: bool = False) -> None:
        """Store a batch. With `alone`, it replaces all the others."""
        with self._explained(), self._db:
            if alone:
                self._db.execute("DELETE FROM batches")
            self._db.execute("INSERT INTO batches VALUES (?, ?)", _pack(batch))

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise FedmochaError(f"cannot use {self._path}: {error}") from error


def _pack(table: Table) -> tuple[str, bytes]:
    columns, numbers = [table.target, *table.text.values()], table.numbers
    header = {
        "names": table.names,
        "text": list(table.text),
        "levels": [each.levels if isinstance(each, Text) else None for each in columns],
        "sparse": numbers.shape if table.sparse else None,
    }
    arrays = [each.codes if isinstance(each, Text) else each for each in columns]
    arrays += [getattr(numbers, part) for part in _SPARSE] if table.sparse else [numbers]
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array, allow_pickle=False)
    return json.dumps(header), file.getvalue()


def _unpack(text: str, data: bytes) -> Table:
    header, file = json.loads(text), io.BytesIO(data)
    target, *words = [
        np.load(file) if levels is None else Text(tuple(levels), np.load(file))
        for levels in header["levels"]
    ]
    numbers: Any = np.load(file)
    if header["sparse"]:
        from scipy.sparse import csr_array

        numbers = csr_array((numbers, np.load(file), np.load(file)), shape=header["sparse"])
    names = None if header["names"] is None else tuple(header["names"])
    columns = dict(zip(header["text"], words, strict=True))
    return Table(numbers, names, target, columns)

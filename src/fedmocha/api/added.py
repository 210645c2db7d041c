"""The rows that a program adds, kept in memory and in its state folder."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core.columns import among
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.marks import descent, marks_of
from fedmocha.core.table import Table, Text
from fedmocha.core.words import quote
from fedmocha.storage.journal import Journal
from fedmocha.tables.arrays import as_rows, assemble, target_name
from fedmocha.tables.declarations import Columns, read_columns
from fedmocha.tables.layout import Request
from fedmocha.tables.pieces import check_times, joined, newest
from fedmocha.tables.shaping import empty_cells, labelled, shape

_MOST_BATCHES = 256


class AddedRows:
    def __init__(
        self,
        state: Path,
        label: str | None,
        ignore: Sequence[str],
        columns: Columns,
        max_rows: int | None,
    ) -> None:
        declared = read_columns(columns)
        self._request = Request(label or target_name(declared, (), ()), ignore, columns=declared)
        self._journal, self._max_rows, self._lock = Journal(state), max_rows, threading.Lock()
        self._batches = self._journal.batches()
        self._stored, self._added = len(self._batches), 0
        """Batches in the journal, and the rows among them since it was last made one."""
        self._changed = self._resumed = bool(self._batches)

    def add(self, rows: Any, labels: Any) -> None:
        """After an error, nothing has changed."""
        rows, request = as_rows(rows), self._request
        if not (rows.shape[0] if hasattr(rows, "shape") else len(rows)):
            return
        labels = [labels] if np.isscalar(labels) else labels
        batch = assemble(rows, labels, "", request=request)
        if batch.target is None:
            raise InputError("rows to learn from need their labels")
        # The program may go on to change its arrays.
        batch = batch.take(np.arange(len(batch)))
        with self._lock:
            self._check(batch)
            if self._resumed:
                batch = self._unrepeated(batch)
            if len(batch):
                self._journal.append(batch)
                self._batches.append(batch)
                self._stored, self._added = self._stored + 1, self._added + len(batch)
                self._changed = True
            self._resumed = False

    def poll(self) -> Table | None:
        with self._lock:
            if not self._changed:
                return None
            self._changed, table = False, self._whole()
            crowded = self._stored > max(_MOST_BATCHES, len(table) // _MOST_BATCHES)
            if crowded or 2 * self._added > (self._max_rows or self._added * 2):
                self._journal.append(table, alone=True)
                self._stored, self._added = 1, 0
        return labelled(shape(table, self._request))

    def close(self) -> None:
        with self._lock:
            self._journal.close()

    def _whole(self) -> Table:
        self._batches = [newest(joined(self._batches), self._max_rows)]
        return self._batches[0]

    def _check(self, batch: Table) -> None:
        check_times(shape(batch, self._request))
        if not self._batches:
            self._request.check_found("the rows")
            return
        held = self._batches[0]
        private = any(each.lenient for each in self._request.columns.values())
        if private and {*(held.names or ()), *held.text} != {*(batch.names or ()), *batch.text}:
            raise InputError("with `epsilon=`, all rows must have the same columns")
        if (held.names is None or batch.names is None) and _shape(held) != _shape(batch):
            raise InputError(f"these rows have {_shape(batch)}, and the earlier {_shape(held)}")
        words = [name for name, column in batch.text.items() if column.levels]
        for name in among(words, held.names or ()):
            if not empty_cells(held.column(name)).all():
                raise InputError(f"these rows have text in {quote(name)}, and the earlier numbers")
        if isinstance(batch.target, Text) > isinstance(held.target, Text):
            raise InputError("these labels are words, and the earlier ones are numbers")

    def _unrepeated(self, batch: Table) -> Table:
        """A program that starts by adding all that it has, again, adds only what is new."""
        held = self._whole()
        if len(batch) >= len(held) >= FEWEST_ROWS:
            found = descent(marks_of(held), marks_of(batch))
            if (found.sources >= 0).sum() == len(held):
                return batch.take(slice(found.known, None))
        return batch


def _shape(table: Table) -> str:
    kind = "sparse " * table.sparse + ("unnamed" if table.names is None else "named")
    return f"{table.numbers.shape[1] + len(table.text):,} {kind} columns"

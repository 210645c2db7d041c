"""The rows that a program adds, kept in memory and in its state folder."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.core import forks
from fedmocha.core.columns import among, without
from fedmocha.core.errors import InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key, quote
from fedmocha.data.row_hashes import diff, row_hashes
from fedmocha.data.table import Table, Text
from fedmocha.storage.journal import Journal
from fedmocha.tables.arrays import as_rows, assemble, target_name
from fedmocha.tables.declarations import OTHERS, Columns, read_columns
from fedmocha.tables.layout import Request
from fedmocha.tables.overflows import has_overflows
from fedmocha.tables.pieces import Appended, check_times, joined, newest, with_rows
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
        private: bool,
    ) -> None:
        declared, self._private = read_columns(columns), private
        self._request = Request(label or target_name(declared, (), ()), ignore, columns=declared)
        self._journal, self._max_rows, self._lock = Journal(state), max_rows, threading.Lock()
        self._batches = self._journal.batches()
        self._stored, self._added = len(self._batches), 0
        """Batches in the journal, and the rows among them since it was last made one."""
        self._fresh: list[Table] = []
        """The batches since the last poll."""
        self._given: Table | Appended | None = None
        """What that returned, if more rows can be put after it."""
        self._replayed: list[Table] | None = [] if self._batches else None
        """Since a restart, for as long as they only repeat the stored rows from their start."""

    @forks.deferred()
    def add(self, rows: Any, labels: Any) -> None:
        """After an error, nothing has changed."""
        request = self._request
        rows = as_rows(self._with_declared_keys(rows) if self._private else rows)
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
            batch = self._unrepeated(batch)
            if len(batch):
                self._journal.append(batch)
                self._batches.append(batch)
                self._stored, self._added = self._stored + 1, self._added + len(batch)
                self._fresh.append(batch)
                self._replayed = None

    @forks.deferred()
    def read(self) -> Table | None:
        """Every row, if there are any."""
        with self._lock:
            self._fresh, self._given = [], None
            if not self._batches:
                return None
            table = self._whole()
            if self._is_crowded():
                self._journal.append(table, alone=True)
                self._stored, self._added = 1, 0
        table = shape(table, self._request)
        rows = labelled(table)
        # A row without a label parts the windows around it, so the next rows need to see it.
        self._given = None if empty_cells(table.target[-1:]).any() else rows
        return rows

    @forks.deferred()
    def poll(self) -> Table | Appended | None:
        """Every row, if any has been added since."""
        with self._lock:
            fresh, self._fresh = self._fresh, []
            if not fresh:
                return None
            if self._given is not None and not self._is_crowded():
                self._given = self._after(self._given, joined(fresh))
                if self._given is not None:
                    return self._given
        return self.read()

    def _after(self, held: Table | Appended, fresh: Table) -> Table | Appended | None:
        """None where the fresh rows cannot be read apart from the others."""
        if self._private or (self._max_rows and sum(map(len, self._batches)) > self._max_rows):
            return None
        with suppress(InputError):
            if not empty_cells((fresh := shape(fresh, self._request)).target).any():
                return with_rows(held, fresh, None)
        return None

    def _is_crowded(self) -> bool:
        """Whether the journal is to be made one batch."""
        if self._max_rows and 2 * self._added > self._max_rows:
            return True
        return self._stored > max(_MOST_BATCHES, len(self._batches[0]) // _MOST_BATCHES)

    @forks.deferred()
    def close(self) -> None:
        with self._lock:
            self._journal.close()

    def _whole(self) -> Table:
        self._batches = [newest(joined(self._batches), self._max_rows)]
        return self._batches[0]

    def _with_declared_keys(self, rows: Any) -> Any:
        """A dict's keys are part of its row, so a private device takes none from there."""
        if isinstance(rows, Mapping) or (hasattr(rows, "to_dict") and not hasattr(rows, "columns")):
            rows = [dict(rows)]
        if not (isinstance(rows, Sequence) and rows and isinstance(rows[0], Mapping)):
            return rows
        as_rows(rows)  # Refuses a list of which only some are dicts.
        request = self._request
        names = without([*request.columns, *request.ignore], [request.target, OTHERS])
        if OTHERS in request.columns:
            with self._lock:
                held = self._batches[0] if self._batches else None
            names = [*(held.names or ()), *held.text] if held else _usual_keys(rows)
        by_key = ({key(str(name)): cell for name, cell in row.items()} for row in rows)
        return [{name: row.get(key(name)) for name in names} for row in by_key]

    def _check(self, batch: Table) -> None:
        judged = batch
        if self._batches and not self._private and has_overflows(batch):
            # Such a cell is wild only beside the earlier rows.
            judged = newest(joined([*self._batches, batch]), self._max_rows)
        check_times(shape(judged, self._request))
        if not self._batches:
            self._request.check_found("the rows")
            return
        held = self._batches[0]
        if (held.names is None or batch.names is None) and _shape(held) != _shape(batch):
            raise InputError(f"these rows have {_shape(batch)}, and the earlier {_shape(held)}")
        # No cell of one row may have a private device refuse the others.
        if self._private:
            if self._kept_columns(held) != self._kept_columns(batch):
                raise InputError("with `epsilon=`, all rows must have the same columns")
            return
        words = [name for name, column in batch.text.items() if column.levels]
        for name in among(words, held.names or ()):
            if not empty_cells(held.column(name)).all():
                raise InputError(f"these rows have text in {quote(name)}, and the earlier numbers")
        if isinstance(batch.target, Text) > isinstance(held.target, Text):
            raise InputError("these labels are words, and the earlier ones are numbers")

    def _kept_columns(self, table: Table) -> set[str]:
        return set(map(key, self._request.kept([*(table.names or ()), *table.text])))

    def _unrepeated(self, batch: Table) -> Table:
        """A program that starts by adding all that it has, again, adds only what is new: in one
        call, or in the same order over any number."""
        if self._replayed is None:
            return batch
        held = self._whole()
        stored, done = len(held), sum(map(len, self._replayed))
        if stored < FEWEST_ROWS:
            return batch
        expected = held.take(slice(done, done + len(batch)))
        # Hashed together, since a few rows may have other kinds of column than the whole.
        old, given = np.split(row_hashes(joined([expected, batch])), [len(expected)])
        if np.array_equal(old, given[: len(old)]):
            self._replayed = [*self._replayed, batch] if done + len(old) < stored else None
            return batch.take(slice(len(old), None))
        found = diff(old, given)
        if (found.sources >= 0).sum() == stored - done:
            self._replayed = None
            return batch.take(slice(found.known, None))
        # So few rows may have been the same as the first ones by chance.
        return joined([*self._replayed, batch]) if done < FEWEST_ROWS else batch


def _usual_keys(rows: Sequence[Mapping[Any, Any]]) -> list[str]:
    """They stand for a header, and no one row can make them other ones."""
    ((keys, count),) = Counter(tuple(map(str, row)) for row in rows).most_common(1)
    if count < FEWEST_ROWS or 2 * count <= len(rows):
        raise InputError(
            f'any dict may bring a column, so with `epsilon=` and "{OTHERS}" in `columns=`, the '
            f"first call needs {FEWEST_ROWS} rows or more, most with the same keys: or else name "
            "each column"
        )
    return list(keys)


def _shape(table: Table) -> str:
    kind = "sparse " * table.sparse + ("unnamed" if table.names is None else "named")
    return f"{table.numbers.shape[1] + len(table.text):,} {kind} columns"

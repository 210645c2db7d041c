"""The rows that a program adds, kept in memory and in its state folder."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedmocha.api.batches import check_form, check_kinds, mended, sample_of, together
from fedmocha.api.replay import Replay, with_dropped
from fedmocha.core import forks
from fedmocha.core.columns import without
from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import key, listing
from fedmocha.data.table import Table
from fedmocha.storage.journal import Erased, Journal
from fedmocha.tables.arrays import as_rows, assemble, target_name
from fedmocha.tables.declarations import OTHERS, Columns, read_columns
from fedmocha.tables.layout import Request
from fedmocha.tables.overflows import has_overflows
from fedmocha.tables.pieces import Appended, check_times, last_rows, newest, with_rows
from fedmocha.tables.shaping import empty_cells, labelled, shape

_MOST_BATCHES = 256
_log = logging.getLogger(__name__)


class AddedRows:
    """Any thread may use it."""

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
        self._journal, self._max_rows, self._lock = Journal(state), max_rows, threading.RLock()
        self._blank: Table | None = None
        """The columns that were last given out, with no row."""
        self._stale = False
        """The next poll is to give every row, though none may have been added."""
        self._mended: list[str] = []
        self._load()

    def _load(self) -> None:
        self._batches, self._dropped = self._journal.batches(), self._journal.dropped()
        self._stored, self._added = len(self._batches), 0
        """Batches in the journal, and the rows among them since it was last made one."""
        self._fresh: list[Table] = []
        """The batches since the last poll."""
        self._given: Table | Appended | None = None
        """What that returned, if more rows can be put after it."""
        self._sample = sample_of(self._whole()) if self._batches else None
        """What a new batch must go with."""
        self._restarted = bool(self._batches)
        """Nothing has been added since the stored rows were loaded."""
        self._replay: Replay | None = None

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Holds the lock, over rows that no other process has erased."""
        with forks.deferred(), self._lock:
            self._notice_erasure()
            yield

    def _notice_erasure(self) -> None:
        if self._journal.was_erased():
            self._load()
            self._stale = True

    def add(self, rows: Any, labels: Any) -> None:
        """After an error, nothing has changed."""
        while True:
            with suppress(Erased), self._current():
                if (batch := self._batch(rows, labels)) is not None:
                    self._take(batch)
                return

    def _batch(self, rows: Any, labels: Any) -> Table | None:
        rows = as_rows(self._with_declared_keys(rows) if self._private else rows)
        if not (count := rows.shape[0] if hasattr(rows, "shape") else len(rows)):
            return None
        labels = [labels] if np.isscalar(labels) or (labels is None and count == 1) else labels
        batch = assemble(rows, labels, "", request=self._request)
        if batch.target is None:
            raise InputError("rows to learn from need their labels")
        # The program may go on to change its arrays.
        return batch.take(np.arange(len(batch)))

    def _take(self, batch: Table) -> None:
        if self._sample:
            check_form(batch, self._sample)
        replay = Replay.of(self._whole(), self._dropped, batch) if self._restarted else self._replay
        replay, new = replay.after(batch) if replay else (None, [batch])
        if new:
            sample = self._checked(batch := together(new))
            self._journal.append(batch)
            self._batches.append(batch)
            self._fresh.append(batch)
            self._stored, self._added = self._stored + 1, self._added + len(batch)
            self._sample = sample
        self._restarted, self._replay = False, replay

    def _checked(self, batch: Table) -> Table:
        """Returns the sample as it is with these rows."""
        earlier, request = self._sample, self._request
        if earlier is None:
            check_times(shape(batch, request))
            request.check_found("the rows")
            return sample_of(batch)
        # No cell of one row may have a private device refuse the others.
        if self._private:
            check_times(shape(batch, request))
            if self._kept_columns(earlier) != self._kept_columns(batch):
                raise InputError("with `epsilon=`, all rows must have the same columns")
            return earlier
        check_kinds(batch, earlier)
        both = together([earlier, batch])
        if has_overflows(batch):
            # Such a cell is wild only beside all of the earlier rows.
            check_times(shape(newest(together([*self._batches, batch]), self._max_rows), request))
        else:
            # The batch goes first, so that an error cites its rows by their own numbers.
            try:
                check_times(shape(together([batch, earlier]), request))
            except InputError:
                check_times(shape(together([batch, mended(earlier, request)[0]]), request))
        return sample_of(both)

    def read(self) -> Table | None:
        """Every row that has a label. None if there is none, unless they have just been erased."""
        with self._current():
            stale, self._stale, self._fresh, self._given = self._stale, False, [], None
            if not self._batches:
                return self._blank if stale else None
            table = self._whole()
            if stale or self._is_crowded():
                self._compact(table)
        rows = labelled(table := self._shaped(table))
        if not len(rows):
            return self._blank if stale else None
        self._blank = last_rows(rows, 0)
        # A row without a label parts the windows around it, so the next rows need to see it.
        self._given = None if empty_cells(table.target[-1:]).any() else rows
        return rows

    def history(self) -> Table | None:
        """Every row, with a label or not."""
        with self._current():
            table = self._whole() if self._batches else None
        return None if table is None else self._shaped(table)

    def _shaped(self, table: Table) -> Table:
        with suppress(InputError):
            return check_times(shape(table, self._request))
        table, names = mended(table, self._request)
        table = shape(table, self._request)
        if names != self._mended:
            _log.warning("stored cells of %s cannot be read, and count as empty", listing(names))
        self._mended = names
        return table

    def poll(self) -> Table | Appended | None:
        """As `read`, if the rows have changed since."""
        with self._current():
            fresh, self._fresh = self._fresh, []
            if not (fresh or self._stale):
                return None
            if self._given is not None and not (self._stale or self._is_crowded()):
                self._given = self._after(self._given, together(fresh))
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

    @property
    def max_rows(self) -> int | None:
        """Once it is lowered, the next poll drops the oldest rows, from the disk too."""
        return self._max_rows

    @max_rows.setter
    def max_rows(self, most: int | None) -> None:
        with self._current():
            self._max_rows = most
            self._stale |= most is not None and sum(map(len, self._batches)) > most

    def close(self) -> None:
        with forks.deferred(), self._lock:
            self._journal.close()

    def _is_crowded(self) -> bool:
        """Whether the journal is to be made one batch."""
        if self._max_rows and 2 * self._added > self._max_rows:
            return True
        return self._stored > max(_MOST_BATCHES, len(self._batches[0]) // _MOST_BATCHES)

    def _compact(self, table: Table) -> None:
        """The batches are as good as they were if this fails, as it does on a full disk."""
        self._stored, self._added = 1, 0
        with suppress(FedmochaError, Erased):
            self._journal.rewrite(table, self._dropped)

    def _whole(self) -> Table:
        table = together(self._batches)
        kept = newest(table, self._max_rows)
        if count := len(table) - len(kept):
            self._dropped = with_dropped(self._dropped, table.take(slice(count)))
        self._batches = [kept]
        return kept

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
            sample = self._sample
            names = list(sample.headings) if sample else _usual_keys(rows)
        by_key = ({key(str(name)): cell for name, cell in row.items()} for row in rows)
        return [{name: row.get(key(name)) for name in names} for row in by_key]

    def _kept_columns(self, table: Table) -> set[str]:
        return set(map(key, self._request.kept(table.headings)))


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

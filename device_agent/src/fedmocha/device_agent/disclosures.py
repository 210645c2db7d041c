"""The sets of rows that a device has sent figures about, so that no two are nearly the same.

Two sums that are a row apart give that row away, and so do two that are five rows apart in a column
that only one of the five fills. So each set is remembered, of all rows and of those that fill each
column, and a new one must either be one of these or lie five rows or more from every one.

A set is remembered as the number of its rows in each of a few buckets. That holds nothing of any
row, has one size for any table, and can only understate how far apart two sets are.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Indices, Mask
from fedmocha.core.marks import Marks, descent, pairing
from fedmocha.core.table import Table, Text, column_names
from fedmocha.core.words import key

Tallies = NDArray[np.uint8]
"""For each set: its rows in each bucket, modulo 256, and then their marks' sum in 8 bytes."""

ALL_ROWS = "rows"
_BUCKETS = 64  # By a mark's top six bits.
_SETS_KEPT = 256


class Disclosures:
    def __init__(
        self,
        sets: Mapping[str, Tallies] | None = None,
        store: Callable[[Mapping[str, Tallies]], None] = lambda _: None,
    ) -> None:
        """`store` returns once the sets will outlast a power cut."""
        self._sets, self._store = dict(sets or {}), store

    def __bool__(self) -> bool:
        return bool(self._sets)

    def note(self, sets: Mapping[str, Marks], *, lasting: bool = True) -> None:
        """Before anything is sent of them. Each is named for its part: all rows, or a column's."""
        changed = {}
        for part, marks in sets.items():
            earlier, tally = self._earlier(part), _tally(marks)
            if part not in self._sets or not (earlier == tally).all(axis=1).any():
                # The first stays, since a device's first summary is its only exact one.
                latest = np.vstack([earlier[1:], tally])[1 - _SETS_KEPT :]
                changed[part] = np.vstack([earlier[:1], latest])
        if changed and lasting:
            self._store(self._sets | changed)
        self._sets |= changed

    def adopt(self, table: Table, marks: Marks, known: Marks) -> None:
        """Begin with rows that were disclosed before any record was kept."""
        old = pairing(known, marks) >= 0
        columns = {_part(name): marks[old & each] for name, each in _filled(table, self).items()}
        self.note({ALL_ROWS: known} | columns)

    def is_first(self, part: str, marks: Marks) -> bool:
        earlier = self._sets.get(part)
        return earlier is None or bool((earlier[0] == _tally(marks)).all())

    def follows(self, part: str) -> bool:
        return part in self._sets

    def allows(self, part: str, marks: Marks, fewest: int) -> bool:
        return self._allows(part, _tally(marks), fewest)

    def excess(self, part: str, marks: Marks, fewest: int) -> int:
        """How many of the first rows must go for the others to be allowed."""
        tally, gone = _tally(marks), 0
        while gone < len(marks) and not self._allows(part, tally, fewest):
            tally, gone = _without(tally, marks[gone : gone + 1]), gone + 1
        return gone

    def _earlier(self, part: str) -> Tallies:
        """Until a column has an empty cell, the rows that fill it are all of the rows."""
        fallback = self._sets.get(ALL_ROWS) if part.startswith(_part("")) else None
        earlier = self._sets.get(part, fallback)
        return np.empty((0, _BUCKETS + 8), np.uint8) if earlier is None else earlier

    def _allows(self, part: str, tally: Tallies, fewest: int) -> bool:
        earlier = self._earlier(part)
        if (earlier == tally).all(axis=1).any():
            return True
        change = (tally[:_BUCKETS] - earlier[:, :_BUCKETS]).view(np.int8).astype(np.intp)
        gained, lost = change.clip(min=0).sum(axis=1), -change.clip(max=0).sum(axis=1)
        # Not their sum: an edited row is both gained and lost.
        return bool((np.maximum(gained, lost) >= fewest).all())


class Choice:
    """Which of a table's rows to leave out, and which cells to empty, so that the rest may be
    disclosed together."""

    def __init__(
        self,
        disclosures: Disclosures,
        table: Table,
        marks: Marks,
        last: Mapping[str, Marks],
        fewest: int,
        secret: int,
    ) -> None:
        """`last` has the sets of the last edition, as far as they are known."""
        self._disclosures, self._table, self._marks = disclosures, table, marks
        self._last, self._fewest = last, fewest
        self._shuffled = np.random.default_rng(secret).permutation(len(marks))
        self._filled = _filled(table, disclosures)
        known = last.get(ALL_ROWS, marks[:0])
        old = descent(known, marks).sources >= 0
        self._order, self._most = self._leaving_order(old, len(known)), len(marks)
        if 2 * old.sum() < len(known) and 0 < abs(len(marks) - len(known)) < fewest:
            # These may be the same rows in another form, but for the few that have come or gone.
            self._most = len(known) if len(marks) > len(known) else max(len(known) - fewest, 0)

    def _leaving_order(self, old: Mask, before: int) -> Indices:
        """Where nothing has gone, it is enough for what is new to wait."""
        if old.sum() < before:
            return self._shuffled
        return np.concatenate([np.flatnonzero(~old)[::-1], self._shuffled[old[self._shuffled]]])

    def rows(self, keep: Mask) -> Mask:
        """As many as can stay of the rows `keep`."""
        keep = keep.copy()
        keep[self._most :] = False
        return self._without_excess(ALL_ROWS, keep, self._order)

    def one_fewer(self, keep: Mask) -> Mask:
        keep = keep.copy()
        keep[self._order[keep[self._order].argmax()]] = False
        return self.rows(keep)

    def cells(self, keep: Mask) -> tuple[Table, dict[str, Marks]]:
        """Those rows without the cells that must wait, and the sets that they make."""
        table = self._table if keep.all() else self._table.take(np.flatnonzero(keep))
        sets, hidden = {ALL_ROWS: self._marks[keep]}, {}
        for name, filled in self._filled.items():
            part = _part(name)
            stay = filled & keep
            if not self._disclosures.allows(part, marks := self._marks[stay], self._fewest):
                # After a restart it is not known which cells were shown, so all count as new.
                last, shown = self._last.get(part, marks[:0]), stay.copy()
                shown[stay] = descent(last, marks).sources >= 0
                stay = self._without_excess(part, stay, self._leaving_order(shown, len(last)))
                hidden[name] = (filled & ~stay)[keep]
            sets[part] = self._marks[stay]
        return _emptied(table, hidden), sets

    def _without_excess(self, part: str, members: Mask, order: Indices) -> Mask:
        rows = order[members[order]]
        members[rows[: self._disclosures.excess(part, self._marks[rows], self._fewest)]] = False
        return members


def _emptied(table: Table, cells: Mapping[str, Mask]) -> Table:
    if not cells:
        return table
    numbers, text = table.numbers.copy(), dict(table.text)
    names = column_names(table.names, numbers.shape[1])
    for name, rows in cells.items():
        if name in text:
            text[name] = Text(text[name].levels, np.where(rows, -1, text[name].codes))
        else:
            numbers[rows, names.index(name)] = np.nan
    return replace(table, numbers=numbers, text=text)


def _filled(table: Table, disclosures: Disclosures) -> dict[str, Mask]:
    """For each column that has empty cells, or has had, the rows that fill it. What a sparse row
    leaves out is 0, and not empty."""
    columns = {name: column.codes >= 0 for name, column in table.text.items()}
    if not table.sparse:
        gappy = np.isnan(table.numbers.sum(axis=0))
        for i, name in enumerate(column_names(table.names, len(gappy))):
            if gappy[i] or disclosures.follows(_part(name)):
                columns[name] = ~np.isnan(table.numbers[:, i])
    return {
        name: filled
        for name, filled in columns.items()
        if disclosures.follows(_part(name)) or not filled.all()
    }


def _part(column: str) -> str:
    return f"column {key(column)}"


def _tally(marks: Marks) -> Tallies:
    buckets = np.bincount((marks >> np.uint64(58)).view(np.int64), minlength=_BUCKETS)
    total = marks.sum(keepdims=True).astype("<u8")
    return np.concatenate([buckets.astype(np.uint8), total.view(np.uint8)])


def _without(tally: Tallies, marks: Marks) -> Tallies:
    part = _tally(marks)
    total = tally[_BUCKETS:].view("<u8") - part[_BUCKETS:].view("<u8")
    return np.concatenate([tally[:_BUCKETS] - part[:_BUCKETS], total.view(np.uint8)])

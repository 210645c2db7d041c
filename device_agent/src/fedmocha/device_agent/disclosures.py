"""The sets of rows that a device has sent figures about, so that no two are nearly the same.

Two sums that are a row apart give that row away, and so do two that are five rows apart in a column
that only one of the five fills. So each set is remembered, of all rows and of those that fill each
column, and a new one must either be one of these or lie five rows or more from every one.

A set is remembered as the number of its rows in each of a few buckets. That holds nothing of any
row, has one size for any table, and can only understate how far apart two sets are.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Mask
from fedmocha.core.marks import Marks, descent
from fedmocha.core.table import Table, column_names
from fedmocha.core.words import key

Tallies = NDArray[np.uint8]
"""For each set: its rows in each bucket, modulo 256, and then their marks' sum in 8 bytes."""

ALL_ROWS = "rows"
_BUCKETS = 64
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
    """Which of a table's rows to leave out, so that the others may be disclosed together."""

    def __init__(
        self,
        disclosures: Disclosures,
        table: Table,
        marks: Marks,
        known: Marks,
        fewest: int,
        secret: int,
    ) -> None:
        """`known` are the rows of the last edition."""
        self._disclosures, self._marks, self._fewest = disclosures, marks, fewest
        self._filled = _filled(table, disclosures)
        old = descent(known, marks).sources >= 0
        # The newest rows wait first. Of old ones, any that fill the fewest columns leave.
        shuffled = np.random.default_rng(secret).permutation(np.flatnonzero(old))
        width = sum(self._filled.values(), np.zeros(len(marks), np.intp))[shuffled]
        self._order = np.concatenate(
            [np.flatnonzero(~old)[::-1], shuffled[width.argsort(kind="stable")]]
        )
        self._most = len(marks)
        if 2 * old.sum() < len(known) and 0 < abs(len(marks) - len(known)) < fewest:
            # These may be the same rows in another form, but for the few that have come or gone.
            self._most = len(known) if len(marks) > len(known) else max(len(known) - fewest, 0)

    def select(self, keep: Mask) -> Mask:
        """As many as can stay of the rows `keep`."""
        keep, order = keep.copy(), self._order
        keep[order[: len(keep) - self._most]] = False
        parts, settled = {ALL_ROWS: np.ones(len(keep), bool), **self._filled}, False
        while not settled:
            settled = True
            for part, members in parts.items():
                rows = order[(members & keep)[order]]
                if gone := self._disclosures.excess(part, self._marks[rows], self._fewest):
                    keep[rows[:gone]], settled = False, False
        return keep

    def one_fewer(self, keep: Mask) -> Mask:
        keep = keep.copy()
        keep[self._order[keep[self._order].argmax()]] = False
        return keep

    def columns(self, keep: Mask) -> dict[str, Marks]:
        return {part: self._marks[members & keep] for part, members in self._filled.items()}


def _filled(table: Table, disclosures: Disclosures) -> dict[str, Mask]:
    """For each column that has empty cells, or has had, the rows that fill it."""
    columns = {name: column.codes >= 0 for name, column in table.text.items()}
    numbers = table.numbers
    if table.sparse:
        gaps = np.unique(numbers.indices[np.isnan(numbers.data)]).tolist()
        cells = {i: numbers[:, [i]].toarray().ravel() for i in gaps}
        columns |= {str(i): ~np.isnan(each) for i, each in cells.items()}
    else:
        names, gappy = column_names(table.names, numbers.shape[1]), np.isnan(numbers.sum(axis=0))
        for i, name in enumerate(names):
            if gappy[i] or disclosures.follows(_part(name)):
                columns[name] = ~np.isnan(numbers[:, i])
    return {
        _part(name): members
        for name, members in columns.items()
        if disclosures.follows(_part(name)) or not members.all()
    }


def _part(column: str) -> str:
    return f"column {key(column)}"


def _tally(marks: Marks) -> Tallies:
    buckets = np.bincount((marks >> np.uint64(40)).astype(np.intp) % _BUCKETS, minlength=_BUCKETS)
    total = marks.sum(keepdims=True).astype("<u8")
    return np.concatenate([buckets.astype(np.uint8), total.view(np.uint8)])


def _without(tally: Tallies, marks: Marks) -> Tallies:
    part = _tally(marks)
    total = tally[_BUCKETS:].view("<u8") - part[_BUCKETS:].view("<u8")
    return np.concatenate([tally[:_BUCKETS] - part[:_BUCKETS], total.view(np.uint8)])

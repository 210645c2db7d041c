"""The sets of rows that a device has sent figures about, so that no two are nearly the same.

Two sums that are a row apart give that row away, and so do two that are five rows apart in a column
that only one of the five fills. So each set is remembered, of all rows and of those that fill each
column, and a new one must either be one of these or lie five rows or more from every one.

A set is remembered as the number of its rows in each of a few buckets. That holds nothing of any
row, has one size for any table, and can only understate how far apart two sets are.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Mask
from fedmocha.core.words import key
from fedmocha.data.row_hashes import RowHashes, diff, mixed, word_hashes
from fedmocha.data.table import Table, Text, column_names
from fedmocha.preprocessing.kinds.text import free_text_columns

Tallies = NDArray[np.uint8]
"""For each set: its rows in each bucket, modulo 256, and then their hashes' sum in 8 bytes."""

ALL_ROWS = "rows"
_TRAINING, _TEST, _USED = "training rows", "test rows", "training and test rows"
_COLUMN = "column "
_BUCKETS = 64  # By a hash's top six bits.
_SETS_KEPT = 256


class RowSet(NamedTuple):
    """Some rows, by their hashes. More can be added without a pass over these."""

    pieces: tuple[RowHashes, ...]
    tally: Tallies

    @classmethod
    def of(cls, hashes: RowHashes) -> "RowSet":
        return cls((hashes,), _tally(hashes))

    @property
    def hashes(self) -> RowHashes:
        return np.concatenate(self.pieces)

    def plus(self, hashes: RowHashes) -> "RowSet":
        return RowSet((*self.pieces, hashes), _combined(np.add, self.tally, _tally(hashes)))


RowSets = Mapping[str, RowSet]
"""Each is named for its part: all rows, the training or test rows, or those that fill a column.
A column that is not named is filled by all of the rows."""


def same_sets(one: RowSets, other: RowSets) -> bool:
    """Whether both have the same rows and cells, however those are split."""
    return all(
        np.array_equal(one.get(part, one[ALL_ROWS]).tally, other.get(part, other[ALL_ROWS]).tally)
        for part in {*one, *other} - {_TRAINING, _TEST, _USED}
    )


class Disclosures:
    def __init__(
        self,
        sets: Mapping[str, Tallies] | None = None,
        store: Callable[[Mapping[str, Tallies]], None] = lambda _: None,
    ) -> None:
        """`store` returns once the sets will outlast a power cut, or the disk has refused them."""
        self._sets, self._store = dict(sets or {}), store

    def __bool__(self) -> bool:
        return bool(self._sets)

    def note(self, sets: RowSets, *, durable: bool = True) -> None:
        """Record the sets, before anything is sent of them."""
        changed = {}
        for part, rows in sets.items():
            earlier = self._earlier(part)
            if part not in self._sets or not (earlier == rows.tally).all(axis=1).any():
                # The first stays, since a device's first summary is its only exact one.
                latest = np.vstack([earlier[1:], rows.tally])[1 - _SETS_KEPT :]
                changed[part] = np.vstack([earlier[:1], latest])
        if changed and durable:
            self._store(self._sets | changed)
        self._sets |= changed

    def adopt(self, table: Table, hashes: RowHashes, known: RowHashes) -> None:
        """Begin with rows that were disclosed before any record was kept."""
        old = np.flatnonzero(_found(known, hashes))
        sets = {ALL_ROWS: RowSet.of(known)}
        for name, (own, filled) in _columns(table.take(old), hashes[old], self).items():
            sets[_part(name)] = RowSet.of(own[filled])
        self.note(sets)

    def are_first(self, sets: RowSets) -> bool:
        """Whether no other set came before any of them."""
        noted = [part for part in sets if part in self._sets]
        return all(np.array_equal(self._sets[part][0], sets[part].tally) for part in noted)

    def follows(self, part: str) -> bool:
        return part in self._sets

    def allows(self, part: str, tally: Tallies, fewest: int) -> bool:
        earlier = self._earlier(part)
        if (earlier == tally).all(axis=1).any():
            return True
        change = (tally[:_BUCKETS] - earlier[:, :_BUCKETS]).view(np.int8).astype(np.intp)
        gained, lost = change.clip(min=0).sum(axis=1), -change.clip(max=0).sum(axis=1)
        # Not their sum: an edited row is both gained and lost.
        return bool((np.maximum(gained, lost) >= fewest).all())

    def excess(self, part: str, hashes: RowHashes, fewest: int) -> int:
        """How many of the first rows must go for the others to be allowed."""
        tally, gone = _tally(hashes), 0
        while gone < len(hashes) and not self.allows(part, tally, fewest):
            tally = _combined(np.subtract, tally, _tally(hashes[gone : gone + 1]))
            gone += 1
        return gone

    def with_rows(self, sets: RowSets, rows: Table, hashes: RowHashes, *, tested: bool) -> RowSets:
        """The sets once these rows have been appended, as test rows or else as training rows."""
        grown = dict(sets)
        for part in {ALL_ROWS, _USED, _TEST if tested else _TRAINING}:
            grown[part] = sets.get(part, RowSet.of(hashes[:0])).plus(hashes)
        for name, (own, filled) in _columns(rows, hashes, self).items():
            before, added = sets.get(_part(name), sets[ALL_ROWS]), own[filled]
            if name in free_text_columns(rows):
                texts = before.hashes
                added = np.setdiff1d(added, texts[np.isin(texts, added)])
            grown[_part(name)] = before.plus(added)
        return grown

    def _earlier(self, part: str) -> Tallies:
        """Until a column has an empty cell, the rows that fill it are all of the rows."""
        fallback = self._sets.get(ALL_ROWS) if part.startswith(_COLUMN) else None
        earlier = self._sets.get(part, fallback)
        return np.empty((0, _BUCKETS + 8), np.uint8) if earlier is None else earlier


class Selection:
    """Which of a table's rows to leave out, and which cells to empty, so that the rest may be
    disclosed together."""

    def __init__(
        self,
        disclosures: Disclosures,
        table: Table,
        hashes: RowHashes,
        last: RowSets,
        fewest: int,
        secret: int,
    ) -> None:
        """`last` has the sets of the last data version, as far as they are known."""
        self._disclosures, self._table, self._hashes = disclosures, table, hashes
        self._last, self._fewest, self._secret = last, fewest, secret

    def rows(self, end: int) -> Mask:
        """As many as can stay of the rows up to `end`."""
        hashes, known = self._hashes, self._last[ALL_ROWS].hashes
        change = len(hashes) - len(known)
        if 0 < abs(change) < self._fewest and 2 * _found(known, hashes).sum() < len(known):
            # These may be the same rows in another form, but for the few that have come or gone.
            end = min(end, len(known) if change > 0 else len(known) - self._fewest)
        return self._allowed(ALL_ROWS, hashes, np.arange(len(hashes)) < end)

    def cells(self, keep: Mask) -> tuple[Table, dict[str, RowSet]]:
        """Those rows without the cells that must wait, and the sets that they make."""
        table = self._table if keep.all() else self._table.take(np.flatnonzero(keep))
        kept = self._hashes[keep]
        sets, hidden = {ALL_ROWS: RowSet.of(kept)}, {}
        for name, (hashes, members) in _columns(table, kept, self._disclosures).items():
            stay = self._allowed(_part(name), hashes, members)
            sets[_part(name)] = RowSet.of(hashes[stay])
            if (waiting := members & ~stay).any():
                # The copies of a text go with it.
                free_text = name in free_text_columns(table)
                hidden[name] = np.isin(hashes, hashes[waiting]) if free_text else waiting
        return _emptied(table, hidden), sets

    def split(
        self, hashes: RowHashes, train: Mask, test: Mask
    ) -> tuple[Mask, Mask, dict[str, RowSet]]:
        """As many as can stay of the training and the test rows, and the sets that they make. The
        summary is of the first, scores are of the second, and the last fit is of both."""
        while True:
            if test.sum() >= self._fewest:
                # A row that may not be tested on can still be trained on.
                either, test = train | test, self._allowed(_TEST, hashes, test)
                train = either & ~test
            train = self._allowed(_TRAINING, hashes, train)
            used = self._allowed(_USED, hashes, train | test)
            if np.array_equal(used, train | test):
                parts = {_TRAINING: train, _USED: used}
                if test.sum() >= self._fewest:
                    parts[_TEST] = test
                return train, test, {part: RowSet.of(hashes[rows]) for part, rows in parts.items()}
            train, test = train & used, test & used

    def _allowed(self, part: str, hashes: RowHashes, members: Mask) -> Mask:
        """Where nothing has gone from the last set, it is enough for the newest to wait. Otherwise
        some leave at random. After a restart the last is not known, and all count as new."""
        rows = np.flatnonzero(members)
        if self._disclosures.allows(part, _tally(hashes[rows]), self._fewest):
            return members
        last = self._last[part].hashes if part in self._last else hashes[:0]
        old = _found(last, hashes[rows])
        order = np.random.default_rng(self._secret).permutation(len(rows))
        if old.sum() == len(last):
            order = np.concatenate([np.flatnonzero(~old)[::-1], order[old[order]]])
        leaving = rows[order[: self._disclosures.excess(part, hashes[rows[order]], self._fewest)]]
        members = members.copy()
        members[leaving] = False
        return members


def _found(earlier: RowHashes, hashes: RowHashes) -> Mask:
    return diff(earlier, hashes).sources >= 0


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


def _columns(
    table: Table, hashes: RowHashes, disclosures: Disclosures
) -> dict[str, tuple[RowHashes, Mask]]:
    """For each column that has empty cells, or has had: a hash for each cell, and those that are
    filled. What a sparse row leaves out is 0, and not empty."""
    filled = {name: column.codes >= 0 for name, column in table.text.items()}
    if not table.sparse:
        gappy = np.isnan(table.numbers.sum(axis=0))
        for i, name in enumerate(column_names(table.names, len(gappy))):
            if gappy[i] or disclosures.follows(_part(name)):
                filled[name] = ~np.isnan(table.numbers[:, i])
    columns = {
        name: (hashes, cells)
        for name, cells in filled.items()
        if disclosures.follows(_part(name)) or not cells.all()
    }
    # Copies of a free text count once in the summary, so they do here.
    for name in free_text_columns(table):
        texts = mixed(word_hashes(table.text[name]))
        first = np.zeros(len(texts), bool)
        first[np.unique(texts, return_index=True)[1]] = True
        columns[name] = texts, first & filled[name]
    return columns


def _part(column: str) -> str:
    return _COLUMN + key(column)


def _tally(hashes: RowHashes) -> Tallies:
    buckets = np.bincount((hashes >> np.uint64(58)).view(np.int64), minlength=_BUCKETS)
    total = hashes.sum(keepdims=True).astype("<u8")
    return np.concatenate([buckets.astype(np.uint8), total.view(np.uint8)])


def _combined(operation: np.ufunc, one: Tallies, other: Tallies) -> Tallies:
    """The sum or the difference of two tallies."""
    total = operation(one[_BUCKETS:].view("<u8"), other[_BUCKETS:].view("<u8"))
    return np.concatenate([operation(one[:_BUCKETS], other[:_BUCKETS]), total.view(np.uint8)])

"""Knowing the rows that a restarted program adds again.

A replay repeats the stored rows from their start, over any number of calls. From the first row that
differs, all are new.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedmocha.core.arrays import Indices
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import GAPS, key
from fedmocha.data.row_hashes import RowHashes, mixed, number_hashes
from fedmocha.data.table import Table, Text, column_names
from fedmocha.storage.journal import Dropped

_MARK_BITS = 10


def _hashes(table: Table) -> RowHashes:
    """They depend on no other row: not by the columns that those bring, nor by their kinds.
    `rows.db` keeps some, so they must never change."""
    names = column_names(table.names, table.numbers.shape[1])
    if table.sparse:
        salts = mixed(np.arange(1, len(names) + 1)) | np.uint64(1)
        return number_hashes(table, salts) + _cell_hashes("", table.target)
    hashes = _cell_hashes("", table.target)
    for name, column in (*zip(names, table.numbers.T, strict=True), *table.text.items()):
        hashes += _cell_hashes(f" {key(name)}", column)
    return hashes


def _cell_hashes(name: str, column: Any) -> RowHashes:
    if isinstance(column, Text):
        column = np.array([*map(_as_number, column.levels), np.nan])[column.codes]
    hashes = (mixed(column) + np.uint64(1)) * np.uint64(2 * _crc(name) + 1)
    hashes = (hashes ^ (hashes >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.where(np.isnan(column), np.uint64(0), hashes)


def _as_number(word: str) -> float:
    for spelling in (word, key(word)):
        with suppress(ValueError):
            return float(spelling)
    return np.nan if spelling in GAPS else _crc(spelling) + np.pi


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _marked(count: int) -> Indices:
    """Which of so many dropped rows keep their hash: the first 1,024, and 512 of each doubling."""
    parts = [np.arange(min(count, 2**_MARK_BITS))]
    for bits in range(_MARK_BITS, count.bit_length()):
        parts.append(np.arange(2**bits, min(count, 2 ** (bits + 1)), 2 ** (bits + 1 - _MARK_BITS)))
    return np.concatenate(parts)


def with_dropped(before: Dropped, rows: Table) -> Dropped:
    places = _marked(count := before.rows + len(rows))[len(before.marks) :] - before.rows
    return Dropped(count, np.append(before.marks, _hashes(rows.take(places))))


@dataclass(frozen=True)
class Replay:
    """One that may be under way."""

    places: Indices
    hashes: RowHashes
    """Of the rows at those places."""
    done: int = 0
    doubtful: tuple[Table, ...] = ()
    """The latest rows, which are new after all if the replay breaks off now."""

    @staticmethod
    def of(stored: Table, dropped: Dropped, first: Table) -> "Replay":
        """The program's `first` rows may start where it once did, or where the stored ones do."""
        places, hashes = np.arange(len(stored)), _hashes(stored)
        if dropped.rows and _hashes(first.take(slice(1)))[0] == dropped.marks[0]:
            places = np.append(_marked(dropped.rows), dropped.rows + places)
            hashes = np.append(dropped.marks, hashes)
        return Replay(places, hashes)

    def after(self, batch: Table) -> tuple["Replay | None", list[Table]]:
        """What is left of the replay, and the rows that are new."""
        done = self.done + len(batch)
        start, end = map(int, self.places.searchsorted([self.done, done]))
        same = _hashes(batch.take(self.places[start:end] - self.done)) == self.hashes[start:end]
        matched = end if same.all() else start + int(same.argmin())
        doubtful = (*self.doubtful, batch)
        if matched > start and self._is_certain(matched):
            rest = batch.take(np.arange(self.places[matched - 1] + 1 - self.done, len(batch)))
            doubtful = (rest,) if len(rest) else ()
        if matched < end or matched == len(self.places):
            return None, list(doubtful)
        return replace(self, done=done, doubtful=doubtful), []

    def _is_certain(self, matched: int) -> bool:
        """A few rows, or a sensor's at rest, may be the same as the first stored ones by chance."""
        if matched == len(self.places) or (self.done and not self.doubtful):
            return True
        hashes = self.hashes[:matched]
        return 1 + int(np.count_nonzero(hashes[1:] != hashes[:-1])) >= FEWEST_ROWS

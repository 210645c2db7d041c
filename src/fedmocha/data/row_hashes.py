"""Knowing a row again in a later version of its table."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmocha.core.arrays import Array, Indices
from fedmocha.core.words import key
from fedmocha.data.table import Table, Text

RowHashes = NDArray[np.uint64]
NO_HASHES: RowHashes = np.empty(0, np.uint64)
_MOST_SHIFTS_TRIED = 64


def mixed(values: Any) -> RowHashes:
    """64 well-stirred bits of each number."""
    bits = np.nan_to_num(values.astype(np.float64) + 0.0, nan=-np.pi).view(np.uint64)
    bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(bits ^ (bits >> 29))


def cell_hashes(cells: Any) -> RowHashes:
    """Of each row of a matrix."""
    return np.asarray(mixed(cells) @ (mixed(np.arange(1, cells.shape[1] + 1)) | np.uint64(1)))


def number_hashes(table: Table, salts: RowHashes) -> RowHashes:
    """Of each row's numbers, with a salt a column. Whole numbers sum the same in any order."""
    numbers = table.numbers
    if table.sparse:
        sums = np.cumsum(mixed(numbers.data) * salts[numbers.indices], dtype=np.uint64)
        return np.asarray(np.diff(np.insert(sums, 0, 0)[numbers.indptr]))
    hashes = np.zeros(len(table), np.uint64)
    for place, _ in table.blocks(None, len(salts)):
        hashes[place] = mixed(numbers[place]) @ salts
    return hashes


def row_hashes(table: Table, spelling: Callable[[str], str] = key) -> RowHashes:
    """64 bits of each row, its target included, that no other row has any bearing on. That takes
    one `spelling` of each word, since a table has whichever is commonest."""
    others = [table.target, *table.text.values()]
    places = np.arange(1, 1 + len(others) + table.numbers.shape[1])
    salts = mixed(places + _crc("\0".join([*(table.names or ()), *table.text]))) | np.uint64(1)
    hashes = number_hashes(table, salts[len(others) :])
    for column, salt in zip(others, salts, strict=False):
        hashes += (
            mixed(word_hashes(column, spelling) if isinstance(column, Text) else column) * salt
        )
    return hashes


def word_hashes(column: Text, spelling: Callable[[str], str] = key) -> Array:
    """32 bits of each cell, and NaN for an empty one."""
    hashes = np.fromiter((_crc(spelling(level)) for level in column.levels), np.float64)
    return np.append(hashes, np.nan)[column.codes]


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class RowDiff(NamedTuple):
    """How a table's rows relate to those of an earlier one."""

    sources: Indices
    """For each row, its place in the earlier table, or -1."""
    known: int
    """From here on, every row is new."""


def starts_with(hashes: RowHashes, first: RowHashes) -> bool:
    return np.array_equal(hashes[: len(first)], first)


def diff(before: RowHashes, after: RowHashes) -> RowDiff:
    sources = np.full(len(after), -1)
    # An append, perhaps with the oldest rows gone. Equal rows could be paired in other ways too.
    for shift in np.flatnonzero(before == after[:1])[:_MOST_SHIFTS_TRIED] if len(after) else ():
        kept = len(before) - int(shift)
        if 2 * kept >= len(before) and np.array_equal(before[shift:], after[:kept]):
            sources[:kept] = np.arange(shift, len(before))
            return RowDiff(sources, kept)
    sources = pairing(before, after)
    return RowDiff(sources, int(np.flatnonzero(sources >= 0).max(initial=-1)) + 1)


def pairing(before: RowHashes, after: RowHashes) -> Indices:
    """For each row, its place in the earlier table, or -1. Equal rows are paired in order."""
    old, new = np.argsort(before, kind="stable"), np.argsort(after, kind="stable")
    earlier, later, sources = before[old], after[new], np.full(len(after), -1)
    places = earlier.searchsorted(later) + np.arange(len(later)) - later.searchsorted(later)
    found = places < earlier.searchsorted(later, "right")
    sources[new[found]] = old[places[found]]
    return sources

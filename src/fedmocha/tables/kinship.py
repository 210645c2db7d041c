"""Whether a file that was written anew holds its earlier rows, corrects them, or has other ones.

Rows can be equal by chance, so each test asks for more than chance would give. A wrong "no" is
mended when more of the file shows, and a wrong "yes" loses rows.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedmocha.core.arrays import Array, Mask
from fedmocha.core.columns import among, positions
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.core.words import quote
from fedmocha.data.row_hashes import RowHashes, mixed, number_hashes, pairing, word_hashes
from fedmocha.data.table import Table, Text, column_names
from fedmocha.preprocessing.counters import in_one_direction
from fedmocha.preprocessing.kinds.time import read_times, time_columns, when_recorded
from fedmocha.preprocessing.summary import as_words

_RUN_LENGTHS = (1, 4, 16, 64)
_SURPRISE = math.log(1e6)  # What chance would give once in a million times is no accident.
_MOST = 0.75
_GLANCE, _MOST_DECIMALS = 64, 6
_FEWEST_IN_STEP, _IN_STEP = 12, 0.99


class Comparison:
    """Of two tables, on the columns that both have."""

    def __init__(self, old: Table, new: Table) -> None:
        self._old, self._new = old, new
        sparse = old.sparse or new.sparse
        features = [] if sparse else among(_columns(old), _columns(new))
        self._names: list[str | None] = [None, *features]
        """None is the target."""
        self._hashes = [_sparse_hashes(old), _sparse_hashes(new)]
        self._chances: list[float] = [_chance(self._hashes[0])]
        """That two rows have the same sparse cells, and then the same cell in each column."""
        self._counters: set[int] = set()
        for at, name in enumerate(self._names):
            cells = self._cells(at)
            self._hashes = [rows + own for rows, own in zip(self._hashes, cells, strict=True)]
            if _count_alike(*self._pair(name)):
                self._counters.add(at)
            self._chances.append(1.0 if at in self._counters else _chance(cells[0]))

    def shares_rows(self) -> bool:
        old, new = self._hashes
        once = _singles(old)
        if np.isin(once, new).sum() >= _MOST * len(old):
            return True
        # One is how the other starts.
        both = min(len(old), len(new))
        if np.array_equal(old[:both], new[:both]) and len(np.unique(new[:both])) >= FEWEST_ROWS:
            return True
        if len(old) == len(new) and np.array_equal(np.sort(old), np.sort(new)):
            return True
        return self._beyond_chance(old, new, math.prod(self._chances))

    def repeated(self) -> Mask:
        """The old rows that are among the new."""
        return pairing(self._hashes[1], self._hashes[0]) >= 0

    def correction(self) -> str:
        """What shows that the new rows correct the old, if anything does."""
        old_times, new_times = _times(self._old), _times(self._new)
        later = False
        if old_times is not None and new_times is not None and in_one_direction(old_times):
            start, end = old_times.min(), old_times.max()
            overlap = min(end, new_times.max()) - max(start, new_times.min())
            if overlap >= (end - start) / 2 or new_times.min() == start:
                return "they cover the same span of time"
            later = new_times.min() >= end
        for at, name in enumerate(self._names):
            if self._same_but_for(at):
                return f"they are the same but for {'the target' if name is None else quote(name)}"
        if later:
            return ""
        if self._in_step() or self._same_when_rounded():
            return "they are the same but for their rounding or their units"
        # On a private device, a correction that passed for a rotation would be spent twice.
        if self._new.declared_target.lenient and any(map(self._same_in, range(len(self._names)))):
            return "one of their columns is the same"
        return ""

    def _pair(self, name: str | None) -> list[Text | Array]:
        return [
            each.target if name is None else each.column(name) for each in (self._old, self._new)
        ]

    def _cells(self, at: int) -> list[RowHashes]:
        """One column's share of each row's hash."""
        pair, salt = self._pair(self._names[at]), mixed(np.array([at + 1])) | np.uint64(1)
        if any(isinstance(each, Text) for each in pair):
            pair = [word_hashes(as_words(each)) for each in pair]
        return [mixed(each) * salt for each in pair]

    def _same_but_for(self, at: int) -> bool:
        old, new = (rows - own for rows, own in zip(self._hashes, self._cells(at), strict=True))
        shorter, longer = sorted((old, new), key=len)
        glance = shorter[:: len(shorter) // _GLANCE + 1]
        if np.isin(glance, longer[np.isin(longer, glance)]).mean() < _MOST:
            return False
        # Any two files have the same row numbers, so those prove nothing.
        for counter in self._counters - {at}:
            old, new = (
                rows - own for rows, own in zip((old, new), self._cells(counter), strict=True)
            )
        return self._beyond_chance(old, new, math.prod(self._chances) / self._chances[at + 1])

    def _same_in(self, at: int) -> bool:
        old, new = self._cells(at)
        if (pairing(old, new) >= 0).sum() < _MOST * min(len(old), len(new)):
            return False
        return self._beyond_chance(old, new, self._chances[at + 1])

    def _same_when_rounded(self) -> bool:
        tables = self._old, self._new
        if any(each.sparse for each in tables):
            return False
        names = [column_names(each.names, each.numbers.shape[1]) for each in tables]
        shared = tuple(among(*names))
        old, new = (
            each.numbers[:, positions(shared, own)] for each, own in zip(tables, names, strict=True)
        )
        of_old, of_new = _decimals(old), _decimals(new)
        if np.array_equal(of_old, of_new):
            return False
        for numbers in (old, new):
            numbers *= 10.0 ** np.minimum(of_old, of_new)
            numbers.round(out=numbers)
        rounded = (
            replace(t, numbers=n, names=shared) for t, n in zip(tables, (old, new), strict=True)
        )
        comparison = Comparison(*rounded)
        return 2 * comparison.repeated().sum() >= min(map(len, tables)) and comparison.shares_rows()

    def _beyond_chance(self, old: RowHashes, new: RowHashes, chance: float) -> bool:
        """`chance` is that of two rows being equal, if their columns were independent. Where rows
        take few values, only many of them in the same order tell anything."""
        old, new = _changes(old), _changes(new)
        for length in _RUN_LENGTHS:
            if length > min(len(old), len(new)):
                break
            salts = mixed(np.arange(1, length + 1)) | np.uint64(1)
            earlier, later = (sliding_window_view(each, length) @ salts for each in (old, new))
            runs, counts = np.unique(earlier, return_counts=True)
            found = np.count_nonzero(np.isin(runs[counts == 1], later)) / length
            # A new run equals a lone old one about as often as the old ones come in pairs.
            paired = 2 * np.count_nonzero(counts == 2) / len(earlier)
            rate = max(paired, len(earlier) * chance**length, 1e-300)
            expected = len(later) * rate / length
            if found > expected and found * (math.log(found / expected) - 1) + expected > _SURPRISE:
                return True
        return False

    def _in_step(self) -> bool:
        """Whether most columns of numbers rise and fall together, row by row."""
        count, together = min(len(self._old), len(self._new), _GLANCE), []
        for name in self._names if count >= _FEWEST_IN_STEP else ():
            old, new = (each[:count] for each in self._pair(name))
            if isinstance(old, Text) or isinstance(new, Text):
                continue
            steps = np.nan_to_num(np.diff([old, new]))
            if len(np.unique(steps[0].astype(np.float32))) > count / 2 and steps[1].std():
                together.append(abs(np.corrcoef(steps)[0, 1]) > _IN_STEP)
        return 2 * sum(together) > len(together)


def _columns(table: Table) -> list[str]:
    return [*column_names(table.names, table.numbers.shape[1]), *table.text]


def _sparse_hashes(table: Table) -> RowHashes:
    if not table.sparse:
        return np.zeros(len(table), np.uint64)
    return number_hashes(table, mixed(-np.arange(1, table.numbers.shape[1] + 1)) | np.uint64(1))


def _decimals(numbers: Array) -> Array:
    """To how many each column is written, going by some of its rows."""
    cells = np.nan_to_num(numbers[:: len(numbers) // (4 * _GLANCE) + 1])
    exact = [(cells.round(each) == cells).all(axis=0) for each in range(_MOST_DECIMALS)]
    return np.asarray(_MOST_DECIMALS - np.sum(exact, axis=0), float)


def _chance(cells: RowHashes) -> float:
    """That two of these are equal."""
    counts = np.unique(cells, return_counts=True)[1].astype(float)
    return float(((counts * (counts - 1)).sum() + 1) / (len(cells) * (len(cells) - 1) + 1))


def _count_alike(old: Text | Array, new: Text | Array) -> bool:
    """Whether both count up evenly from the same number."""
    if isinstance(old, Text) or isinstance(new, Text) or len(old) < 3 or old[0] != new[0]:
        return False
    steps = np.diff(old)
    return bool(steps[0] > 0 and np.allclose(steps, steps[0]))


def _singles(hashes: RowHashes) -> RowHashes:
    values, counts = np.unique(hashes, return_counts=True)
    return np.asarray(values[counts == 1])


def _changes(hashes: RowHashes) -> RowHashes:
    """A row tells nothing that the one before it has told."""
    return np.asarray(hashes[np.append(True, hashes[1:] != hashes[:-1])])


def _times(table: Table) -> Array | None:
    found = {name: read_times(table, name)[0] for name in time_columns(table)}
    times = when_recorded(found)
    if times is None and len(found) == 1:
        (times,) = found.values()
    return None if times is None or np.isnan(times).all() else times[~np.isnan(times)]

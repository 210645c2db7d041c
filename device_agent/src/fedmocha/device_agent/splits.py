"""Which of a device's rows are for testing, and which fold each of the others is in.

A model is used on rows that come later, and a row's neighbours are often near copies of it. So each
class is cut into blocks in order of time, or else in the file's, and the last block is the test.
"""

import hashlib
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.device_agent.likeness import near_copies, units_of
from fedmocha.preprocessing.cleaning import Cleaned
from fedmocha.preprocessing.counters import in_one_direction

_MANY_TIMES = 9


class Splits:
    def __init__(
        self, cleaned: Cleaned, classes: Indices | None, how: str, seed: int, name: str
    ) -> None:
        """`classes` has each row's, if the target may have any."""
        self._cleaned, self._table, self._classes = cleaned, cleaned.table, classes
        self._ordered, self._seed, self._name = how == "ordered", seed, name
        self._plain = not self._ordered and self._table.groups is None

    def hold_out(self, fraction: float, least_kept: int) -> tuple[Indices | None, Indices | None]:
        """The training rows, None for all of them, and the test rows, None for none."""
        count, least_kept = len(self._table), max(least_kept, 1)
        tested = min(round(fraction * count), count - least_kept)
        if tested <= 0:
            return None, None
        if self._plain:
            shuffled = self._generator("test").permutation(count)
            return np.sort(shuffled[tested:]), np.sort(shuffled[:tested])
        order, edges, whole, apart = self._line_up(np.arange(count))
        starts, ends = edges[:-1], edges[1:]
        sizes = np.diff(np.round(edges * (tested / count))).astype(np.intp)
        # Every class keeps some rows to train on.
        firsts = whole[whole.searchsorted(starts, "right")]
        cuts = np.maximum(_cuts(ends - sizes, sizes / 2, whole, apart), firsts)
        if not least_kept <= (cuts - starts).sum() < count:
            cuts = np.maximum(whole[whole.searchsorted(ends - sizes)], firsts)
        held = np.arange(count) >= np.repeat(cuts, ends - starts)
        return (np.sort(order[~held]), np.sort(order[held])) if held.any() else (None, None)

    def folds(
        self, rows: Indices | None, targets: Array, folds: int, *, forward: bool = False
    ) -> Indices:
        """Each of the rows' fold. Fold 0 is the newest, since a large fleet runs only the first.
        Those that are validated `forward` are of one length, so as to cover the same times on
        every device."""
        count, generator = targets.shape[1], self._generator("folds")
        fold = np.empty(count, np.int8)
        if self._plain:
            # Dealt out in order of their targets, so that every fold gets its share of a class.
            shuffled = generator.permutation(count)
            rank = targets[0] if len(targets) == 1 else targets.argmax(axis=0)
            dealt = (np.arange(count) + generator.integers(folds)) % folds
            fold[shuffled[np.argsort(rank[shuffled], kind="stable")]] = dealt
            return fold
        if forward:  # The loss on a fold of one row would give that row away.
            folds = min(folds, max(count // 2, 2))
        order, edges, whole, apart = self._line_up(np.arange(count) if rows is None else rows)
        blocks = np.diff(edges)[:, None] / folds
        # Rounded up or down by chance, or small classes would all fall into the same folds.
        ideal = edges[:-1, None] + blocks * np.arange(folds) + generator.random(blocks.shape)
        cuts = _cuts(ideal.astype(np.intp), blocks, whole, whole if forward else apart).ravel()
        passed = np.sort(cuts).searchsorted(np.arange(count), "right")
        fold[order] = -passed % folds
        return fold

    def _generator(self, purpose: str) -> np.random.Generator:
        words = repr((self._seed, self._name, purpose)).encode()
        return np.random.default_rng(int.from_bytes(hashlib.blake2b(words, digest_size=8).digest()))

    def _line_up(self, rows: Indices) -> tuple[Indices, Indices, Indices, Indices]:
        """Positions in `rows`, class by class and oldest first. Then places in that line: where
        classes start and end, where no unit is parted, and where no near copies are either."""
        units = self._units[rows]
        classes = np.zeros(len(rows), np.intp) if self._classes is None else self._classes[units]
        age = units if self._ranks is None else self._ranks[units]
        if not (self._ordered and self._in_time_order):
            age = self._generator("order").permutation(len(self._table))[units]
        order = np.lexsort((units, age, classes))
        line = rows[order]
        new_class, new_unit = np.diff(classes[order]) != 0, np.diff(units[order]) != 0
        near = (np.diff(line) == 1) & self._near[line[1:]] & ~new_class
        starts, whole, apart = (
            np.flatnonzero([True, *cut, True]) for cut in (new_class, new_unit, new_unit & ~near)
        )
        return order, starts, whole, apart

    @cached_property
    def _units(self) -> Indices:
        table, ranks = self._table, self._ranks
        # Rows of one moment share whatever happened then.
        latest = 0 if ranks is None else ranks.max()
        if table.groups is None and _MANY_TIMES <= latest < len(table) - 1:
            table = replace(table, groups=ranks)
        return units_of(table, list(self._cleaned.counters), copies=self._ordered)

    @cached_property
    def _ranks(self) -> Indices | None:
        """Of each row's time. A row without one counts as the oldest."""
        if (times := self._cleaned.times) is None or not self._ordered:
            return None
        return np.unique(np.nan_to_num(times, nan=-np.inf), return_inverse=True)[1]

    @cached_property
    def _near(self) -> Mask:
        return near_copies(self._table, [*self._cleaned.counters, *self._cleaned.ordered])

    @property
    def _in_time_order(self) -> bool:
        """False for a file that is merely sorted, whose last rows are its extremes."""
        if self._table.is_derived or self._ranks is not None:
            return True
        if "clock" in self._cleaned.counters.values():
            return True
        if self._classes is None:
            return not in_one_direction(self._table.target, 0.98)
        return not self._cleaned.ordered or bool(self._near.any())


def _cuts(ideal: Indices, reach: Array, whole: Indices, apart: Indices) -> Indices:
    """The nearest place between two bouts or, with none in reach, between two units."""

    def nearest(places: Indices) -> Indices:
        after = places.searchsorted(ideal)
        high, low = places[after], places[np.maximum(after - 1, 0)]
        return np.where(high - ideal < ideal - low, high, low)

    between = nearest(apart)
    return np.where(abs(between - ideal) <= reach, between, nearest(whole))
